"""Runs an iterator on a thread of its own, a few items ahead."""

import threading
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Generic, TypeVar

from meshfeed.workers.pool import join_briefly

Item = TypeVar("Item")


class Prefetcher(Generic[Item]):
    """An error, like the end, reaches the reader in its turn."""

    def __init__(self, items: Iterator[Item], depth: int) -> None:
        self._ready: SimpleQueue[Item | BaseException] = SimpleQueue()
        self._room: SimpleQueue[bool] = SimpleQueue()  # one ticket for each item that may be made
        for _ in range(depth):
            self._room.put(True)
        self._closed = False
        self._thread = threading.Thread(
            target=self._fill, args=(items,), name="meshfeed-prefetch", daemon=True
        )
        self._thread.start()

    def __iter__(self) -> "Prefetcher[Item]":
        return self

    def __next__(self) -> Item:
        item = self._ready.get()
        if isinstance(item, BaseException):
            raise item
        self._room.put(True)
        return item

    def close(self) -> None:
        self._closed = True
        self._room.put(False)
        self._ready.put(ValueError("The iterator was closed while it was waiting for a batch."))
        join_briefly([self._thread])

    def _fill(self, items: Iterator[Item]) -> None:
        try:
            while self._room.get() and not self._closed:
                self._ready.put(next(items))
        except BaseException as error:
            self._ready.put(error)
