"""The sequential side of a pass: it sizes jobs, keeps the workers busy and takes results in order."""

import os
import time
from collections import deque
from collections.abc import Hashable, Iterator
from concurrent.futures import CancelledError, Future
from typing import Generic, Protocol, TypeVar

from meshfeed.core.errors import whole_number
from meshfeed.core.jobs import Job, Outcome, Run, execute
from meshfeed.core.node import Node
from meshfeed.core.tally import Tally

FIRST_ROWS = 32
MOST_ROWS = 1 << 15
JOB_BYTES = 8 << 20
SMALL_JOB_BYTES = 2 << 20  # below this, a job's fixed costs begin to show
# For the blocks in flight at one step, over all feeds and parts of a mix. Only small jobs get the most.
STAGE_BYTES, MOST_STAGE_BYTES = 64 << 20, 160 << 20
# Each job costs some Python, which runs in sequence. Jobs that come too often grow, up to these sizes.
OFTEN_SECONDS, LARGE_JOB_BYTES, LARGE_STAGE_BYTES = 0.003, 32 << 20, 256 << 20
JOB_CPU_SECONDS = 0.04
JOB_WALL_SECONDS = 1.0

Tag = TypeVar("Tag")


class Workers(Protocol):
    """Where jobs run. A pool is made for one `Run`, and calls `execute(run, job)`."""

    count: int  # how many jobs run at once; 0 means on the caller's thread

    def submit(self, job: Job) -> Future[Outcome]: ...

    def hurry(self, future: Future[Outcome]) -> None:
        """Start this job next, if it still waits: nothing more is submitted until it is done."""

    def close(self) -> None:
        """Stop promptly. Every future that is not done gets cancelled or an exception."""


class Inline:
    """No workers: each job runs when it is submitted."""

    count = 0

    def __init__(self, run: Run) -> None:
        self.run = run

    def submit(self, job: Job) -> Future[Outcome]:
        future: Future[Outcome] = Future()
        future.set_result(execute(self.run, job))
        return future

    def hurry(self, future: Future[Outcome]) -> None:
        pass

    def close(self) -> None:
        pass


