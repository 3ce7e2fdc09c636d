"""Runs a pipeline as fast as it goes, and reads from `stats()` where the time and the rows went."""

import copy
import hashlib
import math
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from loky import cpu_count

from meshfeed.core.report import TOTALS
from meshfeed.insight.advice import advise
from meshfeed.insight.pipelines import Pipeline, own_steps
from meshfeed.loader import Loader
from meshfeed.workers.pools import pool_factory

_SAMPLE_SECONDS = 0.1
_STEADY_SECONDS = 0.5  # a shorter run is timed from its start, or prefetched batches would flatter it
_PROBE_SECONDS = 0.3
_BUFFERS = ("chunk_bytes", "spilled_bytes")
_POOLS = {"thread_pool": "threads", "Processes": "processes", "RayTasks": "ray"}


def profile_pipeline(
    pipeline: Pipeline, *, seconds: float, steps: int | None, workers: str | None, num_workers: int | None
) -> dict[str, Any]:
    """Take batches until `seconds` after the first, or until `steps` or the end, with no trainer to wait for."""
    root = own_steps(pipeline, "profile")
    loader = copy.copy(pipeline) if isinstance(pipeline, Loader) else Loader(pipeline)
    kind, count = _pool_of(loader)
    if workers is not None or num_workers is not None:
        loader._pool = pool_factory(workers or kind, count if num_workers is None else num_workers)
        kind, count = _pool_of(loader)

    began = time.perf_counter()
    with iter(loader) as batches:  # kernels compile here, so that no step is blamed for it
        if next(batches, batches) is batches:
            raise ValueError("The pipeline yields nothing, so there is nothing to profile.")
        first_batch = time.perf_counter() - began
    stats, timing, buffers = _measure(loader, seconds, steps)

    figures = stats["pipeline"]
    busy = sum(step["seconds"] for step in figures)
    for step in figures:
        step["time_share"] = step["seconds"] / (busy or 1)
        step["rows_per_second"] = step["rows"] / step["seconds"] if step["rows"] and step["seconds"] else None
    rate = timing["steps_per_second"]
    report = {
        "workers": kind,
        "num_workers": count,
        "cores": cpu_count(),
        "cores_free": _free_cores(),
        "first_batch_seconds": first_batch,
        "steps": stats["step"],
        **timing,
        "rows_per_second": rate * math.prod(root.batch_shape or ()),
        "bottleneck": max(figures, key=lambda step: step["seconds"])["label"],
        **{name: stats[name] for name in TOTALS},
        "memory": {"peak_resident_bytes": _peak_resident_bytes(), **buffers},
        "pipeline": figures,
    }
    visible = [step for step in dict.fromkeys(root.walk()) if not step.hidden]
    return report | {"advice": advise(report, visible)}


def _measure(
    loader: Loader, seconds: float, steps: int | None
) -> tuple[dict[str, Any], dict[str, Any], dict[str, int]]:
    buffers, taken, ended, due = dict.fromkeys(_BUFFERS, 0), 0, True, 0.0
    start = first = time.perf_counter(), time.process_time(), 0
    with iter(loader) as batches:
        for taken, _ in enumerate(batches, 1):
            now = time.perf_counter()
            if taken == 1:
                first = now, time.process_time(), 1
            if now >= due:
                stats, due = batches.stats(), now + _SAMPLE_SECONDS
                buffers = {name: max(peak, stats[name]) for name, peak in buffers.items()}
            if taken == steps or (taken > 1 and now - first[0] >= seconds):
                ended = False
                break
        now, cpu, stats = time.perf_counter(), time.process_time(), batches.stats()
    since, cpu_since, uncounted = first if now - first[0] >= _STEADY_SECONDS and taken > 1 else start
    timing = {
        "seconds": now - start[0],
        "startup_seconds": first[0] - start[0],
        "reached_end": ended,
        "steps_per_second": (taken - uncounted) / (now - since),
        "cores_used": (cpu - cpu_since) / (now - since),
    }
    return stats, timing, buffers


def _pool_of(loader: Loader) -> tuple[str, int | None]:
    """The loader's `workers` and `num_workers`."""
    pool: Any = loader._pool
    return (_POOLS[pool.func.__name__], pool.keywords["count"]) if hasattr(pool, "func") else ("threads", 0)


def _free_cores() -> float:
    """How many cores this process gets if it tries. On a busy machine, low CPU use says nothing of a step."""
    data, began, cpu = bytes(1 << 20), time.perf_counter(), time.process_time()

    def spin(_: int) -> None:
        while time.perf_counter() - began < _PROBE_SECONDS:
            hashlib.sha256(data)  # releases the GIL

    with ThreadPoolExecutor(cpu_count()) as pool:
        list(pool.map(spin, range(cpu_count())))
    return (time.process_time() - cpu) / (time.perf_counter() - began)


def _peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
