"""Rows a second for the record, token, array and image formats, beside their usual readers.

    python benchmarks/record_formats.py [--mb 64] [--shards 8] [--formats tfrecord npy ...]

It needs TensorFlow, which writes the Examples, and `array_record`. Other peers that are not installed are
left out. Every reader repeats its warm files for 1.5 s, after a start that is not timed, and delivers
batches of NumPy arrays or `bytes`. Shuffled, tf.data and webdataset only use a buffer of 10,000 rows.
"""

import argparse
import importlib.util
import io
import itertools
import os
import struct
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np

import meshfeed as mf

TOKENS_A_ROW = {"small": 128, "large": 32_768}
BATCH = {"small": 256, "large": 16}
BUFFER_ROWS, MOST_FILES, SECONDS = 10_000, 20_000, 1.5


def serialize(rows):
    import tensorflow as tf

    for row in rows.tolist():
        example = tf.train.Example()
        example.features.feature["tokens"].int64_list.value.extend(row)
        example.features.feature["label"].int64_list.value.append(row[0] % 10)
        yield example.SerializeToString()


def write_tfrecord(path, rows):
    import tensorflow as tf

    with tf.io.TFRecordWriter(path, "GZIP" if path.endswith(".gz") else "") as writer:
        for record in serialize(rows):
            writer.write(record)


def write_array_record(path, rows):
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(path, "group_size:1")
    for record in serialize(rows):
        writer.write(record)
    writer.close()


