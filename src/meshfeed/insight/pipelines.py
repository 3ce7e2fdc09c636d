"""Finds the pipeline that a command line names, and reads its steps and workers."""

import copy
import importlib
import os
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshfeed.core.step import Step
from meshfeed.dataset import Dataset, step_of
from meshfeed.loader import Loader
from meshfeed.workers.pools import pool_factory

Pipeline = Dataset | Loader

_POOLS = {"thread_pool": "threads", "Processes": "processes", "RayTasks": "ray"}


def load_pipeline(reference: str) -> Pipeline:
    """Run `file.py:name` or `module:name`: a dataset, a loader, or a function that returns one."""
    place, _, name = reference.rpartition(":")
    if not place or not name.isidentifier():
        raise ValueError(
            f"PIPELINE must look like `train.py:dataset` or `module:name`, but is {reference!r}."
        )
    names = _run(place)
    if name not in names:
        found = [key for key, value in names.items() if isinstance(value, Pipeline)]
        hint = f"It has {', '.join(found)}." if found else "Name a dataset, or a function that returns one."
        raise ValueError(f"{place} defines no `{name}` at its top level. {hint}")
    value, verb = (names[name](), "returns") if callable(names[name]) else (names[name], "is")
    if not isinstance(value, Pipeline):
        raise TypeError(f"`{name}` must be a Dataset or a Loader, but {verb} {type(value).__name__}.")
    return value


def _run(place: str) -> Mapping[str, Any]:
    is_file = place.endswith(".py") or os.sep in place
    if is_file and not os.path.isfile(place):
        raise FileNotFoundError(f"There is no file {place}.")
    # As `python file.py` and `python -m module` would have them.
    sys.path.insert(0, str(Path(place).resolve().parent) if is_file else os.getcwd())
    sys.argv[:] = [place]
    try:
        return runpy.run_path(place) if is_file else vars(importlib.import_module(place))
    except SystemExit as error:
        raise ValueError(
            f'{place} exits when it is imported. Put its main code under `if __name__ == "__main__":`.'
        ) from error


def own_steps(pipeline: Pipeline, command: str) -> Step:
    """The last step, which for a loader is that of its dataset."""
    root = pipeline._root if isinstance(pipeline, Loader) else step_of(pipeline)
    if root.name == "from_function":
        raise ValueError(f"`{command}` cannot see inside `Loader.from_function`. Name a meshfeed Dataset.")
    return root


def workers_of(loader: Loader) -> tuple[str, int | None]:
    """The loader's `workers` and `num_workers`."""
    pool: Any = loader._pool
    return (_POOLS[pool.func.__name__], pool.keywords["count"]) if hasattr(pool, "func") else ("threads", 0)


def with_workers(pipeline: Pipeline, workers: str | None, num_workers: int | None) -> Loader:
    """The pipeline as a loader, with those of its settings replaced that are not None."""
    loader = copy.copy(pipeline) if isinstance(pipeline, Loader) else Loader(pipeline)
    if workers is not None or num_workers is not None:
        kind, count = workers_of(loader)
        # A count of 0 means no pool at all, so it does not carry over to a kind that is asked for.
        loader._pool = pool_factory(workers or kind, (count or None) if num_workers is None else num_workers)
    return loader
