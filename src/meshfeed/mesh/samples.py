"""Batches that show a pipeline's shapes, computed from as few rows as can be."""

from typing import Any

import numpy as np

from meshfeed.core.block import new_block
from meshfeed.core.columns import Objects
from meshfeed.core.errors import DataError
from meshfeed.core.jobs import Ownership, Run, Work
from meshfeed.core.request import Scope
from meshfeed.core.stacking import map_leaves
from meshfeed.core.step import Step, first_row_of
from meshfeed.steps.apply import Apply
from meshfeed.text.bucket import Bucket


def steps_from_bucket(root: Step) -> list[Step]:
    """The `bucket` step whose batches a pipeline yields, and the steps after it; or none."""
    steps = [root]
    while not (isinstance(steps[0], Apply) and isinstance(steps[0].action, Bucket)):
        if len(steps[0].parents) != 1 or steps[0].name in ("batch", "unbatch"):
            return []
        steps.insert(0, steps[0].parents[0])
    return steps


def sample_batches(root: Step, own: Ownership | None) -> list[Any]:
    """One batch of each shape. If hosts compute only their own rows, it has a single row."""
    run = Run(root, own and Ownership(own.batch, np.arange(1), (0,), own.open_ended or own.batch.padded))
    bucket, *later = steps_from_bucket(root) or [root]
    if isinstance(bucket, Apply) and isinstance(bucket.action, Bucket):
        block = first_row_of(run, bucket.parents[0].parents[0], Scope(dealt=True))
        if len(block):
            batches = Objects(bucket.action.one_of_each(block.data))
            block = new_block(batches, np.arange(len(batches)), 0)
            for step in later:
                block = (
                    step.transform(block, Work(run)) if isinstance(step, Apply) and step.keeps_rows else block
                )
    else:
        block = first_row_of(run, root, Scope())
    samples = block.data.rows()
    if not samples or samples[0] is None:
        raise DataError("This dataset has no rows, so nothing tells the shapes of its batches.")
    return samples


def batch_shape(root: Step) -> tuple[int, ...]:
    """The size that `batch` was given or, if a source or a `map` made the batches, that of the first."""
    if root.batch_shape:
        return root.batch_shape
    sizes: list[tuple[int, ...]] = []
    map_leaves(lambda leaf: sizes.append(np.shape(leaf)[:1]), sample_batches(root, None)[0])
    if not any(sizes):
        raise ValueError("A sharded loader needs batches, but these rows have no axis to split. Add `batch`.")
    return next(filter(None, sizes))
