"""The documents that wait to be packed. They stay in the blocks that they came in."""

import math
from collections.abc import Mapping

import numpy as np

from meshfeed.core.block import Block, join_blocks
from meshfeed.core.columns import Ragged, Struct
from meshfeed.core.spans import Cursor, Span, Trail
from meshfeed.core.views import as_fields, as_ragged, field_of
from meshfeed.text.overflow import filler
from meshfeed.text.packed_rows import Field, Form, PackedRows
from meshfeed.text.packing_plan import Plan


class HeldDocuments:
    """`caps` is one length for all fields, or one for each."""

    def __init__(self, caps: int | Mapping[str, int], pad_id: int, start: Cursor) -> None:
        self._caps, self._pad_id = caps, pad_id
        self._blocks: list[tuple[dict[str, Ragged], np.ndarray]] = []  # fields and origins
        self.trail = Trail(lambda: start)

    def add(self, span: Span) -> np.ndarray:
        """Hold more documents, and return their lengths by line."""
        self._blocks.append((_fields(span.block), span.block.origin))
        self.trail.extend(span.cursor, 0, len(span.block))
        return self._lengths(self._blocks[-1][0])

    def drop(self, count: int) -> None:
        self.trail = self.trail.after(count)
        while self._blocks and count >= len(self._blocks[0][1]):
            count -= len(self._blocks.pop(0)[1])
        if count:
            fields, origin = self._blocks[0]
            self._blocks[0] = {name: f.slice(count, len(f)) for name, f in fields.items()}, origin[count:]

    def lengths(self) -> np.ndarray:
        return np.concatenate([self._lengths(fields) for fields, _ in self._blocks], 1)

    def origin(self) -> np.ndarray:
        return np.concatenate([origin for _, origin in self._blocks])

    def rows(self, plan: Plan, chosen: np.ndarray) -> PackedRows:
        """The chosen rows of a plan for these documents."""
        kinds = {
            frozenset((name, field.values.dtype, field.layout) for name, field in fields.items())
            for fields, _ in self._blocks
        }
        if len(kinds) > 1:
            joined = join_blocks([Block(Struct(fields), origin) for fields, origin in self._blocks])
            self._blocks = [(_fields(joined), joined.origin)]
        form, blocks = self._form(self._blocks[0][0]), [fields for fields, _ in self._blocks]
        addresses = np.empty((len(form.fields), len(plan.documents)), np.int64)
        for out, field in zip(addresses, form.fields, strict=True):
            entry, columns = (
                field.stored.itemsize * math.prod(field.inner),
                [block[field.name] for block in blocks],
            )
            documents = np.concatenate(
                [column.starts * entry + column.values.ctypes.data for column in columns]
            )
            out[:] = documents[plan.documents] + plan.offsets[field.line] * entry
        return PackedRows(form, plan.rows[chosen], plan.rows[chosen + 1], plan.sizes, addresses, blocks)

    def _lengths(self, fields: Mapping[str, Ragged]) -> np.ndarray:
        names = self._caps if isinstance(self._caps, Mapping) else list(fields)[:1]
        return np.array([fields[name].lengths for name in names])

    def _form(self, columns: Mapping[str, Ragged]) -> Form:
        caps, fields = self._caps, []
        for name, column in columns.items():
            line = list(caps).index(name) if isinstance(caps, Mapping) else 0
            fill, values = filler(name, column.dtype, self._pad_id), column.values
            fields.append(Field(name, line, values.dtype, column.dtype, values.shape[1:], fill))
        if isinstance(caps, Mapping):
            return Form(tuple(fields), tuple(caps.values()), tuple(f"{name}_" for name in caps))
        return Form(tuple(fields), (caps,), ("",))


def _fields(block: Block) -> dict[str, Ragged]:
    fields = as_fields(block.data)
    return {name: as_ragged(field_of(fields, name), name) for name in fields}
