"""Large arrays on recycled pages, since fresh pages cost more than the copy that fills them.

Storage returns to the pool only when the last array that views it is gone, as with `malloc`.
A batch that a user or a `jax.Array` still holds is therefore never written again.
"""

import math
from collections import defaultdict

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

SMALLEST_POOLED_BYTES = 1 << 18
MOST_IDLE_BYTES = 192 << 20
ALIGNMENT = 64  # what XLA asks of a host buffer before it will use it without a copy

_idle: defaultdict[int, list[np.ndarray]] = defaultdict(list)


class _Lease:
    """The base object of a pooled array. It takes no lock, because `__del__` can run anywhere."""

    def __init__(self, storage: np.ndarray, size: int) -> None:
        self.storage, self.pool, self.limit = storage, _idle, MOST_IDLE_BYTES
        address = -(-storage.ctypes.data // ALIGNMENT) * ALIGNMENT
        self.__array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 3,
        }

    def __del__(self) -> None:
        pool, size = self.pool, len(self.storage)
        excess = sum([key * len(spare) for key, spare in pool.copy().items()]) + size - self.limit
        for other in pool.copy() if excess > 0 else ():  # sizes that are out of use make way first
            if other != size and excess > 0:
                excess -= other * len(pool.pop(other, ()))
        if excess <= 0:
            pool[size].append(self.storage)


def allocate(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Like `np.empty`, for an array that the caller fills completely."""
    dtype = np.dtype(dtype)
    size = math.prod(shape) * dtype.itemsize
    if size < SMALLEST_POOLED_BYTES or dtype.hasobject:
        return np.empty(shape, dtype)
    grain = 1 << (size.bit_length() - 3)  # four size classes between powers of two
    capacity = -(-size // grain) * grain + ALIGNMENT
    try:
        storage = _idle[capacity].pop()
    except IndexError:
        storage = np.empty(capacity, np.uint8)
    return np.asarray(_Lease(storage, size)).view(dtype).reshape(shape)


def release_idle() -> None:
    """Give unused storage, ours and Arrow's, back to the system."""
    _idle.clear()
    pa.default_memory_pool().release_unused()
