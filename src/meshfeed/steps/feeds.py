"""How a batch is dealt: how many feeds fill it, and which of its rows a host computes."""

import math

import numpy as np

from meshfeed.core.errors import whole_number
from meshfeed.core.jobs import Ownership
from meshfeed.core.node import Node
from meshfeed.core.request import Scope

MOST_DEFAULT_FEEDS, LEAST_FEED_ROWS, MOST_WINDOW_BYTES = 16, 1000, 4 << 30


def choose_feeds(rows: Node, size: int, feeds: int | None) -> int:
    """The number of feeds for batches of `size` of these rows. It depends on the pipeline alone."""
    if feeds is None:
        if rows.one_feed_by or not (rows.shuffled and rows.endless and (rows.streamed_by or rows.chunked)):
            return 1
        windows = (MOST_WINDOW_BYTES - 1) // max(1, rows.window_bytes(1))
        most = min(MOST_DEFAULT_FEEDS, rows.epoch_rows // LEAST_FEED_ROWS, windows)
        return max((count for count in range(1, most + 1) if size % count == 0), default=1)
    feeds = whole_number("feeds", feeds, least=1)
    if size % feeds:
        raise ValueError(f"`feeds` must divide the batch size {size}, but is {feeds}.")
    if feeds > 1 and rows.one_feed_by:
        raise ValueError(
            f"`feeds` is {feeds}, but `{rows.one_feed_by}` needs all rows in one sequence. Leave `feeds` out, "
            f"or move `{rows.one_feed_by}` before the first `repeat`, `mix` or step that changes the row count."
        )
    return feeds


class Deal:
    """One batch step's work in one scope.

    A batch of shape (4, 256) is four *layers* of 256 *columns*. A host computes some of the columns of
    every layer. Those rows, in order, are its *slots*.
    """

    def __init__(self, batch: Node, feeds: int, scope: Scope, own: Ownership | None) -> None:
        assert batch.batch_shape
        *layers, width = batch.batch_shape
        own = own if own and own.batch is batch else None
        self.feeds = 1 if scope.dealt else feeds  # only the last batch deals
        self.scope = scope if scope.dealt else scope._replace(dealt=True, feeds=feeds, feed=0)
        self.width, self.per_feed, self.layers = width, width // self.feeds, math.prod(layers)
        self.columns = own.rows if own else np.arange(width)
        self.running = own.feeds if own else tuple(range(self.feeds))
        self.open_ended = bool(own and own.open_ended)
        self.shape = (*layers, len(self.columns))
        self.slots = self.layers * len(self.columns)
        if self.feeds > 1 and not batch.streamed_by:
            self.scope = self.scope.spreading(feeds=len(self.running), batch_rows=self.slots)

    def locate(self, batches: np.ndarray, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The feed that fills each slot of each batch, and the position in that feed."""
        if self.feeds == 1 and len(self.columns) == self.width:
            return np.zeros_like(slots), batches * self.slots + slots
        layers, columns = np.divmod(slots, len(self.columns))
        feeds, within = np.divmod(self.columns[columns], self.per_feed)
        return feeds, (batches * self.layers + layers) * self.per_feed + within

    def slots_by_feed(self, batches: int) -> np.ndarray:
        """For each running feed, the slot of each row that it gives to some batches, or -1 if not needed."""
        slots = np.full((batches * self.layers, self.width), -1)
        slots[:, self.columns] = np.arange(batches * self.slots).reshape(len(slots), -1)
        by_feed = slots.reshape(len(slots), self.feeds, self.per_feed).swapaxes(0, 1)
        return by_feed[list(self.running)].reshape(len(self.running), len(slots) * self.per_feed)
