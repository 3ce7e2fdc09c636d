"""Parquet. A row group is a chunk, and only the selected columns are fetched and decoded."""

import contextlib
import functools
import io
import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from meshfeed.core.columns import Column
from meshfeed.core.errors import DataError
from meshfeed.core.source import LEAST_ROW_BYTES
from meshfeed.formats.compression import MAX_CHUNK_BYTES, check_unpacked_size, unpacked_limit
from meshfeed.formats.index import Index
from meshfeed.formats.storage import File
from meshfeed.formats.tables import TableFormat, arrow_errors, repeated_bytes, schema_to_text

_MAGIC = b"PAR1"
_USUAL_FOOTER_BYTES = 64 << 10
_INT96_UNIT = "us"  # as Spark has them; in nanoseconds, years past 2262 wrap around
_COLUMN_GAP = 256  # wider gaps are other columns, which are not worth their bytes
_WIDTHS = {
    "INT32": 4,
    "INT64": 8,
    "INT96": 8,
    "FLOAT": 4,
    "DOUBLE": 8,
    "BYTE_ARRAY": 4,
}  # an offset, for text


@dataclass(kw_only=True)
class Parquet(TableFormat):
    name = "parquet"
    suffixes = (".parquet", ".parq", ".pq")
    index_version = 2

    def index(self, file: File) -> Index:
        footer = _read_footer(file)
        with arrow_errors(f"the footer of {file}, at byte {file.size - len(footer)}"):
            reader = pq.ParquetFile(pa.BufferReader(_MAGIC + footer), coerce_int96_timestamp_unit=_INT96_UNIT)
            schema, metadata = schema_to_text(reader.schema_arrow), reader.metadata
            groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
            chunks = [(group.num_rows, group.total_byte_size) for group in groups]
        count = sum(rows for rows, _ in chunks)
        if min(map(min, chunks), default=0) < 0 or metadata.num_rows not in (count, 0):
            raise DataError(f"{file} is corrupt: it declares {metadata.num_rows} rows, but lists {count}.")
        for number, (rows, size) in enumerate(chunks):
            check_unpacked_size(f"Row group {number} of {file}", file.size, max(size, rows))
        with arrow_errors(f"the footer of {file}"):
            means: dict[int, float] = {}
            chunks = [(g.num_rows, _window_bytes(file, metadata, n, means)) for n, g in enumerate(groups)]
        # With the footer in the index, reading a row group fetches nothing but its columns.
        words = np.frombuffer(_MAGIC + bytes(-(len(footer) + len(_MAGIC)) % 8) + footer, np.int64)
        return Index(count, meta={"schema": schema}, arrays={"footer": words}, chunks=chunks)

    def read_chunk(self, file: File, index: Index, chunk: int) -> Column:
        with arrow_errors(f"row group {chunk} of {file}"):
            metadata, roots = _parse_footer(index)
            leaves = [leaf for leaf, root in enumerate(roots) if root in self.types]
            _check_decoded_size(file, metadata, chunk, leaves)
            table = _read_group(file, metadata, chunk, leaves)
            table.validate(full=True)  # kernels trust offsets and UTF-8 from here on
            return self.conform(table)


def _read_group(
    file: File, metadata: pq.FileMetaData, group: int, leaves: list[int], **options: Any
) -> pa.Table:
    if file.is_local:
        file.check_unchanged()
    path = os.fsencode(file.url)  # Arrow takes a `str` only if it is UTF-8
    try:
        stream = pa.OSFile(path) if file.is_local else _Fetched(file, metadata.row_group(group), leaves)
        with stream:
            reader = pq.ParquetReader()
            reader.open(
                stream,
                metadata=metadata,
                pre_buffer=False,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit=_INT96_UNIT,
                **options,
            )
            return reader.read_row_group(group, column_indices=leaves, use_threads=False)
    finally:
        if file.is_local:
            file.check_unchanged()