class Pace:
    """How many rows one stage puts in a job and how many jobs it keeps in flight. Neither changes a row."""

    def __init__(self, workers: int, lanes: int, grain: int, fixed_rows: int | None) -> None:
        self.fixed, self.grain, self._wish = fixed_rows, grain, fixed_rows or FIRST_ROWS
        self.ahead = self._most_ahead = -(-(workers + min(workers, 2 + workers // 2)) // lanes)
        self._lanes = lanes
        self._blocks, self._bytes_so_far = lanes * (self.ahead + 1), 0
        usual = min(JOB_BYTES, max(SMALL_JOB_BYTES, STAGE_BYTES // self._blocks))
        self._job_bytes = min(usual, MOST_STAGE_BYTES // self._blocks)
        self._byte_range = self._job_bytes, min(LARGE_JOB_BYTES, LARGE_STAGE_BYTES // self._blocks)
        self._jobs, self._timed_since = 0, time.perf_counter()

    @property
    def rows(self) -> int:
        return max(1, self._wish // self.grain) * self.grain

    def observe(self, rows: int, outcome: Outcome) -> None:
        size = max(1, outcome.peak_bytes)
        self.ahead = min(self._most_ahead, max(1, 3 * MOST_STAGE_BYTES // (size * self._lanes)))
        if self.fixed or not rows:
            return
        if self._lanes == 1:
            self._follow_rate()
        # Jobs start small and grow with the work done, so that reading ahead delays the first batch little.
        self._bytes_so_far += size
        job_bytes = min(self._job_bytes, max(SMALL_JOB_BYTES / min(8, self._lanes), self._bytes_so_far / (2 * self._blocks)))
        room = min(
            job_bytes / size,
            JOB_CPU_SECONDS / max(1e-6, outcome.cpu_seconds),
            JOB_WALL_SECONDS / max(1e-6, outcome.wall_seconds),
        )
        # One slow job, which compiled a kernel or decoded a window, must not collapse the size.
        wish = max(rows * room, min(self._wish / 2, rows * job_bytes / size))
        self._wish = max(1, int(min(wish, max(self._wish, 8 * rows), MOST_ROWS)))

    def _follow_rate(self) -> None:
        self._jobs += 1
        if self._jobs == 4 * self._blocks + 8:
            now = time.perf_counter()
            interval, self._timed_since = (now - self._timed_since) / self._jobs, now
            self._jobs = 0
            factor = 2 if interval < OFTEN_SECONDS else 0.5 if interval > 4 * OFTEN_SECONDS else 1
            self._job_bytes = int(
                min(max(self._byte_range[0], self._job_bytes * factor), self._byte_range[1])
            )


class Driver:
    """What a stream needs in order to run. One thread uses it; `stop` may come from another."""

    def __init__(self, run: Run, workers: Workers, tally: Tally, *, fixed_rows: int | None = None) -> None:
        if setting := os.environ.get("MESHFEED_BLOCK_ROWS"):
            fixed_rows = fixed_rows or whole_number("MESHFEED_BLOCK_ROWS", int(setting), least=1)
        self.fixed_rows = fixed_rows
        self.run, self.workers, self.tally = run, workers, tally
        self._paces: dict[Hashable, Pace] = {}
        self._unfinished: set[Future[Outcome]] = set()
        self._stopped = False

    def pace(self, stage: Hashable, lanes: int, grain: int = 1) -> Pace:
        """The pace of a stage, shared by its `lanes` concurrent copies and kept across epochs."""
        if stage not in self._paces:
            self._paces[stage] = Pace(self.workers.count, lanes, grain, self.fixed_rows)
        return self._paces[stage]

    def count(self, step: Node, what: str, amount: float) -> None:
        self.tally.add(self.run.numbers[step], what, amount)

    def submit(self, job: Job) -> Future[Outcome]:
        if self._stopped:
            raise CancelledError
        future = self.workers.submit(job)
        self._unfinished.add(future)
        return future

    def result(self, future: Future[Outcome]) -> Outcome:
        self.workers.hurry(future)
        outcome = future.result()
        self.forget(future)
        self.tally.absorb(outcome.tally)
        return outcome

    def forget(self, future: Future[Outcome]) -> None:
        future.cancel()
        self._unfinished.discard(future)

    def stop(self) -> None:
        self._stopped = True
        for future in self._unfinished.copy():
            self.forget(future)


class Ahead(Generic[Tag]):
    """Runs tagged jobs ahead of their reader and yields the outcomes in order.

    An error in making the jobs is raised in its turn, after the outcomes of those made before it.
    """

    def __init__(self, driver: Driver, pace: Pace, jobs: Iterator[tuple[Job, Tag]]) -> None:
        self._driver, self._pace, self._jobs = driver, pace, jobs
        self._pending: deque[tuple[Future[Outcome], int, Tag]] = deque()
        self._end: Exception | None = None

    def __del__(self) -> None:
        # A `take` or a mix stops reading early, in every epoch of a `repeat`.
        for future, _, _ in self._pending:
            self._driver.forget(future)

    def start(self) -> "Ahead[Tag]":
        """Submit the first jobs now, so that all feeds warm up together."""
        while len(self._pending) < self._pace.ahead and self._submit():
            pass
        return self

    def __iter__(self) -> "Ahead[Tag]":
        return self

    def __next__(self) -> tuple[Outcome, Tag]:
        pending = self._pending
        # Making a job may wait on earlier steps, so make extra ones only while the next result is not ready.
        while len(pending) <= self._pace.ahead and self._submit():
            if pending[0][0].done():
                break
        if not pending:
            assert self._end is not None
            raise self._end
        future, rows, tag = pending.popleft()
        outcome = self._driver.result(future)
        self._pace.observe(rows, outcome)
        return outcome, tag

    def _submit(self) -> bool:
        if self._end is None:
            try:
                job, tag = next(self._jobs)
                self._pending.append((self._driver.submit(job), job.size, tag))
            except Exception as end:
                self._end = end
        return self._end is None
