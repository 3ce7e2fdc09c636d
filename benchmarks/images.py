"""Images a second through a random resized crop and a flip, from JPEG files and from a cache, beside tf.data.

    python benchmarks/images.py FOLDER [--seconds 5]

FOLDER holds one folder of JPEG files for each class. meshfeed reads them from the files. tf.data gets
them in memory and decodes only the crop; it is left out if TensorFlow is not installed.
"""

import argparse
import importlib.util
import tempfile
import time
from pathlib import Path

import meshfeed as mf

BATCH, SIDE = 64, 224


def meshfeed_batches(rows):
    steps = mf.image.random_resized_crop(SIDE), mf.image.random_flip()
    with iter(mf.Loader(rows.shuffle(seed=0).repeat().decode_image(*steps).batch(BATCH))) as batches:
        yield from batches


def tfdata_batches(folder):
    import tensorflow as tf

    def augment(file):
        corner, size, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(file),
            tf.zeros([0, 0, 4]),
            min_object_covered=0,
            aspect_ratio_range=(3 / 4, 4 / 3),
            area_range=(0.08, 1),
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        crop = tf.io.decode_and_crop_jpeg(file, tf.concat([corner[:2], size[:2]], 0), channels=3)
        return tf.image.random_flip_left_right(tf.cast(tf.image.resize(crop, (SIDE, SIDE)), tf.uint8))

    files = [path.read_bytes() for path in sorted(folder.glob("*/*"))]
    rows = tf.data.Dataset.from_tensor_slices(files).shuffle(len(files)).repeat()
    yield from rows.map(augment, tf.data.AUTOTUNE).batch(BATCH).prefetch(tf.data.AUTOTUNE).as_numpy_iterator()


def measure(batches, seconds):
    """Images a second, and microseconds of CPU an image."""
    next(batches)
    for span in seconds / 3, seconds:  # the first drains the buffers
        start, cpu_start, images = time.perf_counter(), time.process_time(), 0
        while (elapsed := time.perf_counter() - start) < span:
            next(batches)
            images += BATCH
    cpu = time.process_time() - cpu_start
    batches.close()
    return images / elapsed, cpu / images * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=5)
    args = parser.parse_args()

    photos = mf.read(args.folder)
    with tempfile.TemporaryDirectory() as scratch:
        whole = photos.decode_image().cache(Path(scratch, "whole"))
        small = photos.decode_image(mf.image.resize(256)).cache(Path(scratch, "small"))
        cases = {
            "meshfeed, files": meshfeed_batches(photos),
            "meshfeed, cached at full size": meshfeed_batches(whole),
            "meshfeed, cached at 256": meshfeed_batches(small),
        }
        if importlib.util.find_spec("tensorflow"):
            cases["tf.data"] = tfdata_batches(args.folder)
        results = {name: measure(batches, args.seconds) for name, batches in cases.items()}
    for name, (rate, cpu) in results.items():
        ratio = f"{rate / results['tf.data'][0]:6.2f}x" if "tf.data" in results else ""
        print(f"{name:32}{rate:9,.0f} images/s{cpu:8,.0f} µs of CPU each {ratio}")


if __name__ == "__main__":
    main()
