"""A pass over a pipeline that the user builds on each host, for `Loader.from_function`."""

import base64
import copy
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from typing import Any

import jax
import numpy as np

from meshfeed.core.block import NO_RECORD
from meshfeed.core.driver import Driver, Inline
from meshfeed.core.errors import DataError, StateError, function
from meshfeed.core.jobs import Ownership
from meshfeed.core.spans import Cursor
from meshfeed.core.step import Step
from meshfeed.iterator import Delivery
from meshfeed.mesh.dispatcher import as_shardings, shard_holders, summarize
from meshfeed.mesh.exchange import Exchange
from meshfeed.mesh.lockstep import END, ROWS, LockstepIterator, Team
from meshfeed.mesh.placement import describe
from meshfeed.mesh.replica_batches import ReplicaPlacement, as_arrays, shapes_of, zeros_like_spec, zeros_of
from meshfeed.mesh.replicas import InputContext, input_pipelines

logger = logging.getLogger("meshfeed")

_UNEVEN = (
    "One replica has run out of batches, so the pass ends on all, although others have more. "
    "Pass `pad=True` to `from_function` to use every row."
)


class FromFunction(Step):
    """Stands for the user's pipeline in states and statistics, and knows what is the same in every pass."""

    name = "from_function"

    def __init__(
        self, fn: Callable[[InputContext], Iterable[Any]], sharding: Any, pad: bool, spec: Any
    ) -> None:
        super().__init__()
        self.become_stream()
        self.fn, self.padded, self.shardings = function("fn", fn), bool(pad), as_shardings(sharding)
        self.exchange, holders = Exchange(self.shardings), shard_holders(self.shardings, 0)
        own = next((number for number, hosts in enumerate(holders) if jax.process_index() in hosts), None)
        if own is None:
            raise ValueError(
                f"Host {jax.process_index()} has no device in `sharding`, so it feeds no replica. Call "
                f"`from_function` only on the hosts {self.exchange.hosts}."
            )
        pipelines = input_pipelines(holders)
        self.replicas = next(replicas for replicas in pipelines if own in replicas)
        self.context = InputContext(len(pipelines), pipelines.index(self.replicas), len(holders))
        self.given = None if spec is None else zeros_like_spec(spec, len(holders), pad=self.padded)
        self.latest = None if spec is None else self.placement(self.given)

    def arguments(self) -> dict[str, Any]:
        # The replicas decide the size of the pipeline's batches, and so what a position in it means.
        pipelines, replicas = self.context.num_input_pipelines, self.context.num_replicas_in_sync
        return {"num_input_pipelines": pipelines, "num_replicas_in_sync": replicas, "pad": self.padded}

    def placement(self, model: Any) -> ReplicaPlacement:
        count = self.context.num_replicas_in_sync
        return ReplicaPlacement(model, self.shardings, self.replicas, count, pad=self.padded)

    def spec(self) -> Any:
        """The spec that was given or agreed on, or else that of this host's first batches."""
        if self.latest:
            return self.latest.spec
        with closing(_Inner(self, None)) as inner:
            if (first := inner.peek()) is None:
                raise DataError("This host's pipeline is empty, so nothing tells its shapes. Pass `spec`.")
        return self.placement(first).spec


