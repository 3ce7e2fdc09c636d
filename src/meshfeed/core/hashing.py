"""Keys and keyed permutations. Saved states depend on every bit here, on every architecture."""

import hashlib
import json
from typing import Any

import numpy as np

from meshfeed.core.kernels import kernel


def digest(*parts: Any) -> str:
    """A short, stable hash of JSON-able values."""
    return hashlib.blake2b(json.dumps(parts, sort_keys=True).encode(), digest_size=8).hexdigest()


def key_for(*parts: Any) -> int:
    """A signed 64-bit key from JSON-able values, such as a purpose and a seed."""
    return int.from_bytes(bytes.fromhex(digest(*parts)), "little", signed=True)


def combine(keys: np.ndarray | int, values: np.ndarray | int) -> np.ndarray:
    """Hash each value into its key. Either side may be one number; the result is an int64 array."""
    return _combine(_as_int64(keys), _as_int64(values))


def permute(positions: np.ndarray, counts: np.ndarray | int, keys: np.ndarray | int) -> np.ndarray:
    """Where each position goes under the permutation of `range(count)` that its key selects."""
    return _permute(_as_int64(positions), _as_int64(counts), _as_int64(keys))


def _as_int64(values: np.ndarray | int) -> np.ndarray:
    return np.ascontiguousarray(values, np.int64)


@kernel
def scramble(bits: np.uint64) -> np.uint64:
    """SplitMix64's output function, for use inside kernels."""
    bits += np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@kernel
def _combine(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    out = np.empty(len(values) if len(keys) == 1 else len(keys), np.int64)
    for i in range(len(out)):
        key, value = keys[min(i, len(keys) - 1)], values[min(i, len(values) - 1)]
        out[i] = np.int64(scramble(scramble(np.uint64(key)) ^ np.uint64(value)))
    return out


@kernel
def _permute(positions: np.ndarray, counts: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """A Feistel network on a small square that holds `count`, walked until it lands inside."""
    out = np.empty(len(positions), np.int64)
    count, side = np.uint64(0), np.uint64(0)
    for i in range(len(out)):
        if count != np.uint64(counts[min(i, len(counts) - 1)]):
            count = np.uint64(counts[min(i, len(counts) - 1)])
            # On an odd side, every round would be an even permutation, and so would the whole.
            side = np.uint64(max(4, (int(np.sqrt(np.float64(count))) + 2) // 2 * 2))
        key = np.uint64(keys[min(i, len(keys) - 1)])
        left, right = np.uint64(positions[i]) // side, np.uint64(positions[i]) % side
        while True:
            for turn in range(6 if side > 32 else 16):  # a small square needs more rounds to mix
                noise = scramble(key ^ (right + (np.uint64(turn) << np.uint64(32)))) >> np.uint64(32)
                mixed = left + ((noise * side) >> np.uint64(32))
                left, right = right, mixed - side if mixed >= side else mixed
            if left * side + right < count:
                break
        out[i] = np.int64(left * side + right)
    return out
