"""Split an array of positions by the part (file, chunk, dataset) that holds each."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np


class Groups(NamedTuple):
    """Rows by part. Read each part's rows, then pass the results and `places` to `concat`."""

    parts: list[int]
    rows: list[np.ndarray]  # for each part, the indices of its rows, ascending
    places: np.ndarray | None  # None if the parts already lie in order


def group_by(parts: np.ndarray) -> Groups:
    """Group row indices by the non-negative part number of each row."""
    if not len(parts):
        return Groups([], [], None)
    if (parts[1:] >= parts[:-1]).all():
        order, places = np.arange(len(parts)), None
    else:
        lowest = parts.min()
        narrow = (parts - lowest).astype(np.uint16) if parts.max() - lowest < 1 << 16 else parts
        order = places = narrow.argsort(kind="stable")  # a radix sort, for 16 bits
        parts = parts[order]
    bounds = [0, *(np.flatnonzero(parts[1:] != parts[:-1]) + 1).tolist(), len(parts)]
    rows = [order[start:stop] for start, stop in pairwise(bounds)]
    return Groups(parts[bounds[:-1]].tolist(), rows, places)


def part_of(offsets: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The part that holds each position, given the parts' n + 1 boundaries."""
    return offsets.searchsorted(positions, "right") - 1
