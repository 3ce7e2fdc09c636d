"""Parquet. A row group is a chunk, and only the selected columns are fetched and decoded."""

import functools
import io
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from meshfeed.core.columns import Column
from meshfeed.core.errors import DataError
from meshfeed.formats.compression import check_unpacked_size
from meshfeed.formats.index import Index
from meshfeed.formats.storage import File
from meshfeed.formats.tables import TableFormat, arrow_errors, schema_to_text

_MAGIC = b"PAR1"
_USUAL_FOOTER_BYTES = 64 << 10
_INT96_UNIT = "us"  # as Spark has them; in nanoseconds, years past 2262 wrap around
_COLUMN_GAP = 256  # wider gaps are other columns, which are not worth their bytes


@dataclass(kw_only=True)
class Parquet(TableFormat):
    name = "parquet"
    suffixes = (".parquet", ".parq", ".pq")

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
        # With the footer in the index, reading a row group fetches nothing but its columns.
        words = np.frombuffer(_MAGIC + bytes(-(len(footer) + len(_MAGIC)) % 8) + footer, np.int64)
        return Index(count, meta={"schema": schema}, arrays={"footer": words}, chunks=chunks)

    def read_chunk(self, file: File, index: Index, chunk: int) -> Column:
        with arrow_errors(f"row group {chunk} of {file}"):
            metadata, roots = _parse_footer(index)
            leaves = [leaf for leaf, root in enumerate(roots) if root in self.types]
            if file.is_local:
                file.check_unchanged()
            stream = (
                pa.OSFile(file.url) if file.is_local else _Fetched(file, metadata.row_group(chunk), leaves)
            )
            with stream:
                reader = pq.ParquetReader()
                reader.open(
                    stream,
                    metadata=metadata,
                    pre_buffer=False,
                    page_checksum_verification=True,
                    coerce_int96_timestamp_unit=_INT96_UNIT,
                )
                table = reader.read_row_group(chunk, column_indices=leaves, use_threads=False)
            if file.is_local:
                file.check_unchanged()
            table.validate(full=True)  # kernels trust offsets and UTF-8 from here on
            return self.conform(table)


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
