"""Records of many local files in one pass.

A shuffled block takes a few records from each of a thousand shards. Asking each file in turn would
cost ten times what parsing the records does, so a kernel follows the files' addresses instead.
"""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from meshfeed.core.columns import Bytes
from meshfeed.core.groups import Picks
from meshfeed.core.runs import follow_runs
from meshfeed.formats.index import DamagedIndex, Index, stamp_of
from meshfeed.formats.storage import MAX_MAPS, File

_OPENED_ROWS = 8 << 20  # opening a file checks its whole index, so one block opens only so much
_FEWEST_FILES, _FEWEST_ROWS = 8, 64  # a block with fewer of both is as quick to read file by file
_COPIED_BYTES = 32 << 20  # of all indexes. The rest stay mapped, and cost a look at their files each block.
_SHORT_BYTES = 1 << 16  # an index that is not worth a map
_NO_BYTES = Bytes.from_offsets(np.zeros(0, np.uint8), np.zeros(1))


class ScatteredReader:
    """For formats whose index has an array, named `bounds`, of the n + 1 byte boundaries of n records."""

    def __init__(self, files: Sequence[File], indexes: Sequence[Index], bounds: str) -> None:
        self.files, self.indexes, self.bounds = files, indexes, bounds
        self._usable = bool(bounds) and len(files) <= MAX_MAPS and all(file.is_local for file in files)
        count = len(files) if self._usable else 0
        self._held: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # these keep the addresses valid
        self._data, self._tables, self._sizes = np.zeros((3, count), np.int64)
        self._counts = np.array([index.count for index in indexes[:count]])
        self._room, self._mapped = _COPIED_BYTES, np.zeros(count, bool)
        self._index_paths, self._index_stamps = np.empty((2, count), object)
        self.stale = False  # once a mapped index has changed, so that touching it could end the process
        self._paths = np.array([file.url for file in files[:count]], object)
        self._stamps = np.fromiter(((file.size, int(file.version)) for file in files[:count]), object, count)

    def __reduce__(self) -> tuple[Any, ...]:
        return ScatteredReader, (self.files, self.indexes, self.bounds)

    def read(self, picks: Picks) -> Bytes | None:
        """The rows picked from the files, or None to read file by file, which also reports any fault."""
        used = picks.parts
        if not self._usable:
            return None
        if len(used) < _FEWEST_FILES and (
            len(picks.which) < _FEWEST_ROWS or self._counts[used].max() > _OPENED_ROWS
        ):
            return None
        try:
            if not _unchanged(self._paths[used], self._stamps[used]):
                return None
            if not self._open(used[self._tables[used] == 0].tolist()):
                return None
        except (OSError, DamagedIndex):
            return None
        mapped = used[self._mapped[used]]
        if not _unchanged(self._index_paths[mapped], self._index_stamps[mapped]):
            self.stale = True
            return None
        tables = self._tables[used, None] * (0, 1, 1) + (0, 0, 8)  # each record stops where the next starts
        starts, stops = follow_runs(tables, picks.which, picks.within, 1)
        if ((starts < 0) | (stops < starts) | (stops > self._sizes[used][picks.which])).any():
            return None
        return _NO_BYTES.fetched(self._data[used][picks.which] + starts, stops - starts)

    def _open(self, numbers: list[int]) -> bool:
        room = _OPENED_ROWS
        for number in numbers:
            index = self.indexes[number]
            if room < 0 or index.chunks is not None:
                return False
            room -= index.count
            table = np.ascontiguousarray(index.array(self.bounds))
            if index.stored and table.nbytes <= max(_SHORT_BYTES, self._room):
                table, self._room = table.copy(), self._room - table.nbytes
            elif index.stored:
                self._index_paths[number], self._index_stamps[number] = index.stored
                self._mapped[number] = True
            # Of two threads, both take the first one's arrays. The table goes last, as it marks a file open.
            data, table = self._held.setdefault(number, (self.files[number].mapped(), table))
            self._data[number], self._sizes[number] = data.ctypes.data, len(data)
            self._tables[number] = table.ctypes.data
        return True


def _unchanged(paths: np.ndarray, stamps: np.ndarray) -> bool:
    try:
        return list(map(stamp_of, map(os.stat, paths))) == stamps.tolist()
    except OSError:
        return False
