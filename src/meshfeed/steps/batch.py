"""Batches. Workers compute a host's rows in batch order, and the driver cuts them into batches."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import add
from typing import Any, NamedTuple

import numpy as np

from meshfeed.core.block import NO_RECORD, RECORD, Block, empty_block, join_blocks, new_block
from meshfeed.core.columns import Column, Objects, offsets_of
from meshfeed.core.driver import Ahead, Driver, Pace
from meshfeed.core.errors import whole_number
from meshfeed.core.hashing import combine, key_for
from meshfeed.core.jobs import Job, Run, Work, execute
from meshfeed.core.request import Request, Scope
from meshfeed.core.source import Chunks
from meshfeed.core.spans import Cursor, Reader, Span, Trail
from meshfeed.core.step import BlockJob, Step, first_row_of
from meshfeed.core.views import tighten
from meshfeed.steps.apply import split_chain
from meshfeed.steps.collate import collate, split
from meshfeed.steps.feeds import Deal, choose_feeds

_KEY = key_for("batch")


class Group(NamedTuple):
    """Consecutive batches, whose rows come from one job or several."""

    first: int
    valid: np.ndarray  # (batches, slots); false where a feed has run dry
    cursor: Callable[[int], Cursor]


Jobs = Iterator[tuple[Job, Group, bool]]  # true for a group's last job


class Batch(Step):
    name = "batch"
    asked_feeds: int

    def __init__(
        self,
        parent: Step,
        size: Any,
        *,
        drop_remainder: bool,
        pad: bool,
        feeds: int | None,
        stacks: bool = True,
    ) -> None:
        super().__init__(parent)
        sizes = size if isinstance(size, tuple | list) and size else (size,)
        self.batch_shape = self.shape = tuple(whole_number("size", n, least=1) for n in sizes)
        self.drop, self.pad, self.stacks = bool(drop_remainder), bool(pad), stacks
        if self.drop and self.pad:
            raise ValueError("`drop_remainder` and `pad` both say what becomes of the last batch. Pass one.")
        if any(isinstance(step, Batch) and step.asked_feeds > 1 for step in parent.walk()):
            raise ValueError("Only a pipeline's last `batch` deals it into feeds. Move `feeds` to that one.")
        self.feeds, self.asked_feeds = choose_feeds(parent, self.shape[-1], feeds), feeds or 1
        self.grain = -(-self.grain // math.prod(self.shape))
        self.passes_feeds, self.padded = self.endless, self.pad
        self.short_batches = not (self.endless or self.drop or self.pad)
        if parent.length is not None:
            self._feed_rows = np.array([parent.share_length(feed, self.feeds) for feed in range(self.feeds)])
            per_feed = math.prod(self.shape) // self.feeds
            full, any_row = self._feed_rows.min() // per_feed, -(-self._feed_rows.max() // per_feed)
            self.length = int(full if self.drop else any_row)
            self.short_batches &= bool(full < any_row)
        if self.short_batches and len(self.shape) > 1:
            raise ValueError(
                f"The last batch of size {size} may be short. Pass `drop_remainder=True` or `pad=True`."
            )

    def arguments(self) -> dict[str, Any]:
        options = {"drop_remainder": self.drop, "pad": self.pad}
        size = self.shape[0] if len(self.shape) == 1 else list(self.shape)
        return {"size": size, "feeds": self.feeds} | {name: True for name, given in options.items() if given}

    def chunks(self) -> Chunks | None:
        chunks = self.parents[0].chunks()
        return chunks and chunks.moved(
            np.minimum(-(-chunks.offsets // math.prod(self.shape)), self.length or 0)
        )

    def rows_at(self, request: Request) -> Block:
        deal = Deal(self, self.feeds, request.scope, request.work.run.own)
        if self.drop and self.length is not None:
            ends = np.count_nonzero(request.positions == self.length - 1)
            request.work.count(self, "dropped_rows", int(ends) * self._remainder())
        rows, valid = self.read_slots(request, deal, 0, len(request.positions) * deal.slots)
        return self.cut(request, deal, rows, valid.reshape(len(request.positions), deal.slots))

    def _remainder(self) -> int:
        return int(self._feed_rows.sum()) - (self.length or 0) * math.prod(self.shape)

    def read_slots(self, request: Request, deal: Deal, start: int, stop: int) -> tuple[Block, np.ndarray]:
        """The rows for a range of the slots of the requested batches, and which slots have one."""
        batches, feeds, positions, valid = self._locate(deal, request.positions, start, stop)
        if not valid.all():
            batches, feeds, positions = batches[valid], feeds[valid], positions[valid]
        if not len(positions):
            return empty_block(), valid
        request = request.pick(batches, positions, deal.scope)
        return self.parents[0].read(request._replace(shares=feeds) if deal.feeds > 1 else request), valid

    def _locate(self, deal: Deal, batches: np.ndarray, start: int, stop: int) -> tuple[np.ndarray, ...]:
        which, slots = np.divmod(np.arange(start, stop), max(1, deal.slots))
        feeds, positions = deal.locate(batches[which], slots)
        valid = np.ones(len(slots), bool) if self.endless else positions < self._feed_rows[feeds]
        return which, feeds, positions, valid

    def cut(self, request: Request, deal: Deal, rows: Block, valid: np.ndarray) -> Block:
        """The requested batches, from the rows of their valid slots."""
        since, work = time.perf_counter(), request.work
        counts, masks = valid.sum(1), valid.reshape(len(valid), *deal.shape)
        try:
            first_row = partial(self._first_row, work.run, deal.scope)
            if self.stacks:
                data = collate(rows.data, masks, pad=self.pad, first_row=first_row)
            else:
                data = Objects(split(rows.data, masks))
        except Exception as error:
            if len(rows):
                work.blame(error, self, rows, None)
            raise
        records, bounds = np.full(len(counts), NO_RECORD), offsets_of(counts)
        records[counts > 0] = rows.origin[bounds[:-1][counts > 0], RECORD]
        keys = combine(combine(_KEY ^ request.scope.source, request.epochs), request.positions)
        keys = keys if request.shares is None else combine(keys, request.shares)
        batches = new_block(data, keys, records)
        work.run.trace(batches, lambda batch: rows.origin[bounds[batch] : bounds[batch + 1]])
        return work.made(self, batches, since)

    def _first_row(self, run: Run, scope: Scope) -> Column:
        notes = run.notes[self]
        if "first row" not in notes:
            notes["first row"] = first_row_of(
                run, self.parents[0], Scope(source=scope.source, dealt=True)
            ).data
        return notes["first row"]

    def open(self, driver: Driver, scope: Scope, cursor: Cursor) -> Iterator[Span]:
        if scope.dealt and not self.streamed_by:
            return super().open(driver, scope, cursor)
        deal, grain = Deal(self, self.feeds, scope, driver.run.own), self.parents[0].grain
        pace = driver.pace(
            self, scope.lanes, 1 if self.streamed_by or grain == 1 else grain * max(1, len(deal.running))
        )
        if self.streamed_by:
            body, tail = split_chain(self.parents[0], keeping_rows=True)
            cursor, inner = (
                cursor or {"batches": 0},
                deal.scope._replace(lanes=scope.lanes * len(deal.running)),
            )
            readers = {}
            for feed in deal.running:
                at = cursor.get(str(feed))
                readers[feed] = Reader(body.open(driver, inner._replace(feed=inner.feed + feed), at), at)
            chain = tuple(driver.run.numbers[step] for step in tail)
            jobs = self._stream_jobs(driver, deal, pace, readers, chain, cursor["batches"])
        else:
            jobs = self._indexed_jobs(driver, deal, pace, scope, cursor or 0)
        return self._spans(driver, scope, Ahead(driver, pace, ((job, (g, last)) for job, g, last in jobs)))

    def _indexed_jobs(self, driver: Driver, deal: Deal, pace: Pace, scope: Scope, first: int) -> Jobs:
        while self.length is None or first < self.length:
            count = max(1, pace.rows // max(1, deal.slots))
            count = count if self.length is None else min(count, self.length - first)
            valid = np.ones(count * deal.slots, bool)
            if not self.endless:
                valid = self._locate(deal, np.arange(first, first + count), 0, len(valid))[-1]
            group = Group(first, valid.reshape(count, deal.slots), partial(add, first + 1))
            for start, stop in _job_ranges(len(valid), pace, whole=count > 1):
                job = SlotJob(driver.run.numbers[self], scope, first, count, start, stop - start)
                yield job, group, stop == len(valid)
            first += count
        if self.drop and self.length is not None:
            driver.count(self, "dropped_rows", self._remainder())

    def _stream_jobs(
        self,
        driver: Driver,
        deal: Deal,
        pace: Pace,
        readers: dict[int, Reader],
        chain: tuple[int, ...],
        first: int,
    ) -> Jobs:
        per_batch = deal.layers * deal.per_feed
        while True:
            asked = count = max(1, pace.rows // max(1, deal.slots, per_batch * len(readers) // 4))
            taken = [reader.take(asked * per_batch) for reader in readers.values()]
            got = np.array([trail.count for _, trail in taken], np.int64)
            if readers and not deal.open_ended:
                count = int(got.min() // per_batch if self.drop else -(-got.max() // per_batch))
            failed = [
                (n // per_batch, r) for n, r in zip(got.tolist(), readers.values(), strict=True) if r.error
            ]
            count = min([count, *(batches for batches, _ in failed)])
            if count:
                blocks, places, valid = _arrange(deal, count, [blocks for blocks, _ in taken])
                trails = dict(zip(readers, (trail for _, trail in taken), strict=True))
                cursor = partial(_stream_cursor, first, deal.feeds, trails, per_batch)
                group, rows, order = (
                    Group(first, valid, cursor),
                    len(places),
                    places if len(readers) > 1 else None,
                )
                if chain and count == 1 and rows > pace.rows:  # share a large batch among the workers
                    joined = join_blocks(blocks, order)
                    for start, stop in _job_ranges(rows, pace, whole=False):
                        yield (
                            RowsJob(chain, [joined.slice(start, stop)], None, stop - start),
                            group,
                            stop == rows,
                        )
                else:
                    yield RowsJob(chain, blocks, order, rows), group, True
            if failed:
                min(failed, key=lambda failure: failure[0])[1].raise_error()
            if self.drop and count < asked:
                driver.count(self, "dropped_rows", int(got.sum()) - count * per_batch * len(got))
            if count < asked and not (self.drop and got.any()):
                return
            first += count

    def _spans(self, driver: Driver, scope: Scope, outcomes: Ahead[tuple[Group, bool]]) -> Iterator[Span]:
        blocks = []
        for outcome, (group, last) in outcomes:
            blocks.append(outcome.block)
            if not (last or outcome.error):
                continue
            rows, blocks = join_blocks(blocks), []
            if not (len(rows) or outcome.error or len(self._first_row(driver.run, scope))):
                return  # the dataset has no row at all, so there is nothing to shape padding after
            bounds = offsets_of(group.valid.sum(1))
            if complete := int(bounds.searchsorted(len(rows), "right")) - 1:
                cut = execute(driver.run, CutJob(self, scope, group, rows, bounds, complete))
                driver.tally.absorb(cut.tally)
                if len(cut.block):
                    yield Span(cut.block, group.cursor)
                if cut.error:
                    raise cut.error
            if outcome.error:
                raise outcome.error


def _job_ranges(rows: int, pace: Pace, *, whole: bool) -> Iterator[tuple[int, int]]:
    """One range or, for a batch too large for one job, several. No rows still make one empty job."""
    start = 0
    while not whole and rows - start > 1.5 * pace.rows:
        yield start, (start := start + pace.rows)
    yield start, rows


def _arrange(
    deal: Deal, batches: int, feeds: list[list[Block]]
) -> tuple[list[Block], np.ndarray, np.ndarray]:
    """The feeds' rows that this host needs, their places in batch order, and which slots have a row."""
    slots, blocks = deal.slots_by_feed(batches), []
    for feed, feed_blocks in enumerate(feeds):
        start = 0
        for block in feed_blocks:
            needed = slots[feed, start : start + len(block)] >= 0
            start += len(block)
            if needed.any():
                whole = len(needed) == len(block) and needed.all()
                blocks.append(block if whole else block.take(np.flatnonzero(needed)))
        slots[feed, start:] = -1
    places, valid = slots[slots >= 0], np.zeros(batches * deal.slots, bool)
    valid[places] = True
    return blocks, places if valid.all() else valid.cumsum()[places] - 1, valid.reshape(batches, deal.slots)


