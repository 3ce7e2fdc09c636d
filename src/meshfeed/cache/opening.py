"""Finds a pipeline's cache in a folder, has it built if need be, and presents it as a source."""

import contextlib
import errno
import fcntl
import hashlib
import json
import logging
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from meshfeed.cache.building import build, writing
from meshfeed.cache.checking import first_changed_row
from meshfeed.cache.manifest import FINISHED, StoredRows
from meshfeed.cache.tapes import DamagedCache
from meshfeed.core.columns import Column
from meshfeed.core.errors import DataError, whole_number
from meshfeed.core.jobs import Run
from meshfeed.core.source import Source
from meshfeed.core.step import Step
from meshfeed.steps.apply import Apply

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)

logger = logging.getLogger("meshfeed")


class CacheSource(Source):
    """It pickles as its path, so a worker gets none of the steps before it."""

    name = "cache"

    def __init__(self, entry: Path, rows: StoredRows, identity: dict[str, Any], upstream: Run | None) -> None:
        self.entry, self.count, self._identity = entry, rows.count, identity
        self._rows, self._upstream = rows, upstream

    @cached_property
    def _rows(self) -> StoredRows:
        if not self.entry.exists():
            raise DataError(f"A worker cannot see the cache {self.entry}. Put it on a disk that all share.")
        return StoredRows.finished(self.entry)

    def __getstate__(self) -> dict[str, Any]:
        return {"entry": self.entry, "count": self.count, "_identity": self._identity, "_upstream": None}

    def arguments(self) -> dict[str, Any]:
        return {"rows": self.count, **self._identity}

    def version(self) -> Any:
        return self.entry.name

    def read(self, records: np.ndarray) -> Column:
        return self._rows.take(records)

    def locate(self, record: int) -> str:
        where = f"row {record} of the cache {self.entry}"
        with contextlib.suppress(DamagedCache):
            if self._upstream:
                return f"{self._upstream.locate(self._rows.record(record))} ({where})"
        return where


def open_cache(step: Step, folder: str | os.PathLike[str], version: str | int | None) -> Source:
    """The rows of `step`, from a cache in `folder` that is built now unless it is there."""
    if not isinstance(version, str | None):
        if isinstance(version, bool) or not hasattr(version, "__index__"):
            raise TypeError(f"`version` must be a string or an integer, but is {version!r}.")
        version = whole_number("version", version, least=None)
    if step.endless:
        raise ValueError("`cache` cannot store endless data. Move it before `repeat`, or after a `take`.")
    files: list[Any] = [[] if source.name == "range" else source.version() for source in step.sources]
    unseen = [node.label() for node in step.walk() if isinstance(node, Apply) and node.action.user_code]
    if version is None and (unseen or None in files):
        raise ValueError(
            f"`cache` needs a `version`, because it cannot see changes to {[*unseen, 'data in memory'][0]}. "
            "Pass `version=1`, and raise it whenever the rows would change."
        )
    identity = {"upstream": _digest(step.fingerprint()), "version": version}
    entry = _local(folder) / f"cache-{_digest([identity, files])}"
    upstream = None if None in files else Run(step)  # data in memory has no names, and should be free to go
    return CacheSource(entry, _stored_rows(step, entry, version), identity, upstream)


def _stored_rows(step: Step, entry: Path, version: str | int | None) -> StoredRows:
    with contextlib.suppress(DamagedCache):  # a sound cache needs no lock, so its folder may be read-only
        return _checked(step, entry, version)
    with _locked(entry):
        if (entry / FINISHED).exists():
            with contextlib.suppress(DamagedCache):
                return _checked(step, entry, version)
            logger.warning("The cache %s is damaged, so it is built again.", entry)
            with writing(entry):
                (entry / FINISHED).unlink(missing_ok=True)
        build(step, entry)
        return StoredRows.finished(entry)


def _local(folder: str | os.PathLike[str]) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"`folder` must be a path, but is {folder!r}.")
    path = os.fspath(folder).removeprefix("file://")
    if not path or "://" in path:
        found = f"a {path.partition('://')[0]}:// URL" if path else "empty"
        raise ValueError(f"`folder` must be on a local or mounted disk, to be memory-mapped, but is {found}.")
    return Path(path).expanduser().absolute()


def _checked(step: Step, entry: Path, version: str | int | None) -> StoredRows:
    rows = StoredRows.finished(entry)
    if (row := first_changed_row(rows, step, finished=True)) is not None:
        raise DataError(
            f"The cache {entry} is stale: the pipeline now gives another row {row} than it stored under "
            f"`version={version!r}`. If code or data changed, pass a new `version`; if this is another "
            "pipeline, give it a folder of its own. For random numbers, use `random_map`."
        )
    return rows


@contextlib.contextmanager
def _locked(entry: Path) -> Iterator[None]:
    """One builder at a time. The system drops the lock of a process that dies."""
    with contextlib.ExitStack() as cleanup:
        with writing(entry):
            entry.mkdir(parents=True, exist_ok=True)
            lock = cleanup.enter_context(open(entry / "lock", "ab"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                logger.warning("Waiting for another process to build the cache %s.", entry)
                fcntl.flock(lock, fcntl.LOCK_EX)
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
        yield


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]
