"""Records of many local files in one pass.

A shuffled block takes a few records from each of a thousand shards. Asking each file in turn would
cost ten times what parsing the records does, so a kernel follows the files' addresses instead.
"""

import operator
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from pyarrow.fs import LocalFileSystem

from meshfeed.core.columns import Bytes, Column
from meshfeed.core.errors import DataError
from meshfeed.core.groups import Picks
from meshfeed.formats.index import DamagedIndex, Index
from meshfeed.formats.protocol import Format
from meshfeed.formats.storage import MAX_MAPS, File

_OPENED_ROWS = 8 << 20  # opening a file checks its whole index, so one block opens only so much
_FEWEST_FILES, _FEWEST_ROWS = 8, 64  # a block with fewer of both is as quick to read file by file
_COPIED_BYTES = (
    32 << 20
)  # of all directories. The rest stay mapped, and cost a look at their files each block.
_SHORT_BYTES = 1 << 16  # a directory that is not worth a map
_stamp = operator.attrgetter("size", "mtime_ns")
_NO_BYTES = Bytes.from_offsets(np.zeros(0, np.uint8), np.zeros(1))


class ScatteredReader:
    """For formats that `scatter`."""

    def __init__(self, format: Format, files: Sequence[File], indexes: Sequence[Index]) -> None:
        self.format, self.files, self.indexes = format, files, indexes
        self._usable = format.scatters and len(files) <= MAX_MAPS and all(file.is_local for file in files)
        count = len(files) if self._usable else 0
        self._held: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # these keep the addresses valid
        self._data, self._sizes = np.zeros((2, count), np.int64)
        self._tables = np.zeros((count, 4), np.int64)  # as `Format.find_runs` takes them
        self._counts = np.array([index.count for index in indexes[:count]])
        self._room, (self._opened, self._mapped) = _COPIED_BYTES, np.zeros((2, count), bool)
        self._directory_paths, self._directory_stamps = np.empty((2, count), object)
        self.stale = False  # once a mapped directory has changed, so that touching it could end the process
        self._paths = np.array([os.fsencode(file.url) for file in files[:count]], object)
        self._stamps = np.fromiter((file.stamp for file in files[:count]), object, count)

    def __reduce__(self) -> tuple[Any, ...]:
        return ScatteredReader, (self.format, self.files, self.indexes)

    def read(self, picks: Picks) -> Column | None:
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
            if not self._open(used[~self._opened[used]].tolist()):
                return None
        except (OSError, DataError, DamagedIndex):
            return None
        mapped = used[self._mapped[used]]
        if len(mapped) and not _unchanged(self._directory_paths[mapped], self._directory_stamps[mapped]):
            self.stale = True
            return None
        starts, stops = self.format.find_runs(self._tables[used], picks.which, picks.within)
        if ((starts < 0) | (stops < starts) | (stops > self._sizes[used][picks.which])).any():
            return None
        return self.format.from_runs(
            _NO_BYTES.fetched(self._data[used][picks.which] + starts, stops - starts)
        )

    def _open(self, numbers: list[int]) -> bool:
        room = _OPENED_ROWS
        for number in numbers:
            file, index = self.files[number], self.indexes[number]
            if room < 0 or index.chunks is not None:
                return False
            room -= index.count
            array, stored, facts = self.format.directory(file, index)
            array = np.ascontiguousarray(array)
            if stored and array.nbytes <= max(_SHORT_BYTES, self._room):
                array, self._room = array.copy(), self._room - array.nbytes
            elif stored:
                self._directory_paths[number], self._directory_stamps[number] = (
                    os.fsencode(stored[0]),
                    stored[1],
                )
                self._mapped[number] = True
            data, array = self._held.setdefault(number, (file.mapped(), array))  # of two threads', the first
            self._data[number], self._sizes[number] = data.ctypes.data, len(data)
            self._tables[number] = array.ctypes.data, *facts
            self._opened[number] = True
        return True


def _unchanged(paths: np.ndarray, stamps: np.ndarray) -> bool:
    """Arrow looks at all the files in one call, while `os.stat` would hand the GIL over for each."""
    try:
        return list(map(_stamp, LocalFileSystem().get_file_info(paths.tolist()))) == stamps.tolist()
    except OSError:
        return False
