"""How meshfeed compiles a loop, and the one loop that moves ragged data."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np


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
    if source.dtype == target.dtype:
        flat_source, flat_target = flat_source.view(np.uint8), flat_target.view(np.uint8)
    _copy_runs(read_only(flat_source), starts, lengths, flat_target, places, len(flat_source) // len(source))


@kernel
def _copy_runs(
    source: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    target: np.ndarray,
    places: np.ndarray,
    width: int,
) -> None:
    for run in range(len(starts)):
        count = lengths[run] * width
        # Indexing slices from zero spares the test for negative indices, so the loop vectorises.
        values = source[starts[run] * width :]
        out = target[places[run] * width :]
        for i in range(count):
            out[i] = values[i]
