"""A long run of mix, tokenize and pack over text that never repeats, with worker kills and resumes.

    python benchmarks/soak.py TOKENIZER [--minutes 20] [--rate 10]

It fails unless the batches hash like those of an undisturbed run, and memory, threads and open files
stay flat. The figures are sums over the trainer and its workers; memory leaves out mapped files.
Buffers fill after each resume, so memory also follows the time since the last one.
"""

import argparse
import hashlib
import itertools
import json
import os
import random
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import meshfeed as mf

BATCH, LENGTH = 8, 1024
FILE_BYTES = 4 << 20
FIGURES = ("trainer MB", "total MB", "threads", "open files")
ALLOWED_GROWTH = 1.1


def random_documents(rng):
    """Random letters and spaces, so that new words keep coming and no tokenizer's cache can hold them."""
    letters = np.frombuffer(b"eeettaaooiinnsshrdlcumwfgypb     ", np.uint8)
    text = letters[rng.integers(len(letters), size=FILE_BYTES)].tobytes().decode()
    cuts = np.cumsum(rng.lognormal(6.5, 1, FILE_BYTES // 500).astype(int) + 1)
    return [text[start:stop] for start, stop in itertools.pairwise(cuts[cuts < FILE_BYTES].tolist())]


def write_corpus(folder, size):
    """Two thirds as Parquet, which is read by the chunk, and one third as lines, which are addressable."""
    rng = np.random.default_rng(0)
    for number in range(3 * -(-size // (3 * FILE_BYTES))):
        documents = random_documents(rng)
        if number % 3:
            pq.write_table(pa.table({"text": documents}), folder / f"{number}.parquet", row_group_size=1000)
        else:
            (folder / f"{number}.txt").write_text("\n".join(documents))


def pipeline(folder, tokenizer):
    parts = [
        mf.read(f"{folder}/*.{kind}").shuffle(seed=1, window_mb=4).repeat() for kind in ("parquet", "txt")
    ]
    return mf.mix(parts, [2, 1]).tokenize(tokenizer).pack(LENGTH).batch(BATCH)


def absorb(digest, batch):
    for name in sorted(batch):
        digest.update(np.ascontiguousarray(batch[name]))


def workers():
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            found += [child] * ("meshfeed-worker" in child.cmdline())
    return found


def sample():
    family = [psutil.Process(), *workers()]
    memory = [(info.rss - getattr(info, "shared", 0)) / 1e6 for info in (p.memory_info() for p in family)]
    return memory[0], sum(memory), sum(p.num_threads() for p in family), sum(p.num_fds() for p in family)


def disturbed_run(dataset, args):
    """The hash of the batches, how many there were, and one sample of the figures a second."""
    chance, digest, samples = random.Random(0), hashlib.sha256(), []
    kills = resumes = 0
    loader = mf.Loader(dataset, workers="processes", num_workers=args.workers)
    batches, steps, began = iter(loader), int(args.minutes * 60 * args.rate), time.monotonic()
    for step in range(steps):
        time.sleep(max(0, began + step / args.rate - time.monotonic()))
        absorb(digest, next(batches))
        if step % args.rate == 0:
            with suppress(psutil.Error):
                if len(workers()) == args.workers:
                    samples.append(sample())
        if chance.random() < 1 / (args.kill_every * args.rate) and (alive := workers()):
            chance.choice(alive).kill()
            kills += 1
        if chance.random() < 1 / (args.resume_every * args.rate):
            state, resumes = json.loads(json.dumps(batches.get_state())), resumes + 1
            if resumes % 2:  # every other resume is on a new pass, with new workers
                batches.close()
                batches = iter(loader)
            batches.set_state(state)
    batches.close()
    seconds = time.monotonic() - began
    print(f"{steps} batches in {seconds:.0f} s, with {kills} kills and {resumes} resumes")
    return digest.hexdigest(), steps, samples


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tokenizer")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--rate", type=int, default=10, help="batches a second")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--kill-every", type=float, default=30, help="mean seconds between kills")
    parser.add_argument("--resume-every", type=float, default=60, help="mean seconds between resumes")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MESHFEED_CACHE"] = f"{scratch}/cache"
        write_corpus(
            Path(scratch), int(args.minutes * 60 * args.rate * BATCH * LENGTH * 3)
        )  # 3 bytes a token
        dataset = pipeline(scratch, args.tokenizer)
        found, steps, samples = disturbed_run(dataset, args)
        clean = hashlib.sha256()
        for batch in dataset.take(steps):
            absorb(clean, batch)

    print(f"hash {found[:16]}, clean run {clean.hexdigest()[:16]}")
    print(f"{'median of each fifth':22}" + "".join(f"{fifth:8}" for fifth in range(1, 6)))
    faults = [] if found == clean.hexdigest() else ["the batches differ"]
    for name, values in zip(FIGURES, zip(*samples, strict=True), strict=True):
        fifths = [statistics.median(part) for part in np.array_split(values, 5)]
        print(f"{name:22}" + "".join(f"{value:8.0f}" for value in fifths))
        if fifths[-1] > ALLOWED_GROWTH * max(fifths[:2]):
            faults.append(f"{name} grew")
    sys.exit(", ".join(faults) or None)


if __name__ == "__main__":
    main()
