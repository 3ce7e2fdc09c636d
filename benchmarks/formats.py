"""Rows a second for the table and text formats, in order and shuffled, beside their usual readers.

    python benchmarks/formats.py [--mb 128] [--rows short long ...] [--formats parquet jsonl ...]

Every reader makes whole passes over warm files, after one pass that is not timed, and its best pass counts.
`pyarrow` is a bare read of the files into a table, plus a `take` when shuffled. `pyarrow.batches` goes on to
cut that into batches of NumPy arrays and Python strings, as the others give. `datasets.stream` reads the
files, and `datasets` maps them if they are Arrow. Peers that are not installed are left out, and slow ones
are stopped after two seconds.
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

FILES, BATCH, SECONDS, TOKENS = 8, 256, 2, 512
FORMATS = ["parquet", "arrow", "jsonl", "jsonl.gz", "jsonl.zst", "csv", "txt"]


def texts(megabytes, words_a_row, marks):
    rng = np.random.default_rng(0)
    letters = list("etaoinshrdlucmfw")
    vocabulary = np.array(["".join(rng.choice(letters, n)) for n in rng.integers(2, 10, 20_000)], object)
    vocabulary[20 : 20 + len(marks)] += np.array(marks, object)
    rows = megabytes * 10**6 // (7 * words_a_row)
    words = vocabulary[rng.zipf(1.2, (rows, words_a_row)) % len(vocabulary)]
    return pa.table({"id": np.arange(rows), "text": list(map(" ".join, words))})


def numbers(megabytes):
    rng, rows = np.random.default_rng(0), megabytes * 10**6 // 64
    counts = {f"n{i}": rng.integers(0, 10 ** (2 * i + 2), rows) for i in range(4)}
    return pa.table(counts | {f"x{i}": rng.normal(size=rows).round(6) for i in range(4)})


def tokens(megabytes):
    rows = megabytes * 10**6 // (4 * TOKENS)
    ids = (np.random.default_rng(0).zipf(1.1, rows * TOKENS) % 50_257).astype(np.int32)
    return pa.table({"tokens": pa.ListArray.from_arrays(np.arange(rows + 1) * TOKENS, ids)})


# For each kind of row: its table, and the formats that can hold it.
ROWS = {
    "short": (lambda megabytes: texts(megabytes, 12, []), FORMATS),
    "long": (lambda megabytes: texts(megabytes, 1200, [".\n", ".\n", '"', ","]), FORMATS),
    "numbers": (numbers, ["parquet", "arrow", "jsonl", "csv"]),
    "tokens": (tokens, ["parquet", "arrow", "jsonl"]),
}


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
            line = (lambda row: row["text"].replace("\n", " ")) if format == "txt" else json.dumps
            lines = map(line, table.to_pylist())
            stream.write(("\n".join(lines) + "\n").encode())


def count(batch):
    return len(next(iter(batch.values())))


def meshfeed_reader(paths, format, shuffled, schema):
    types = {
        field.name: field.type.to_pandas_dtype() for field in schema if pa.types.is_primitive(field.type)
    }
    rows = mf.read(paths, **{"types": types} if format == "csv" else {})
    loader = mf.Loader((rows.shuffle(seed=0) if shuffled else rows).batch(BATCH))
    return lambda: map(count, loader)


def pyarrow_reader(paths, format, shuffled, schema, *, finish=lambda table: [len(table)]):
    lines = (
        pyarrow.csv.ReadOptions(column_names=["text"]),
        pyarrow.csv.ParseOptions(delimiter="\t", quote_char=False),
    )
    breaks = pyarrow.csv.ParseOptions(newlines_in_values="text" in schema.names)
    read = {
        "parquet": lambda path: pq.ParquetFile(path).read(),
        "arrow": lambda path: pa.ipc.open_stream(pa.OSFile(path)).read_all(),
        "csv": lambda path: pyarrow.csv.read_csv(path, parse_options=breaks),
        "txt": lambda path: pyarrow.csv.read_csv(path, *lines),
    }.get(format, pyarrow.json.read_json)

    def one_pass():
        table = pa.concat_tables(map(read, paths))
        return finish(table.take(np.random.default_rng(0).permutation(len(table))) if shuffled else table)

    return one_pass


def as_numpy(column):
    if pa.types.is_list(column.type):
        return column.flatten().to_numpy().reshape(len(column), -1)
    return column.to_numpy(zero_copy_only=False)


def pyarrow_batches_reader(*arguments):
    def batches(table):
        return (count(dict(enumerate(map(as_numpy, batch.columns)))) for batch in table.to_batches(BATCH))

    return pyarrow_reader(*arguments, finish=batches)


def datasets_reader(paths, format, shuffled, schema):
    if format != "arrow":
        return None
    import datasets

    rows = datasets.concatenate_datasets(list(map(datasets.Dataset.from_file, paths)))
    rows = rows.shuffle(seed=0, keep_in_memory=True) if shuffled else rows
    rows = rows if "text" in schema.names else rows.with_format("numpy")
    return lambda: map(count, rows.iter(BATCH))


def datasets_streaming_reader(paths, format, shuffled, schema):
    import datasets

    datasets.disable_progress_bars()
    builder = {"parquet": "parquet", "arrow": "arrow", "csv": "csv", "txt": "text"}.get(format, "json")
    folder = Path(paths[0]).parent
    rows = datasets.load_dataset(builder, data_files=paths, split="train", streaming=True, cache_dir=folder)
    rows = rows.shuffle(seed=0, buffer_size=10_000) if shuffled else rows
    rows = rows if "text" in schema.names else rows.with_format("numpy")
    return lambda: map(count, rows.iter(BATCH))


def tensorflow_reader(paths, format, shuffled, schema):
    if format not in ("txt", "csv"):
        return None
    import tensorflow as tf

    types = [tf.as_dtype(field.type.to_pandas_dtype()) for field in schema]
    rows = tf.data.experimental.CsvDataset(paths, types, header=True)
    rows = tf.data.TextLineDataset(paths) if format == "txt" else rows
    batches = (rows.shuffle(10_000) if shuffled else rows).batch(BATCH).prefetch(tf.data.AUTOTUNE)
    return lambda: (len(b if format == "txt" else b[0]) for b in batches.as_numpy_iterator())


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
        for size in one_pass():
            rows += size
            if time.perf_counter() - start > SECONDS:
                break
        return rows / (time.perf_counter() - start)

    start = time.perf_counter()
    timed()
    return max(timed() for _ in range(3 if time.perf_counter() - start < SECONDS / 2 else 1))


def write_files(table, format, folder):
    paths, share = [f"{folder}/{number}.{format}" for number in range(FILES)], len(table) // FILES
    for number, path in enumerate(paths):
        write(table.slice(number * share, share), path, format)
    return paths


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mb", type=int, default=128, help="megabytes of values in each case")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    arguments = parser.parse_args()
    readers = {name: make for name, make in READERS.items() if importlib.util.find_spec(name.split(".")[0])}
    print(f"{'thousand rows/s':28}", *(f"{name:>17}" for name in readers))
    for kind in arguments.rows:
        make_table, formats = ROWS[kind]
        table = make_table(arguments.mb)
        for format in filter(arguments.formats.__contains__, formats):
            with tempfile.TemporaryDirectory() as folder:
                os.environ.update(MESHFEED_CACHE=folder, HF_HUB_OFFLINE="1", TF_CPP_MIN_LOG_LEVEL="3")
                paths = write_files(table, format, folder)
                for shuffled in False, True:
                    passes = [make(paths, format, shuffled, table.schema) for make in readers.values()]
                    ours, *peers = [one_pass and rows_a_second(one_pass) for one_pass in passes]
                    cells = [f"{rate / 1e3:,.0f} ({ours / rate:.2f}x)" if rate else "-" for rate in peers]
                    case = f"{format} {kind} {'shuffled' if shuffled else 'in order'}"
                    print(f"{case:28} {ours / 1e3:17,.0f}", *(f"{cell:>17}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