class _Inner:
    """The user's iterator, opened at a saved place."""

    def __init__(self, step: FromFunction, saved: dict[str, Any] | None) -> None:
        self._step, self._ahead, self._count = step, deque[Any](), saved["batches"] if saved else 0
        iterable = step.fn(step.context)
        if not (hasattr(iterable, "__iter__") or hasattr(iterable, "__getitem__")):
            raise TypeError(f"`fn` must return an iterable of batches, but returned {iterable!r}.")
        self._iterator: Any = iter(iterable)
        self._stateful = hasattr(self._iterator, "get_state") and hasattr(self._iterator, "set_state")
        self._dry = False
        if saved and self._stateful and "state" in saved:
            self._iterator.set_state(saved["state"])
        elif saved and self._stateful and "base64" in saved:
            self._iterator.set_state(base64.b64decode(saved["base64"]))
        elif (found := sum(1 for _ in islice(self._iterator, self._count))) < self._count:
            raise StateError(
                f"The state was saved after {self._count} batches, but the pipeline has {found}."
            )

    def peek(self) -> Any:
        """Of the next step's batches, the one with the most rows; or None."""
        self._ahead = deque(jax.tree.map(np.array, batch) for batch in self.step())
        return max(self._ahead, key=lambda batch: _rows(shapes_of(batch)), default=None)

    def step(self) -> Iterator[Any]:
        """One batch for each replica, or as many as are left."""
        for _ in self._step.replicas:
            if self._ahead:
                yield self._ahead.popleft()
            elif self._dry or (batch := next(self._iterator, self)) is self:
                self._dry = True
            else:
                self._count += 1
                yield as_arrays(batch, pad=self._step.padded)

    def position(self) -> dict[str, Any]:
        if not self._stateful:
            return {"batches": self._count}
        state = self._iterator.get_state()
        if isinstance(state, bytes):  # as Grain's `DataLoader` gives
            return {"batches": self._count, "base64": base64.b64encode(state).decode()}
        return {"batches": self._count, "state": copy.deepcopy(state)}

    def close(self) -> None:
        with suppress(ValueError):  # a generator that the prefetch thread is stuck in
            getattr(self._iterator, "close", int)()


def _rows(shapes: Any) -> int:
    return sum(shape[0] for _, _, shape in shapes)


def _deliveries(step: FromFunction, inner: _Inner, placement: ReplicaPlacement | None) -> Iterator[Delivery]:
    if placement is None:
        return
    shared = {"feeds": step.context.num_input_pipelines, "shapes": shapes_of(placement.model)}
    while True:
        arrays, count = placement.join(inner.step())
        if count < len(step.replicas) and not step.padded:
            if count:
                logger.warning(_UNEVEN)
            return
        cursor = shared | {str(step.context.input_pipeline_id): inner.position()}
        origin = np.full((1, 3), 0 if count else NO_RECORD)
        yield Delivery([placement.place(arrays)], partial(_constant, cursor), origin)


def _constant(cursor: Cursor, item: int) -> Cursor:
    return cursor


class FunctionIterator(LockstepIterator):
    def __init__(self, step: FromFunction, prefetch: int) -> None:
        own = Ownership(step, np.array(step.replicas), (step.context.input_pipeline_id,), True)
        team = Team(step.exchange, summarize(step.shardings), describe, votes=True)
        super().__init__(team, step, own, Inline, None, prefetch)
        self._function = step

    def _meet(self) -> None:
        """Also open the pipeline, on the caller's thread, and agree on the largest shapes that any has."""
        super()._meet()
        step, cursor = self._function, self._cursor() or {}
        opened: list[Any] = []

        def first_shapes() -> Any:
            inner = _Inner(step, copy.deepcopy(cursor.get(str(step.context.input_pipeline_id))))
            self._producing.callback(inner.close)
            opened[:] = inner, inner.peek() if step.given is None else step.given
            return (step.given is None and cursor.get("shapes")) or shapes_of(opened[1])

        shapes = max(step.exchange.gather("opening the pipelines", first_shapes).values(), key=_rows)
        inner, like = opened

        def start(driver: Driver, cursor: Cursor) -> Iterator[Delivery]:
            step.latest = step.placement(zeros_of(shapes, like)) if shapes else step.latest
            return _deliveries(step, inner, step.latest if shapes else None)

        self._make_deliveries = start

    def _release(self) -> None:
        self._met = False  # the next try opens the pipeline again
        super()._release()

    def _goes_on(self, statuses: dict[int, str], step: int) -> bool:
        if END in statuses.values() and self._status == ROWS:
            logger.warning(_UNEVEN)
        return ROWS in statuses.values() and END not in statuses.values()
