"""Tokens a second, shuffled and packed, from a token file and from a cache of it; and the cache's own costs.

    python benchmarks/cache.py TOKENS.idx [--seconds 5]

benchmarks/images.py measures a cache of decoded images.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

import meshfeed as mf

LENGTH, BATCH, ROUNDS = 2048, 32, 3


def measure(documents, seconds):
    """Tokens, seconds and seconds of CPU."""
    with iter(mf.Loader(documents.shuffle(seed=0).repeat().pack(LENGTH).batch(BATCH))) as batches:
        next(batches)
        for span in seconds / 3, seconds:  # the first drains the buffers
            start, cpu_start, tokens = time.perf_counter(), time.process_time(), 0
            while (elapsed := time.perf_counter() - start) < span:
                tokens += np.count_nonzero(next(batches)["segment_ids"])
        return tokens, elapsed, time.process_time() - cpu_start


def timed(action):
    start = time.perf_counter()
    return action(), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tokens", type=Path)
    parser.add_argument("--seconds", type=float, default=5)
    args = parser.parse_args()

    documents = mf.read(args.tokens)
    with tempfile.TemporaryDirectory() as scratch:
        documents.take(1000).cache(Path(scratch, "warm-up"))
        folder = Path(scratch, "tokens")
        _, building = timed(lambda: documents.cache(folder))
        cached, opening = timed(lambda: documents.cache(folder))
        size = sum(path.stat().st_size for path in folder.rglob("*")) / 1e6
        print(f"{len(cached):,} rows, {size:,.0f} MB: built in {building:.2f} s, opened in {opening:.3f} s")
        rounds = [
            [measure(rows, args.seconds / ROUNDS) for rows in (documents, cached)] for _ in range(ROUNDS)
        ]
    tokens, seconds, cpu = np.sum(rounds, axis=0).T
    rates = tokens / seconds / 1e6
    for name, rate, cpu_rate in zip(("file", "cache"), rates, tokens / cpu / 1e6, strict=True):
        print(f"{name:6}{rate:8,.0f}M tokens/s{cpu_rate:8,.0f}M a second of CPU {rate / rates[0]:6.2f}x")


if __name__ == "__main__":
    main()