def _sizes(metadata: pq.FileMetaData, group: pq.RowGroupMetaData, leaf: int) -> tuple[int, int]:
    """The least that a column decodes to, and the most that repeats of its dictionary's strings add."""
    column = group.column(leaf)
    kind, count, size = column.physical_type, column.num_values, column.total_uncompressed_size
    least = max(size, count * (_WIDTHS.get(kind) or max(1, metadata.schema.column(leaf).length)))
    if kind != "BYTE_ARRAY" or not any("DICTIONARY" in name for name in column.encodings):
        return least, 0
    dictionary = column.data_page_offset - (column.dictionary_page_offset or column.data_page_offset)
    codes = column.total_compressed_size - dictionary
    # Telling n different values apart takes log2(n) bits each, so a column with that many seldom repeats.
    repeats = 8 * codes < count * math.log2(max(1, count / 4))
    return least, count * max(dictionary, size - codes) if repeats else 0


def _repeats(file: File, metadata: pq.FileMetaData, group: int, leaf: int) -> int:
    """The bytes of a column's strings, measured without making them."""
    column = _read_group(file, metadata, group, [leaf], read_dictionary=[leaf]).column(0)
    column.validate(full=True)
    return sum(map(repeated_bytes, column.chunks))


def _window_bytes(file: File, metadata: pq.FileMetaData, number: int, means: dict[int, float]) -> int:
    """A row group's decoded size. `means` keeps each column's string length, from one row group a file."""
    group = metadata.row_group(number)
    sizes = [_sizes(metadata, group, leaf) for leaf in range(group.num_columns)]
    total = sum(least for least, _ in sizes)
    harmless = max(total, LEAST_ROW_BYTES * group.num_rows)
    for leaf, (least, most) in enumerate(sizes):
        if most > harmless and least <= unpacked_limit(file.size):
            count = group.column(leaf).num_values
            if leaf not in means:
                # A damaged column raises when it is read, if it is selected.
                with contextlib.suppress(DataError), arrow_errors(str(file)):
                    means[leaf] = _repeats(file, metadata, number, leaf) / count
            total += int(count * means.setdefault(leaf, 0))
    return min(total, MAX_CHUNK_BYTES)


def _check_decoded_size(file: File, metadata: pq.FileMetaData, number: int, leaves: list[int]) -> None:
    group, what = metadata.row_group(number), f"Row group {number} of {file}"
    sizes = {leaf: _sizes(metadata, group, leaf) for leaf in leaves}
    total = sum(least for least, _ in sizes.values())
    check_unpacked_size(what, file.size, total)
    if total + sum(most for _, most in sizes.values()) > unpacked_limit(file.size):
        total += sum(_repeats(file, metadata, number, leaf) for leaf, (_, most) in sizes.items() if most)
        check_unpacked_size(what, file.size, total)


def _read_footer(file: File) -> bytes:
    tail = file.read(max(0, file.size - _USUAL_FOOTER_BYTES))
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if not tail.endswith(_MAGIC) or length > file.size - len(_MAGIC):
        causes = {_MAGIC: "truncated or corrupt", b"PARE": "encrypted", b"vers": "a Git LFS pointer"}
        cause = causes.get(file.read(0, 4), "in another format; name that with `format=`")
        raise DataError(
            f"{file} has no Parquet footer before byte {file.size}. It is {cause if tail else 'empty'}."
        )
    return tail[-length:] if length <= len(tail) else file.read(file.size - length)


@functools.lru_cache(32)
def _parse_footer(index: Index) -> tuple[pq.FileMetaData, list[str]]:
    """The metadata, and the top-level field of each stored column."""
    reader = pq.ParquetReader()
    reader.open(pa.BufferReader(index.array("footer").tobytes()))
    return reader.metadata, [path[0] for path in reader.column_paths]


class _Fetched(io.RawIOBase):
    """A remote file, of which some columns of one row group are fetched at once and ahead."""

    def __init__(self, file: File, group: pq.RowGroupMetaData, leaves: list[int]) -> None:
        columns = [group.column(leaf) for leaf in leaves]
        starts = [min(c.dictionary_page_offset or file.size, c.data_page_offset) for c in columns]
        lengths = [column.total_compressed_size for column in columns]
        runs = file.read_runs(np.array(starts), np.array(lengths), gap=_COLUMN_GAP)
        self.file, self.position = file, 0
        self.ranges = {
            (start, length): runs.values[place : place + length].data
            for start, length, place in zip(starts, lengths, runs.starts.tolist(), strict=True)
        }

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = (0, self.position, self.file.size)[whence] + offset
        return self.position

    def read(self, size: int = -1) -> bytes:
        start, self.position = self.position, self.position + size
        return self.ranges.get((start, size)) or self.file.read(start, start + size)  # type: ignore[return-value]
