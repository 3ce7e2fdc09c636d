"""Rows a second for the table and text formats, in order and shuffled, beside their usual readers.

    python benchmarks/formats.py [--mb 64] [--formats parquet jsonl ...]

Every reader makes whole passes over warm files, after one pass that is not timed. `pyarrow` is a bare
read of the files into a table, plus a `take` when shuffled. `datasets` iterates over the Arrow copy that
it makes beforehand, and `datasets.stream` over the files themselves. Peers that are not installed are left
out, and slow ones are stopped after a second.
"""

import argparse
import importlib.util
import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq

import meshfeed as mf

FILES, BATCH, SECONDS = 8, 256, 1
WORDS_A_ROW = {"small": 12, "large": 1200}


def make_table(words_a_row, megabytes):
    rng = np.random.default_rng(0)
    letters = list("etaoinshrdlucmfw")
    vocabulary = np.array(["".join(rng.choice(letters, n)) for n in rng.integers(2, 10, 20_000)], object)
    rows = megabytes * 10**6 // (7 * words_a_row)
    words = vocabulary[rng.zipf(1.2, (rows, words_a_row)) % len(vocabulary)]
    return pa.table({"id": np.arange(rows), "text": list(map(" ".join, words))})


def write(table, path, format):
    if format == "parquet":
        return pq.write_table(table, path, row_group_size=len(table) // 4 + 1)
    with pa.output_stream(path) as stream:  # compressed, if the name says so
        if format == "arrow":
            with pa.ipc.new_stream(stream, table.schema) as writer:
                writer.write_table(table, 1000)
        elif format == "csv":
            pyarrow.csv.write_csv(table, stream)
        else:
            lines = table["text"].to_pylist() if format == "txt" else map(json.dumps, table.to_pylist())
            stream.write(("\n".join(lines) + "\n").encode())


def meshfeed_reader(paths, format, shuffled, folder):
    rows = mf.read(paths)
    batches = (rows.shuffle(seed=0) if shuffled else rows).batch(BATCH)
    return lambda: (len(batch["text"]) for batch in mf.Loader(batches))


def pyarrow_reader(paths, format, shuffled, folder, *, as_python=False):
    lines = pyarrow.csv.ReadOptions(column_names=["text"])
    read = {
        "parquet": lambda path: pq.ParquetFile(path).read(),
        "arrow": lambda path: pa.ipc.open_stream(pa.OSFile(path)).read_all(),
        "csv": pyarrow.csv.read_csv,
        "txt": lambda path: pyarrow.csv.read_csv(path, lines),
    }.get(format, pyarrow.json.read_json)

    def one_pass():
        table = pa.concat_tables(map(read, paths))
        table = table.take(np.random.default_rng(0).permutation(len(table))) if shuffled else table
        if not as_python:
            return [len(table)]
        batches = table.to_batches(BATCH)
        return (len([column.to_numpy(zero_copy_only=False) for column in b.columns][-1]) for b in batches)

    return one_pass


def pyarrow_batches_reader(*arguments):
    """As `pyarrow`, then cut into batches of NumPy arrays and Python strings, as the others give."""
    return pyarrow_reader(*arguments, as_python=True)


def datasets_reader(paths, format, shuffled, folder):
    import datasets

    datasets.disable_progress_bars()
    kind = datasets.Dataset
    load = {"parquet": kind.from_parquet, "csv": kind.from_csv, "txt": kind.from_text}.get(
        format, kind.from_json
    )
    if format == "arrow":
        rows = datasets.concatenate_datasets(list(map(kind.from_file, paths)))
    else:
        rows = load(paths, cache_dir=str(folder / "datasets"))
    rows = rows.shuffle(seed=0, keep_in_memory=True) if shuffled else rows
    return lambda: (len(batch["text"]) for batch in rows.iter(BATCH))


def datasets_streaming_reader(paths, format, shuffled, folder):
    import datasets

    builder = {"parquet": "parquet", "arrow": "arrow", "csv": "csv", "txt": "text"}.get(format, "json")
    rows = datasets.load_dataset(builder, data_files=paths, split="train", streaming=True, cache_dir=folder)
    rows = rows.shuffle(seed=0, buffer_size=10_000) if shuffled else rows
    return lambda: (len(batch["text"]) for batch in rows.iter(BATCH))


def tensorflow_reader(paths, format, shuffled, folder):
    if format not in ("txt", "csv"):
        return None
    import tensorflow as tf

    if format == "txt":
        rows = tf.data.TextLineDataset(paths)
    else:
        rows = tf.data.experimental.CsvDataset(paths, [tf.int64, tf.string], header=True)
    batches = (rows.shuffle(10_000) if shuffled else rows).batch(BATCH).prefetch(tf.data.AUTOTUNE)
    return lambda: (len(b if format == "txt" else b[1]) for b in batches.as_numpy_iterator())


READERS = {
    "meshfeed": meshfeed_reader,
    "pyarrow": pyarrow_reader,
    "pyarrow.batches": pyarrow_batches_reader,
    "datasets": datasets_reader,
    "datasets.stream": datasets_streaming_reader,
    "tensorflow": tensorflow_reader,
}


def rows_a_second(one_pass):
    def timed():
        start, rows = time.perf_counter(), 0
        for count in one_pass():
            rows += count
            if time.perf_counter() - start > SECONDS:
                break
        return rows / (time.perf_counter() - start)

    start = time.perf_counter()
    timed()
    return max(timed() for _ in range(3 if time.perf_counter() - start < SECONDS / 4 else 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mb", type=int, default=64, help="megabytes of text in each case")
    formats = ["parquet", "arrow", "jsonl", "jsonl.gz", "jsonl.zst", "csv", "txt"]
    parser.add_argument("--formats", nargs="+", choices=formats, default=formats)
    arguments = parser.parse_args()
    readers = {name: make for name, make in READERS.items() if importlib.util.find_spec(name.split(".")[0])}
    print(f"{'thousand rows/s':28}", *(f"{name:>17}" for name in readers))
    for size, words in WORDS_A_ROW.items():
        table = make_table(words, arguments.mb)
        for format in arguments.formats:
            with tempfile.TemporaryDirectory() as name:
                folder, share = Path(name), len(table) // FILES
                os.environ.update(MESHFEED_CACHE=name, HF_HUB_OFFLINE="1", TF_CPP_MIN_LOG_LEVEL="3")
                paths = [str(folder / f"{number}.{format}") for number in range(FILES)]
                for number, path in enumerate(paths):
                    write(table.slice(number * share, share), path, format)
                for shuffled in False, True:
                    passes = [make(paths, format, shuffled, folder) for make in readers.values()]
                    ours, *peers = [one_pass and rows_a_second(one_pass) for one_pass in passes]
                    cells = [f"{rate / 1e3:,.0f} ({ours / rate:.2f}x)" if rate else "-" for rate in peers]
                    case = f"{format} {size} {'shuffled' if shuffled else 'in order'}"
                    print(f"{case:28} {ours / 1e3:17,.0f}", *(f"{cell:>17}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
