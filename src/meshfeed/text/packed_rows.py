"""Packed rows as a plan, so that each token is written once, straight into its batch."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from meshfeed.core.columns import Column, Dense, Ragged, Struct
from meshfeed.core.kernels import kernel, read_only
from meshfeed.core.memory import allocate
from meshfeed.text.overflow import filler
from meshfeed.text.packing_plan import Plan


@dataclass(frozen=True)
class Line:
    """Fields that are aligned with each other, and so share a length, segment ids and positions."""

    length: int
    fields: tuple[str, ...]
    prefix: str  # of the names of the segment ids and positions


class PackedRows(Column):
    """The rows `chosen` of a plan. `join` and `resolve` write them; all else moves row numbers only."""

    def __init__(
        self,
        documents: Mapping[str, Ragged],
        lines: tuple[Line, ...],
        pad_id: int,
        plan: Plan,
        chosen: np.ndarray,
    ) -> None:
        self.documents, self.lines, self.pad_id, self.plan, self.chosen = (
            documents,
            lines,
            pad_id,
            plan,
            chosen,
        )

    def __len__(self) -> int:
        return len(self.chosen)

    def take(self, indices: np.ndarray) -> "PackedRows":
        return PackedRows(self.documents, self.lines, self.pad_id, self.plan, self.chosen[indices])

    def slice(self, start: int, stop: int) -> "PackedRows":
        return PackedRows(self.documents, self.lines, self.pad_id, self.plan, self.chosen[start:stop])

    def rows(self) -> list[Any]:
        return self.resolve().rows()

    def resolve(self) -> Column:
        return self.join([self], None)

    @property
    def nbytes(self) -> int:
        return len(self) * sum(line.length * 4 * (len(line.fields) + 2) for line in self.lines)

    @property
    def layout(self) -> Hashable:
        return self.lines, self.pad_id, tuple(field.layout for field in self.documents.values())

    @classmethod
    def join(cls, parts: Sequence["PackedRows"], places: np.ndarray | None) -> Column:
        first, count = parts[0], sum(map(len, parts))
        places = np.arange(count) if places is None else places
        targets = np.split(places, np.cumsum([len(part) for part in parts[:-1]], dtype=int))
        fields: dict[str, np.ndarray] = {}
        markers: dict[str, np.ndarray] = {}
        for number, line in enumerate(first.lines):
            for name in line.fields:
                dtype, inner = first.documents[name].dtype, first.documents[name].values.shape[1:]
                fields[name] = out = allocate((count, line.length, *inner), dtype)
                fill, width = _bits(np.array([filler(name, dtype, first.pad_id)]))[0], math.prod(inner)
                flat = _bits(out.reshape(count, line.length * width))
                for part, rows in zip(parts, targets, strict=True):
                    field, plan = part.documents[name], part.plan
                    pieces = plan.rows, plan.documents, plan.offsets[number], plan.sizes[number]
                    values = read_only(_bits(field.values.reshape(-1)))
                    _write_values(values, field.starts, width, *pieces, part.chosen, rows, fill, flat)
            segment_ids, positions = (allocate((count, line.length), np.int32) for _ in range(2))
            for part, rows in zip(parts, targets, strict=True):
                _write_markers(
                    part.plan.rows, part.plan.sizes[number], part.chosen, rows, segment_ids, positions
                )
            markers |= {f"{line.prefix}segment_ids": segment_ids, f"{line.prefix}positions": positions}
        return Struct({name: Dense(values) for name, values in (fields | markers).items()})

    def __reduce__(self) -> tuple[Any, ...]:
        # The plan's documents are far more than these rows need.
        packed = self.resolve()
        assert isinstance(packed, Struct)
        return Struct, (packed.fields,)


def _bits(array: np.ndarray) -> np.ndarray:
    """Types that Numba lacks, such as float16 and bfloat16, as integers of their size."""
    return array.view(f"u{array.itemsize}") if array.dtype.kind in "fV" else array


@kernel
def _write_values(
    values: np.ndarray,
    starts: np.ndarray,
    width: int,
    bounds: np.ndarray,
    documents: np.ndarray,
    offsets: np.ndarray,
    sizes: np.ndarray,
    chosen: np.ndarray,
    targets: np.ndarray,
    fill: Any,
    out: np.ndarray,
) -> None:
    for i in range(len(chosen)):
        rest = out[targets[i]]
        for piece in range(bounds[chosen[i]], bounds[chosen[i] + 1]):
            source, size = values[(starts[documents[piece]] + offsets[piece]) * width :], sizes[piece] * width
            for j in range(size):
                rest[j] = source[j]
            rest = rest[size:]
        for j in range(len(rest)):
            rest[j] = fill


@kernel
def _write_markers(
    bounds: np.ndarray,
    sizes: np.ndarray,
    chosen: np.ndarray,
    targets: np.ndarray,
    segment_ids: np.ndarray,
    positions: np.ndarray,
) -> None:
    for i in range(len(chosen)):
        ids, counts, first = segment_ids[targets[i]], positions[targets[i]], bounds[chosen[i]]
        for piece in range(first, bounds[chosen[i] + 1]):
            segment, size = np.int32(piece - first + 1), sizes[piece]
            for j in range(size):
                ids[j] = segment
            for j in range(size):
                counts[j] = j
            ids, counts = ids[size:], counts[size:]
        for j in range(len(ids)):
            ids[j] = counts[j] = 0
