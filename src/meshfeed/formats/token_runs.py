"""Runs of tokens in a file, for the formats that store tokens end to end."""

import functools
from collections.abc import Sequence

import numpy as np

from meshfeed.core.columns import Column, Ragged, Struct
from meshfeed.core.errors import DataError
from meshfeed.formats.index import Index
from meshfeed.formats.storage import MAX_MAPS, File

FIELD = "tokens"


def row_dtype(stored: np.dtype) -> np.dtype:
    return np.dtype(np.int32) if np.can_cast(stored, np.int32) else stored


def read_tokens(file: File, index: Index, starts: np.ndarray, lengths: np.ndarray) -> Column:
    """Rows from runs that lie within the file. `index.meta` has the `dtype` and the `header`'s size."""
    stored, header = np.dtype(index.meta["dtype"]), index.meta["header"]
    if file.is_local:
        file.check_unchanged()
        tokens = Ragged(_mapped_tokens(file, stored, header), starts, lengths, row_dtype(stored))
    else:
        runs = file.read_runs(header + starts * stored.itemsize, lengths * stored.itemsize)
        flat, offsets = runs.flatten()
        tokens = Ragged(flat.view(stored), offsets[:-1] // stored.itemsize, lengths, row_dtype(stored))
    return Struct({FIELD: tokens})


@functools.lru_cache(MAX_MAPS)
def _mapped_tokens(file: File, dtype: np.dtype, header: int) -> np.ndarray:
    """The same array on every call: rows of one array are joined without copying their tokens."""
    return file.mapped()[header:].view(dtype)


def check_same_dtype(files: Sequence[File], indexes: Sequence[Index]) -> None:
    owners = {row_dtype(np.dtype(index.meta["dtype"])): f for f, index in zip(files, indexes, strict=True)}
    if len(owners) > 1:
        found = " and ".join(f"{file} gives {dtype}" for dtype, file in owners.items())
        raise DataError(f"Token files that are read together must give one type, but {found}.")
