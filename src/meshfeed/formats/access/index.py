"""What a scan learns about one file, and the cache that keeps it between runs."""

import contextlib
import hashlib
import json
import logging
import os
import struct
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from meshfeed.formats.access.storage import File, map_version

_MAGIC = b"meshfeed index 1"
_PREFIX = struct.Struct("<16sQQ")  # magic, then the length and the CRC of the JSON header
_PAGE_WORDS = 128  # arrays are checked a page at a time as they are used, so opening costs nothing per row
_WEIGHTS = np.arange(1, 2 * _PAGE_WORDS, 2, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)

logger = logging.getLogger("meshfeed")
_damaged: set[object] = set()  # the `stored` of such entries, which a read-only folder would offer again


class DamagedIndex(Exception):
    """A cached index is missing or wrong. The source builds it again."""


class Index:
    """The row count of one file, and what its format needs in order to find rows.

    `meta` is small JSON, held in memory for every file. `arrays` are one-dimensional integer arrays of any
    length, which come back mapped, as int64. A chunked file lists `chunks` as pairs of a row count and the
    uncompressed bytes of all columns.
    """

    companion: File | None = None
    stored: tuple[str, tuple[int, int]] | None = None  # the path, size and time of a file that it maps

    def __init__(
        self,
        count: int,
        *,
        meta: Mapping[str, Any] | None = None,
        arrays: Mapping[str, np.ndarray] | None = None,
        chunks: Sequence[Sequence[int]] | None = None,
    ) -> None:
        self.count, self.meta = int(count), dict(meta or {})
        self.chunks = None if chunks is None else np.array(chunks, np.int64).reshape(-1, 2)
        self.arrays = {name: np.asarray(array, np.int64) for name, array in (arrays or {}).items()}

    def take(self, name: str, positions: np.ndarray) -> np.ndarray:
        """`arrays[name][positions]`, for positions that are not negative."""
        return self.arrays[name][positions]

    def array(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """`arrays[name][start:stop]`, which takes time in proportion to its length."""
        return self.arrays[name][start:stop]


class _StoredIndex(Index):
    """An index whose arrays lie in a file, as pages of int64 followed by a checksum for each page."""

    def __init__(self, path: str, status: os.stat_result, start: int, header: dict[str, Any]) -> None:
        super().__init__(header["count"], meta=header["meta"], chunks=header["chunks"])
        self._path, self._start = path, start
        self.stored = path, _stamp(status)
        self._places: dict[str, list[int]] = header["places"]  # first word and length
        self._pages: int = header["pages"]
        self._checked: np.ndarray | None = None

    def take(self, name: str, positions: np.ndarray) -> np.ndarray:
        places = positions + self._places[name][0]
        return self._words(places // _PAGE_WORDS)[places]

    def array(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        first, length = self._places[name]
        start, stop = first + start, first + (length if stop is None else stop)
        return self._words(np.arange(start // _PAGE_WORDS, _pages_for(stop)))[start:stop]

    def _words(self, pages: np.ndarray) -> np.ndarray:
        """All the words, once those of `pages` are known to be sound."""
        size, time = self._check_unchanged()
        try:
            words = map_version(self._path, str(time), size)[self._start :].view("<i8")
        except OSError:
            self._check_unchanged()
            raise  # a new entry could not be mapped either
        if self._checked is None:
            self._checked = np.zeros(self._pages, bool)
        if len(pages := pages[~self._checked[pages]]):
            pages, end = pages[np.diff(pages, prepend=-1) != 0], self._pages * _PAGE_WORDS
            if (_checksums(words[:end].reshape(-1, _PAGE_WORDS)[pages]) != words[end:][pages]).any():
                _damaged.add(self.stored)
                raise DamagedIndex
            self._checked[pages] = True
        return words

    def _check_unchanged(self) -> tuple[int, int]:
        with contextlib.suppress(OSError):
            if (self._path, stamp := _stamp(os.stat(self._path))) == self.stored:
                return stamp
        raise DamagedIndex

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_checked": None}


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _pages_for(words: int) -> int:
    return -(-words // _PAGE_WORDS)


def _checksums(pages: np.ndarray) -> np.ndarray:
    return (pages.view(np.uint64) @ _WEIGHTS + np.uint64(1)).view(np.int64)  # zeroed pages must not pass


def cache_folder() -> Path:
    """`$MESHFEED_CACHE`, or else the user's cache folder."""
    return Path(os.environ.get("MESHFEED_CACHE") or platformdirs.user_cache_dir("meshfeed")).expanduser()


def write_atomically(path: Path, pieces: Iterable[Any]) -> None:
    """Readers see the old file or the whole new one, however many processes write it at once."""
    scratch = path.with_suffix(f".{os.urandom(8).hex()}.tmp")
    try:
        with scratch.open("xb") as stream:
            stream.writelines(pieces)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


class IndexCache:
    """A folder with one entry for each `subject`, which is valid while its `version` stays the same."""

    def __init__(self, folder: str | None) -> None:
        self.folder = os.path.abspath(os.path.expanduser(folder or cache_folder() / "indexes"))
        self._warned = False

    def _path(self, subject: str) -> str:
        name = hashlib.sha256(subject.encode(errors="surrogatepass")).hexdigest()[:32]
        return f"{self.folder}/{name}.index"

    def load(self, subject: str, version: str) -> Index | None:
        """The entry, or None if it is missing, stale or damaged."""
        path = self._path(subject)
        try:
            with open(path, "rb") as stream:
                status = os.fstat(stream.fileno())
                magic, length, checksum = _PREFIX.unpack(stream.read(_PREFIX.size))
                text = stream.read(min(length, status.st_size))
        except (OSError, struct.error):
            return None
        if magic != _MAGIC or zlib.crc32(text) != checksum or (path, _stamp(status)) in _damaged:
            return None
        header, start = json.loads(text), _PREFIX.size + length
        if header["version"] != version or status.st_size != start + 8 * header["pages"] * (_PAGE_WORDS + 1):
            return None
        return _StoredIndex(path, status, start, header)

    def store(self, subject: str, version: str, index: Index) -> Index:
        """Save an index and return its mapped form."""
        try:
            os.makedirs(self.folder, exist_ok=True)
            write_atomically(Path(self._path(subject)), _serialise(version, index))
        except OSError as error:
            if not self._warned:
                self._warned = True
                logger.warning(
                    "Indexes cannot be saved in %s (%s), so each run builds them again. "
                    "Set MESHFEED_CACHE or `index_dir` to a folder that can be written.",
                    self.folder,
                    error.strerror,
                )
            return index
        return self.load(subject, version) or index


def _serialise(version: str, index: Index) -> list[Any]:
    places, body, sums, pages = {}, [], [], 0
    for name, array in index.arrays.items():
        places[name] = [pages * _PAGE_WORDS, len(array)]
        whole = len(array) - len(array) % _PAGE_WORDS
        for part in (
            np.ascontiguousarray(array[:whole]),
            np.pad(array[whole:], (0, -len(array) % _PAGE_WORDS)),
        ):
            body.append(part)
            sums.append(_checksums(part.reshape(-1, _PAGE_WORDS)))
        pages += _pages_for(len(array))
    chunks = None if index.chunks is None else index.chunks.tolist()
    header = {"version": version, "count": index.count, "meta": index.meta, "chunks": chunks}
    text = json.dumps(header | {"places": places, "pages": pages}).encode()
    text += b" " * (-len(text) % 8)
    return [_PREFIX.pack(_MAGIC, len(text), zlib.crc32(text)), text, *body, *sums]
