"""Every source and verb through every interface, beside Grain, in rows a second.

    python benchmarks/verbs.py [CASE ...] [--seconds S]

Grain's figure is the better of no threads and its default 16, with its data in memory. The last column is
the time of a lone `ds[i]`, where the pipeline is indexed and has no `batch`.
"""

import argparse
import collections
import itertools
import os
import time
import timeit

import numpy as np
import pyarrow as pa

os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8")

import grain
import jax
from absl import flags

import meshfeed as mf

flags.FLAGS.mark_as_parsed()
rng = np.random.default_rng(0)


class Fields:
    def __init__(self, **columns):
        self.columns = columns

    def __len__(self):
        return len(next(iter(self.columns.values())))

    def __getitem__(self, index):
        return {name: column[index] for name, column in self.columns.items()}


def arrays(shape, count):
    columns = {"x": rng.integers(0, 255, (count, *shape), np.uint8), "y": np.arange(count, dtype=np.int32)}
    return mf.source(columns), grain.MapDataset.source(Fields(**columns))


def documents(median, count, most=None):
    lengths = np.minimum(rng.lognormal(np.log(median), 0.8, count).astype(int) + 1, most or 10**9)
    tokens = np.split(rng.integers(1, 50_000, lengths.sum(), np.int32), lengths.cumsum()[:-1])
    return mf.source(pa.table({"tokens": tokens})), grain.MapDataset.source(Fields(tokens=tokens))


def python_rows():
    rows = [{"x": n, "y": n / 2} for n in range(100_000)]
    return mf.source(rows), grain.MapDataset.source(rows)


def tiny():
    return arrays((4,), 200_000)


def bump(row):
    return {"x": row["x"], "y": row["y"] + 1}


def odd(row):
    return row["y"] % 2 == 1


def noisy(row, rng):
    return {"x": row["x"], "y": rng.random()}


class Twice(grain.experimental.FlatMapTransform):
    max_fan_out = 2

    def flat_map(self, row):
        return [row, row]


def pad_to(length):
    def pad(row):
        tokens = row["tokens"]
        return {"tokens": np.pad(tokens, (0, length - len(tokens))), "mask": np.arange(length) < len(tokens)}

    return pad


def grain_bucket(rows):
    """Grain has no such verb, so this is what its users write: sort a window, then pad each batch."""

    def batches(window):
        window.sort(key=lambda row: len(row["tokens"]))
        for start in range(0, len(window), 32):
            length = next(n for n in (128, 256, 512) if n >= len(window[start + 31]["tokens"]))
            padded = list(map(pad_to(length), window[start : start + 32]))
            yield {name: np.stack([row[name] for row in padded]) for name in padded[0]}

    return itertools.chain.from_iterable(map(batches, rows.batch(64 * 32, batch_fn=list)))


def grain_pack(length):
    def pack(rows):
        return grain.experimental.ConcatThenSplitIterDataset(rows, length_struct={"tokens": length})

    return pack


def case(source, ours=None, theirs=None, *, batch=256, streamed=None):
    """`ours` and `theirs` follow a shuffle and a repeat; `streamed` follows Grain's `to_iter_dataset`."""
    same = lambda rows: rows  # noqa: E731
    return source, ours or same, theirs or (ours if ours and not streamed else same), streamed or same, batch


CASES = {
    "tiny rows, batch 8": case(tiny, batch=8),
    "tiny rows, batch 8192": case(tiny, batch=8192),
    "MNIST, batch 32": case(lambda: arrays((28, 28), 60_000), batch=32),
    "3 MB rows, batch 8": case(lambda: arrays((1024, 1024, 3), 200), batch=8),
    "list of dicts": case(python_rows),
    "range": case(lambda: (mf.range(10**6), grain.MapDataset.range(10**6))),
    "slice": case(tiny, lambda rows: rows[: 10**12 : 3]),
    "map": case(tiny, lambda rows: rows.map(bump)),
    "map_with_index": case(tiny, lambda rows: rows.map_with_index(lambda index, row: row)),
    "random_map": case(tiny, lambda rows: rows.random_map(noisy, seed=0)),
    "filter": case(tiny, lambda rows: rows.filter(odd)),
    "flat_map": case(
        tiny,
        lambda rows: rows.flat_map(Twice().flat_map),
        streamed=lambda rows: grain.experimental.FlatMapIterDataset(rows, Twice()),
    ),
    "map_columns": case(tiny, lambda rows: rows.map_columns(bump), lambda rows: rows.map(bump)),
    "filter_columns": case(tiny, lambda rows: rows.filter_columns(odd), lambda rows: rows.filter(odd)),
    "select": case(tiny, lambda rows: rows.select("x"), lambda rows: rows.map(lambda row: {"x": row["x"]})),
    "zip": case(
        tiny, lambda rows: mf.zip([rows] * 2), lambda rows: grain.experimental.ZipMapDataset([rows] * 2)
    ),
    "mix of 8": case(tiny, lambda rows: mf.mix([rows] * 8), lambda rows: grain.MapDataset.mix([rows] * 8)),
    "concatenate": case(
        tiny,
        lambda rows: mf.concatenate([rows[: 10**9]] * 2),
        lambda rows: grain.MapDataset.concatenate([rows[: 10**9]] * 2),
    ),
    "unbatch": case(
        tiny,
        lambda rows: rows.batch(32).unbatch(),
        streamed=lambda rows: grain.experimental.FlatMapIterDataset(rows.batch(32), Unstack()),
    ),
    "pad": case(
        lambda: documents(120, 50_000, 512), lambda rows: rows.pad(512), lambda rows: rows.map(pad_to(512))
    ),
    "bucket": case(
        lambda: documents(120, 50_000, 512),
        lambda rows: rows.bucket([128, 256, 512], 32),
        streamed=grain_bucket,
        batch=None,
    ),
    "pack 10-token documents": case(
        lambda: documents(8, 200_000), lambda rows: rows.pack(512), streamed=grain_pack(512), batch=8
    ),
    "pack 100k-token documents": case(
        lambda: documents(75_000, 300), lambda rows: rows.pack(8192), streamed=grain_pack(8192), batch=8
    ),
}