def write_tar(path, rows):
    with tarfile.open(path, "w") as archive:
        for number, row in enumerate(rows[: MOST_FILES // 8]):
            for ending, data in ("cls", b"%d" % (row[0] % 10)), ("jpg", row.tobytes()):
                member = tarfile.TarInfo(f"{number}.{ending}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))


def write_images(path, rows):
    os.mkdir(path)
    for number, row in enumerate(rows[: MOST_FILES // 8]):
        row.tofile(f"{path}/{number}.jpg")


def write_megatron(path, rows):
    count, numbers = len(rows), np.arange(len(rows) + 1)
    parts = np.full(count, rows.shape[1], np.int32), numbers[:-1] * rows[0].nbytes, numbers
    Path(path).write_bytes(b"".join([struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, count, count + 1), *parts]))
    rows.tofile(Path(path).with_suffix(".bin"))


def meshfeed_reader(paths, format, length, batch, shuffled):
    options = {"dtype": "uint16", "length": length} if format == "bin" else {}
    rows = mf.read(Path(paths[0]).parent, **options)
    rows = rows.shuffle(seed=0) if shuffled else rows
    return iter(mf.Loader(rows.repeat().batch(batch)))


def tensorflow_reader(paths, format, length, batch, shuffled):
    import tensorflow as tf

    tf.get_logger().setLevel("ERROR")
    if format == "images":
        files = sorted(str(file) for path in paths for file in Path(path).iterdir())
        rows = tf.data.Dataset.from_tensor_slices(files)
        rows = (rows.shuffle(len(files)) if shuffled else rows).repeat()
        return rows.map(tf.io.read_file, -1).batch(batch).prefetch(-1).as_numpy_iterator()
    schema = {
        "tokens": tf.io.FixedLenFeature([length], tf.int64),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }
    rows = tf.data.TFRecordDataset(paths, "GZIP" if format.endswith(".gz") else "", buffer_size=1 << 22)
    batches = (rows.shuffle(BUFFER_ROWS) if shuffled else rows).repeat().batch(batch)
    return (
        batches.map(lambda records: tf.io.parse_example(records, schema), -1).prefetch(-1).as_numpy_iterator()
    )


def grain_reader(paths, format, length, batch, shuffled):
    import grain
    import tensorflow as tf

    def parse(record):
        features = tf.train.Example.FromString(record).features.feature
        return {name: np.array(feature.int64_list.value) for name, feature in features.items()}

    rows = grain.MapDataset.source(grain.sources.ArrayRecordDataSource(paths))
    batches = (rows.shuffle(seed=0) if shuffled else rows).repeat().map(parse).batch(batch)
    return iter(batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)))


def webdataset_reader(paths, format, length, batch, shuffled):
    import webdataset

    rows = webdataset.WebDataset(paths, shardshuffle=False)
    rows = rows.shuffle(BUFFER_ROWS) if shuffled else rows
    return iter(rows.to_tuple("cls", "jpg").map_tuple(int, None).batched(batch).repeat())


def numpy_reader(paths, format, length, batch, shuffled):
    """Fancy indexing of maps, one shard a batch. It needs equal rows, and loads `.npz` files whole."""
    rng = np.random.default_rng(0)
    for path in itertools.cycle(paths):
        if format in ("bin", "idx"):
            rows = np.memmap(Path(path).with_suffix(".bin"), np.uint16, "r").reshape(-1, length)
        else:
            rows = np.load(path, mmap_mode="r") if format == "npy" else np.load(path)["tokens"]
        rows, order = np.asarray(rows), rng.permutation(len(rows)) if shuffled else np.arange(len(rows))
        for start in range(0, len(rows) - batch + 1, batch):
            taken = rows[order[start : start + batch]]
            yield taken.astype(np.int32) if format in ("bin", "idx") else taken


# By the ending of its files: each format's writer, and its peer's module and reader.
FORMATS = {
    "tfrecord": (write_tfrecord, "tensorflow", tensorflow_reader),
    "tfrecord.gz": (write_tfrecord, "tensorflow", tensorflow_reader),
    "array_record": (write_array_record, "grain", grain_reader),
    "tar": (write_tar, "webdataset", webdataset_reader),
    "images": (write_images, "tensorflow", tensorflow_reader),
    "idx": (write_megatron, "numpy", numpy_reader),
    "bin": (lambda path, rows: rows.tofile(path), "numpy", numpy_reader),
    "npy": (np.save, "numpy", numpy_reader),
    "npz": (lambda path, rows: np.savez(path, tokens=rows), "numpy", numpy_reader),
}


def batches_a_second(batches):
    next(batches)
    for seconds in SECONDS, SECONDS:
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            next(batches)
            count += 1
    if hasattr(batches, "close"):
        batches.close()
    return count / elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mb", type=int, default=64, help="megabytes of tokens in each case")
    parser.add_argument("--shards", type=int, default=8)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    arguments = parser.parse_args()
    print(f"{'thousand rows/s':30} {'meshfeed':>10} {'peer':>10}")
    for format, (size, length) in itertools.product(arguments.formats, TOKENS_A_ROW.items()):
        write, peer, peer_reader = FORMATS[format]
        shape = (arguments.mb * 10**6 // (2 * length), length)
        rows = (np.random.default_rng(0).zipf(1.1, shape) % 50_257).astype(np.uint16)
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(MESHFEED_CACHE=f"{folder}/.cache", TF_CPP_MIN_LOG_LEVEL="3")
            paths = [f"{folder}/{number:05}.{format}" for number in range(arguments.shards)]
            for path, part in zip(paths, np.array_split(rows, len(paths)), strict=True):
                write(path, part)
            for shuffled in False, True:
                readers = [meshfeed_reader, peer_reader][: 2 if importlib.util.find_spec(peer) else 1]
                ours, *theirs = [
                    batches_a_second(reader(paths, format, length, BATCH[size], shuffled)) * BATCH[size] / 1e3
                    for reader in readers
                ]
                case = f"{format} {size} {'shuffled' if shuffled else 'in order'}"
                cells = [f"{rate:10,.1f} {ours / rate:6.2f}x {peer}" for rate in theirs]
                print(f"{case:30} {ours:10,.1f}", *cells, flush=True)


if __name__ == "__main__":
    main()
