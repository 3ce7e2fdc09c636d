"""Runs a pipeline into a build: a folder of tapes that one process writes, and then publishes.

Where a file system's locks do not reach other hosts, several builds may run at once. That is safe, since
whoever continues a build first renames its folder, and so takes it from its previous writer.
"""

import contextlib
import errno
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from meshfeed.cache.checking import first_changed_row
from meshfeed.cache.encoding import MOST_DEPTH, append, new_slot
from meshfeed.cache.forms import Unstorable
from meshfeed.cache.manifest import (
    FINISHED,
    SCRATCH,
    UNFINISHED,
    Manifest,
    StoredRows,
    read_manifest,
    write_manifest,
)
from meshfeed.cache.tapes import FILE_NAME, DamagedCache, TapeWriter, sync_path
from meshfeed.core.block import RECORD, Block
from meshfeed.core.columns import Dense
from meshfeed.core.driver import Driver
from meshfeed.core.errors import DataError
from meshfeed.core.jobs import Run
from meshfeed.core.memory import release_idle
from meshfeed.core.request import Scope
from meshfeed.core.spans import Cursor, Reader, Span
from meshfeed.core.step import Step, relay, spans_of
from meshfeed.core.tally import Tally
from meshfeed.core.views import show
from meshfeed.workers.pools import pool_factory

COMMIT_SECONDS = 0.25
_BUILD_NAME = re.compile(r"build-[0-9a-f]{16}")

logger = logging.getLogger("meshfeed")


class _TakenOver(Exception):
    """Another host has renamed this build's folder."""


def build(step: Step, entry: Path) -> None:
    """Leave a finished cache in `entry`."""
    _remove_unlisted(entry)
    with contextlib.suppress(_TakenOver):
        if continued := _continued(step, entry):
            _fill(step, continued)
    while not (entry / FINISHED).exists():  # each host takes over one build at most, so this ends
        with contextlib.suppress(_TakenOver):
            _fill(step, _Build(_new_name(entry)))


@contextlib.contextmanager
def writing(entry: Path) -> Iterator[None]:
    """Explains the errors of writing to a cache, as opposed to those of its pipeline."""
    try:
        yield
    except OSError as error:
        advice = "Choose a folder that can be written."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            advice = "The disk is full. Make room and run again to continue, or choose another folder."
        raise OSError(error.errno, f"Cannot write the cache {entry}: {error.strerror}. {advice}") from None


class _Build:
    def __init__(self, folder: Path, manifest: Manifest | None = None) -> None:
        self.folder, self.entry = folder, folder.parent
        self.manifest = manifest or {"rows": new_slot(), "records": new_slot(), "tapes": {}, "cursor": None}
        self.manifest["build"] = folder.name
        self._tapes = TapeWriter(folder, self.manifest["tapes"])
        if not manifest:
            with writing(self.entry):
                folder.mkdir()
        self.commit(self.manifest["cursor"])

    def add(self, block: Block) -> None:
        with self._writing():
            append(self.manifest["rows"], block.data, self._tapes)
            append(self.manifest["records"], Dense(block.origin[:, RECORD], plain=True), self._tapes)

    def commit(self, cursor: Cursor) -> None:
        with self._writing():
            self.manifest.update(tapes=self._tapes.sync(), cursor=cursor)
            write_manifest(self.folder, self.manifest)
            self._tapes.trim()

    def publish(self) -> None:
        with self._writing():
            if (self.entry / FINISHED).exists():  # another host was quicker
                return _remove(self.folder)
            os.replace(self.folder / UNFINISHED, self.entry / FINISHED)
            sync_path(self.entry)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with writing(self.entry):
                yield
        except (OSError, DamagedCache):
            if self.entry.exists() and not self.folder.exists():
                raise _TakenOver from None
            raise


def _continued(step: Step, entry: Path) -> _Build | None:
    """An interrupted build whose rows are still those of the pipeline."""
    for abandoned in _builds(entry):
        if not (abandoned / UNFINISHED).exists():
            continue
        with writing(entry):
            try:
                folder = abandoned.rename(_new_name(entry))
            except FileNotFoundError:
                continue
        with contextlib.suppress(DamagedCache):
            manifest = read_manifest(folder / UNFINISHED, entry)
            if first_changed_row(StoredRows(folder, manifest), step, finished=False) is None:
                return _Build(folder, manifest)
        logger.warning("The unfinished cache %s is damaged or has other rows, so it starts again.", entry)
        _remove(folder)
    return None


def _fill(step: Step, build: _Build) -> None:
    run, cursor, rows = Run(step), build.manifest["cursor"], build.manifest["rows"]
    logger.info("Building the cache %s, from row %d.", build.entry, rows["count"])
    due, last = time.monotonic() + COMMIT_SECONDS, None
    with _spans(run, step, cursor) as spans, _progress(rows["count"], step.length) as advance:
        for last in spans:
            try:
                build.add(last.block)
            except Unstorable as error:
                raise _refusal(error.value, run.locate(int(last.block.origin[error.row, RECORD]))) from None
            advance(len(last.block))
            if (began := time.monotonic()) > due:
                build.commit(last.cursor(len(last.block) - 1))
                now = time.monotonic()
                due = now + max(COMMIT_SECONDS, 4 * (now - began))  # a slow disk gets fewer commits
    build.commit(last.cursor(len(last.block) - 1) if last else cursor)
    build.publish()


@contextlib.contextmanager
def _spans(run: Run, step: Step, cursor: Cursor) -> Iterator[Iterator[Span]]:
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(release_idle)
        cleanup.callback(run.chunks.clear)
        workers = cleanup.enter_context(contextlib.closing(pool_factory("threads", None)(run)))
        driver = Driver(run, workers, Tally())
        cleanup.callback(driver.stop)
        spans = step.open(driver, Scope(), cursor)
        if step.defers_work:
            spans = spans_of(relay(driver, Reader(spans, cursor), (), driver.pace("root", 1)))
        yield spans


@contextlib.contextmanager
def _progress(done: int, total: int | None) -> Iterator[Callable[[int], None]]:
    console = Console(stderr=True)
    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not (console.is_terminal or console.is_jupyter),
    ) as bar:
        task = bar.add_task("Caching rows", completed=done, total=total)
        yield lambda rows: bar.advance(task, rows)


def _refusal(value: object, where: str) -> DataError:
    return DataError(
        f"`cache` cannot store {show(value)}, of type {type(value).__name__}, in the row from {where}. It stores "
        f"NumPy arrays, numbers, text, bytes and None, in dicts, tuples and lists up to {MOST_DEPTH} deep. "
        "Convert the value in a `map`, as with `np.asarray`, or leave it out with `select`."
    )


def _new_name(entry: Path) -> Path:
    return entry / f"build-{os.urandom(8).hex()}"


def _builds(entry: Path) -> list[Path]:
    return [path for path in entry.iterdir() if _BUILD_NAME.fullmatch(path.name) and not path.is_symlink()]


def _remove_unlisted(entry: Path) -> None:
    """Delete builds that have lost their manifest. Processes that have them mapped keep what they have."""
    for folder in _builds(entry):
        if not (folder / UNFINISHED).exists() and not (entry / FINISHED).exists():
            _remove(folder)


def _remove(folder: Path) -> None:
    """Delete a build's own files, and its folder unless someone has put others there."""
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            if FILE_NAME.fullmatch(path.name) or path.name in (UNFINISHED, SCRATCH):
                path.unlink()
        folder.rmdir()