class Unstack(grain.experimental.FlatMapTransform):
    def flat_map(self, batch):
        return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]


def rate(iterable, rows_each, seconds):
    items = iter(iterable)
    next(items)
    for span in (seconds / 2, seconds):
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < span:
            next(items)
            count += rows_each
    getattr(items, "close", int)()
    return count / elapsed


def lookup_microseconds(rows):
    try:
        rows[0]
    except TypeError:
        return "-"
    start = time.perf_counter()
    for index in range(0, 30_000, 100):
        rows[index]
    return f"{(time.perf_counter() - start) / 300 * 1e6:.0f} us"


def mnist_epochs():
    """Whole epochs, each a new pass, beside the loop that people write by hand."""
    images, labels = rng.integers(0, 255, (60_000, 28, 28), np.uint8), np.arange(60_000)
    loader = mf.Loader(mf.source({"x": images, "y": labels}).shuffle(0).batch(32))

    def by_hand():
        order = rng.permutation(len(images))
        for start in range(0, len(order), 32):
            yield {"x": images[order[start : start + 32]], "y": labels[order[start : start + 32]]}

    for name, epoch in ("meshfeed", lambda: loader), ("NumPy indexing", by_hand):
        seconds = timeit.repeat(lambda epoch=epoch: collections.deque(epoch(), 1), number=1, repeat=21)
        print(f"A median epoch of MNIST by {name}: {np.median(seconds) * 1e3:.1f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--seconds", type=float, default=0.5)
    args = parser.parse_args()
    sharding = jax.NamedSharding(jax.make_mesh((8,), ("data",)), jax.P("data"))
    print(
        f"{'thousand rows/s (x Grain)':26}",
        *(f"{name:>18}" for name in ("for row", "for batch", "Loader", "sharded", "ds[i]")),
    )
    for name in args.cases:
        source, ours, theirs, streamed, size = CASES[name]
        mine, peer = source()
        rows, peer = ours(mine.shuffle(0).repeat()), theirs(peer.shuffle(0).repeat())
        batches, each = rows.batch(size, drop_remainder=True) if size else rows, size or 32

        def grain_rate(finish, rows_each, peer=peer, streamed=streamed):
            streams = (streamed(peer.to_iter_dataset(grain.ReadOptions(n, 500 if n else 0))) for n in (0, 16))
            return max(rate(finish(stream), rows_each, args.seconds) for stream in streams)

        def batched(stream, size=size):
            return stream.batch(size) if size else stream

        def placed(stream):
            return (jax.device_put(batch, sharding) for batch in batched(stream))

        by_row, by_batch = grain_rate(iter, 1 if size else each), grain_rate(batched, each)
        pairs = [
            (rate(rows, 1 if size else each, args.seconds), by_row),
            (rate(batches, each, args.seconds), by_batch),
            (rate(mf.Loader(batches), each, args.seconds), by_batch),
            (rate(mf.Loader(batches, sharding), each, args.seconds), grain_rate(placed, each)),
        ]
        cells = [f"{ours / 1e3:,.1f} ({ours / theirs:.1f}x)" for ours, theirs in pairs]
        print(f"{name:26}", *(f"{cell:>18}" for cell in [*cells, lookup_microseconds(rows)]), flush=True)
    mnist_epochs()


if __name__ == "__main__":
    main()
