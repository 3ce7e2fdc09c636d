"""Chooses the pool that a loader's arguments ask for."""

import os
from collections.abc import Callable
from functools import partial

from meshfeed.core.driver import Inline, Workers
from meshfeed.core.errors import one_of, whole_number
from meshfeed.core.jobs import Run
from meshfeed.workers.threads import Threads


def pool_factory(workers: str, num_workers: int | None) -> Callable[[Run], Workers]:
    one_of("workers", workers, ("threads",))
    count = len(os.sched_getaffinity(0)) if num_workers is None else whole_number("num_workers", num_workers)
    return partial(Threads, count=count) if count else Inline
