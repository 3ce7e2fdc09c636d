"""Joins a dataset, a pool of workers and a placement. It decides where batches go, never what they hold."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from meshfeed.core.driver import Driver
from meshfeed.core.errors import whole_number
from meshfeed.core.jobs import Ownership
from meshfeed.core.spans import Cursor
from meshfeed.core.stacking import map_leaves
from meshfeed.dataset import Dataset, step_of
from meshfeed.iterator import DatasetIterator, Delivery, open_pipeline
from meshfeed.mesh.ownership import check_fixed_shapes, log_repeated_work, own_rows
from meshfeed.mesh.rows import Rank, RankPlacement, RowLayout
from meshfeed.mesh.samples import sample_batches, steps_from_bucket
from meshfeed.workers.pools import pool_factory
from meshfeed.workers.prefetch import Prefetcher

if TYPE_CHECKING:
    from meshfeed.mesh.dispatcher import Dispatcher
    from meshfeed.mesh.placement import DevicePlacement


class Loader:
    """Computes a dataset's batches in parallel and places them. Each `iter(loader)` starts a new pass.

    It yields, row for row, what `for batch in dataset` yields, on any number of hosts and workers.

    Args:
        dataset: The batches.
        sharding: A `Sharding` (cut to each field's rank), a tree of them or a device, for `jax.Array`s; an
            `mf.Rank`, for one rank's rows as NumPy arrays; or None, for whole NumPy batches.
        workers: Where blocks are computed. Use "processes" when a Python function holds the GIL.
        num_workers: How many at once. The default is the number of cores.
        prefetch: How many batches wait on the devices.
        reading_hosts: How many hosts read data, or their process indices. The others hold masked rows.
    """

    def __init__(
        self,
        dataset: Dataset,
        sharding: Any = None,
        *,
        workers: Literal["threads", "processes", "ray"] = "threads",
        num_workers: int | None = None,
        prefetch: int = 2,
        reading_hosts: int | Sequence[int] | None = None,
    ) -> None:
        self._root, self._pool = step_of(dataset), pool_factory(workers, num_workers)
        self._prefetch = whole_number("prefetch", prefetch)
        self._own: Ownership | None = None
        self._place: Callable[[Any], Any] | None = None
        self._devices: DevicePlacement | None = None
        self._rank_shape: tuple[int, ...] = ()
        self.dispatcher: Dispatcher | None = None
        if reading_hosts is not None and (sharding is None or isinstance(sharding, Rank)):
            raise ValueError("`reading_hosts` needs a JAX `sharding`, which says what the hosts are.")
        if isinstance(sharding, Rank):
            ranks = RankPlacement(sharding, self._batch_shape())
            self._plan(ranks.layout, ranks.rows, talks=False, reading_hosts=False)
            self._place = partial(ranks.place, whole=self._own is None)
            self._rank_shape = (*ranks.layout.shape[:-1], len(ranks.rows))
        elif sharding is not None:
            self._place_on_devices(sharding, reading_hosts)

    def __iter__(self) -> DatasetIterator:
        return LoaderIterator(self)

    def __len__(self) -> int:
        return len(Dataset(self._root))

    def __bool__(self) -> bool:
        return True

    @property
    def spec(self) -> Any:
        """The batch as `jax.ShapeDtypeStruct`s with shardings, for `jax.jit(step).lower`."""
        if len(self.specs) > 1:
            raise ValueError(
                "`bucket` gives batches of several shapes. `loader.specs` has one spec for each."
            )
        return self.specs[0]

    @cached_property
    def specs(self) -> list[Any]:
        """One `spec` for each bucket. Every batch on its way to the devices is checked against them."""
        from meshfeed.mesh.placement import host_spec

        samples = sample_batches(self._root, self._own)
        if self._devices:
            return self._devices.expect([self._devices.spec_of(batch) for batch in samples])
        if self._own and self._rank_shape:
            return [host_spec(batch, self._rank_shape) for batch in samples]
        return [host_spec(self._place(batch) if self._place else batch, ()) for batch in samples]

    def _batch_shape(self) -> tuple[int, ...]:
        if self._root.batch_shape:
            return self._root.batch_shape
        sizes: list[tuple[int, ...]] = []  # the rows are batches already, as `mf.source` or `map` made them
        map_leaves(lambda leaf: sizes.append(np.shape(leaf)[:1]), sample_batches(self._root, None)[0])
        if not any(sizes):
            raise ValueError(
                "A sharded loader needs batches, but these rows have no axis to split. Add `batch`."
            )
        return next(filter(None, sizes))

    def _plan(
        self, layout: RowLayout, physical_rows: np.ndarray, *, talks: bool, reading_hosts: bool
    ) -> None:
        check_fixed_shapes(self._root, layout, reading_hosts=reading_hosts)
        rows = layout.logical_rows(physical_rows)
        self._own = own_rows(self._root, rows, talks=talks)
        log_repeated_work(self._root, self._own, layout.shape[-1], len(rows))

    def _place_on_devices(self, sharding: Any, reading_hosts: int | Sequence[int] | None) -> None:
        from meshfeed.mesh.dispatcher import Dispatcher
        from meshfeed.mesh.placement import DevicePlacement

        self.dispatcher = Dispatcher(self._batch_shape(), sharding, reading_hosts=reading_hosts)
        rows = self.dispatcher.rows_on()
        self._plan(self.dispatcher.layout, rows, talks=False, reading_hosts=reading_hosts is not None)
        self._devices = DevicePlacement(self.dispatcher, whole=self._own is None)
        self._place = self._devices.place

    def _deliveries(self, driver: Driver, cursor: Cursor) -> Iterator[Delivery]:
        if self._devices and steps_from_bucket(self._root):
            self._devices.expect(self.specs)
        for delivery in open_pipeline(driver, self._root, cursor):
            if self._place is None:
                yield delivery
            elif self._devices is None:
                yield delivery._replace(items=list(map(self._place, delivery.items)))
            else:  # one at a time, so that only `prefetch` batches take up device memory
                for number, batch in enumerate(delivery.items):
                    cursor_at = partial(_shifted, delivery.cursor, number)
                    yield Delivery([self._place(batch)], cursor_at, delivery.origin[number:])


def _shifted(cursor: Callable[[int], Cursor], by: int, item: int) -> Cursor:
    return cursor(by + item)


class LoaderIterator(DatasetIterator):
    def __init__(self, loader: Loader) -> None:
        super().__init__(loader._root, loader._own, loader._pool)
        self._loader = loader

    def _produce(self, driver: Driver, cursor: Cursor, cleanup: ExitStack) -> Iterator[Delivery]:
        deliveries = self._loader._deliveries(driver, cursor)
        if self._loader._prefetch:
            deliveries = Prefetcher(deliveries, self._loader._prefetch)
            cleanup.callback(deliveries.close)
        return deliveries