def _stream_cursor(first: int, feeds: int, trails: dict[int, Trail], per_batch: int, batch: int) -> Cursor:
    cursors = {str(feed): trail.at((batch + 1) * per_batch) for feed, trail in trails.items()}
    return {"batches": first + batch + 1, "feeds": feeds, **cursors}


@dataclass
class SlotJob(Job):
    """A range of the slots of some batches of indexed rows."""

    step: int
    scope: Scope
    first_batch: int
    batches: int
    first_slot: int
    size: int

    def compute(self, work: Work, start: int, stop: int) -> Block:
        step: Batch = work.run.steps[self.step]
        request = self.scope.request(work, np.arange(self.first_batch, self.first_batch + self.batches))
        deal = Deal(step, step.feeds, self.scope, work.run.own)
        rows, _ = step.read_slots(request, deal, self.first_slot + start, self.first_slot + stop)
        return rows.with_data(tighten(rows.data))


class RowsJob(BlockJob):
    """Rows of a stream, on their way into batches."""

    def compute(self, work: Work, start: int, stop: int) -> Block:
        rows = super().compute(work, start, stop)
        return rows.with_data(tighten(rows.data))


@dataclass
class CutJob(Job):
    """Cuts a group's rows into batches. That is rarely more than a reshape, so the driver does it itself."""

    step: Batch
    scope: Scope
    group: Group
    rows: Block
    bounds: np.ndarray
    size: int

    def compute(self, work: Work, start: int, stop: int) -> Block:
        request = self.scope.request(work, np.arange(self.group.first + start, self.group.first + stop))
        deal = Deal(self.step, self.step.feeds, self.scope, work.run.own)
        rows = self.rows.slice(int(self.bounds[start]), int(self.bounds[stop]))
        return self.step.cut(request, deal, rows, self.group.valid[start:stop])
