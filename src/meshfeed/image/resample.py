"""Copy windows out of decoded images, through an antialiased bilinear filter.

One call serves many images and reads each where it lies. The resizers of Pillow and OpenCV take one
image a call, and their antialiased filters cost several times as much.
"""

import math

import numpy as np

from meshfeed.core.kernels import kernel
from meshfeed.image.instructions import (
    LANES,
    add_weighted,
    bytes_at,
    lanes_of,
    load_bytes,
    load_float_square,
    store_byte_square,
    store_floats,
)
from meshfeed.image.windows import HIGH, LOW, SIZE, START, STEP, Windows

BAND = 4  # output rows made at once
FLOAT_BYTES = 4


def resample(
    sources: np.ndarray, sizes: np.ndarray, windows: Windows, targets: np.ndarray, channels: int
) -> None:
    """Draw each window. `sources` and `targets` are the addresses of contiguous uint8 images."""
    _resample(sources, np.ascontiguousarray(sizes), windows.axes, windows.turned, targets, channels)


@kernel
def _resample(
    sources: np.ndarray,
    sizes: np.ndarray,
    axes: np.ndarray,
    turned: np.ndarray,
    targets: np.ndarray,
    channels: int,
) -> None:
    for image in range(len(sources)):
        tops, down = _filter(axes[image, 0], sizes[image, 0])
        lefts, across = _filter(axes[image, 1], sizes[image, 1])
        height, width, stride = len(tops), len(lefts), sizes[image, 1] * channels
        left = min(lefts[0], lefts[-1])
        source, target = sources[image] + left * channels, targets[image]
        if down.shape[1] == across.shape[1] == 1 and axes[image, 1, STEP] == 1 and not turned[image]:
            if lefts[-1] - left == width - 1:
                for y in range(height):
                    _copy(source + tops[y] * stride, target + y * width * channels, width * channels)
                continue

        # Every pixel is handled as four channels, so the last of a line spills into the padding.
        span = (max(lefts[0], lefts[-1]) + across.shape[1] - left) * channels
        blended = np.zeros((BAND, span + 4), np.float32)
        lines = np.empty((BAND, width * channels + 4), np.uint8)
        for top in range(0, height, BAND):
            count = min(BAND, height - top)
            for row in range(count):
                _blend_rows(source + tops[top + row] * stride, stride, down[top + row], blended[row], span)
            _blend_columns(blended, lefts, left, across, channels, lines)
            for row in range(count):
                y, line = top + row, np.int64(lines.ctypes.data) + row * lines.shape[1]
                if not turned[image]:
                    _copy(line, target + y * width * channels, width * channels)
                    continue
                for x in range(width):
                    _copy(line + x * channels, target + (x * height + y) * channels, channels)


@kernel
def _filter(axis: np.ndarray, extent: int) -> tuple[np.ndarray, np.ndarray]:
    """For each output pixel, the first source pixel that it reads, and the weights from there on."""
    low = min(max(math.floor(axis[LOW]), 0), extent - 1)
    high = max(min(math.ceil(axis[HIGH]), extent), low + 1)
    reach = max(abs(axis[STEP]), 1.0)
    aligned = abs(axis[STEP]) == 1 and axis[START] == math.floor(axis[START])
    taps = 1 if aligned else min(math.ceil(2 * reach), high - low)
    firsts = np.empty(int(axis[SIZE]), np.int64)
    weights = np.empty((len(firsts), taps), np.float32)
    for i in range(len(firsts)):
        centre = axis[START] + (i + 0.5) * axis[STEP]
        first = firsts[i] = min(max(math.floor(centre - reach + 0.5), low), high - taps)
        total = 0.0
        for tap in range(taps):
            weights[i, tap] = max(reach - abs(first + tap + 0.5 - centre), 0.0)
            total += weights[i, tap]
        for tap in range(taps):
            weights[i, tap] /= np.float32(total)
    return firsts, weights


@kernel
def _blend_rows(source: int, stride: int, weights: np.ndarray, out: np.ndarray, span: int) -> None:
    if span < LANES:
        for i in range(span):
            out[i] = 0
            for tap in range(len(weights)):
                out[i] += np.float32(bytes_at(source)[tap * stride + i]) * weights[tap]
        return
    for start in range(0, span, LANES):
        i, total = min(start, span - LANES), lanes_of(0)
        for tap in range(len(weights)):
            total = add_weighted(total, load_bytes(source + tap * stride + i), weights[tap])
        store_floats(np.int64(out.ctypes.data) + i * FLOAT_BYTES, total)


@kernel
def _blend_columns(
    rows: np.ndarray, lefts: np.ndarray, left: int, weights: np.ndarray, channels: int, lines: np.ndarray
) -> None:
    pixel_bytes = channels * FLOAT_BYTES
    origin = np.int64(rows.ctypes.data) - left * pixel_bytes
    for x in range(len(lefts)):
        total = lanes_of(0.5)  # so that rounding down rounds to the nearest
        for tap in range(weights.shape[1]):
            pixels = load_float_square(origin + (lefts[x] + tap) * pixel_bytes, rows.strides[0])
            total = add_weighted(total, pixels, weights[x, tap])
        store_byte_square(np.int64(lines.ctypes.data) + x * channels, lines.strides[0], total)


@kernel
def _copy(source: int, target: int, count: int) -> None:
    values, out = bytes_at(source), bytes_at(target)
    for i in range(count):
        out[i] = values[i]
