"""How meshfeed compiles a loop, and the one loop that moves ragged data."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from meshfeed.core.intrinsics import copy_64, fence, prefetch, stream_64

CACHED_BYTES = 6 << 20


def kernel(loop: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use, keep the machine code on disk, and run without the GIL."""
    return numba.njit(nogil=True, cache=True, error_model="numpy")(loop)


def read_only(array: np.ndarray) -> np.ndarray:
    """A read-only view. Numba would compile a kernel twice to take both mapped and ordinary arrays."""
    view = array.view(np.ndarray)
    view.flags.writeable = False
    return view


def copy_runs(
    source: np.ndarray, starts: np.ndarray, lengths: np.ndarray, target: np.ndarray, places: np.ndarray
) -> None:
    """`target[p : p + n] = source[s : s + n]` for each run, along axis 0 of contiguous arrays.

    Bounds are not checked: whoever takes offsets from a file validates them first.
    """
    if not source.size or not target.size:
        return
    flat_source, flat_target = source.reshape(-1), target.reshape(-1)
    loop = _convert_runs
    if source.dtype == target.dtype:
        loop, flat_source, flat_target = _copy_bytes, flat_source.view(np.uint8), flat_target.view(np.uint8)
    loop(read_only(flat_source), starts, lengths, flat_target, places, len(flat_source) // len(source))


@kernel
def _copy_bytes(
    source: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    target: np.ndarray,
    places: np.ndarray,
    width: int,
) -> None:
    base = np.int64(source.ctypes.data)
    # A target larger than the caches would be read only to be overwritten.
    streams = len(target) > CACHED_BYTES and not (np.int64(target.ctypes.data) | width) & 63
    for run in range(len(starts)):
        start, count, place = starts[run] * width, lengths[run] * width, places[run] * width
        # Shuffled runs miss every cache, so ask for a later one while this one is copied.
        later = starts[min(run + (2 if count > 512 else 8), len(starts) - 1)] * width
        for i in range(0, count - 63, 64):
            if i < 4096:
                prefetch(source, min(later + i, len(source) - 1), 0)
            if streams:
                stream_64(target, place + i, base + start + i)
            else:
                copy_64(target, place + i, base + start + i)
        if count < 64:
            for j in range(np.uint64(count)):
                target[np.uint64(place) + j] = source[np.uint64(start) + j]
        elif count & 63:
            copy_64(target, place + count - 64, base + start + count - 64)
    fence(target, 0, 0)


@kernel
def _convert_runs(
    source: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    target: np.ndarray,
    places: np.ndarray,
    width: int,
) -> None:
    for run in range(len(starts)):
        # Unsigned indices spare the test for negative ones, so the loop vectorises.
        start, place = np.uint64(starts[run] * width), np.uint64(places[run] * width)
        for i in range(np.uint64(lengths[run] * width)):
            target[place + i] = source[start + i]
