"""Rules that `pack`, `pad` and `bucket` share: what is too long, and what fills the gaps."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from meshfeed.core.columns import Ragged, ranks_within
from meshfeed.core.errors import DataError
from meshfeed.core.transform import Call

OVERFLOW_RULES = ("split", "truncate", "drop", "error")


def limit(
    fields: Mapping[str, Ragged],
    caps: Mapping[str, int],
    overflow: str,
    call: Call,
    *,
    keep_tail: bool = False,
) -> tuple[dict[str, Ragged], np.ndarray]:
    """Apply any rule but "split". Returns the fields, and a mask of the rows that stay."""
    excess = {name: np.maximum(field.lengths - caps[name], 0) for name, field in fields.items()}
    worst = np.max(list(excess.values()), 0)
    kept = np.ones(len(worst), bool)
    if overflow == "split" or not worst.any():
        return dict(fields), kept
    if overflow == "error":
        name = max(excess, key=lambda name: excess[name].max())
        raise DataError(
            f"The field {name!r} has {fields[name].lengths.max()} entries, more than the length {caps[name]}. "
            "Raise the length, `filter` such rows, or say what to do with `overflow`."
        )
    if overflow == "drop":
        call.count("dropped_rows", np.count_nonzero(worst))
        return dict(fields), worst == 0
    call.count("truncated_tokens", worst.sum())
    return {
        name: field.with_runs(field.starts + keep_tail * excess[name], field.lengths - excess[name])
        for name, field in fields.items()
    }, kept


def split(lengths: np.ndarray, caps: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Cut documents into pieces that fit. `lengths` is (fields, documents) and `caps` is (fields, 1).

    Returns each document's piece count, each piece's document, and its offset and size in every field.
    """
    counts = (-(-lengths // caps)).max(0)
    documents = np.repeat(np.arange(len(counts)), counts)
    whole = lengths.take(documents, 1)
    offsets = np.minimum(ranks_within(counts) * caps, whole)
    return counts, documents, offsets, np.minimum(whole - offsets, caps)


def filler(name: str, dtype: np.dtype, pad_id: int) -> Any:
    """`pad_id` for ids, and zero for masks, weights and features, so that padding never counts."""
    if dtype.kind not in "iu" or str(name).endswith(("mask", "weight", "weights", "type_ids")):
        return np.zeros((), dtype)[()]
    if not np.iinfo(dtype).min <= pad_id <= np.iinfo(dtype).max:
        raise DataError(
            f"`pad_id` is {pad_id}, which the {dtype} field {name!r} cannot hold. Widen it with `map`."
        )
    return dtype.type(pad_id)
