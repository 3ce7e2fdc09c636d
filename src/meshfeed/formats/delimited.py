"""CSV and TSV. Every field is a string unless `types` says otherwise."""

import csv
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from meshfeed.core.arrow import from_arrow
from meshfeed.core.columns import Bytes, Column, Struct
from meshfeed.core.errors import DataError, one_of, whole_number
from meshfeed.core.kernels import kernel, read_only
from meshfeed.formats.index import Index
from meshfeed.formats.protocol import RowError
from meshfeed.formats.storage import File
from meshfeed.formats.tables import distinct
from meshfeed.formats.text_scan import Scan, Split, Splitter, TextFormat, as_lines

TAB, LF, CR, SPACE, QUOTE = b'\t\n\r "'
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n|$)")
_SEPARATOR_LINE = re.compile(rb'"?sep=(.)"?[\r\n]+')  # as Excel writes and reads it
_HEAD_BYTES = 1 << 20
_TITLE_ADVICE = "If a title stands above the header, pass `skip_lines`; if there is no header, `names`."
_UNFINISHED, _STRAY_QUOTE, _ZERO_BYTE = -1, -2, -3
_PROBLEMS = {
    _UNFINISHED: "a quote is never closed. The file is truncated, or needs `quoted=False`.",
    _STRAY_QUOTE: "text follows a closing quote. If quotes are ordinary text here, pass `quoted=False`.",
    _ZERO_BYTE: "it holds a zero byte, so the file is corrupt or is not UTF-8 text.",
}


@dataclass(kw_only=True)
class Csv(TextFormat):
    name = "csv"
    suffixes = (".csv",)
    usual_delimiter = ","

    delimiter: str | None = None
    names: Sequence[str] | None = None
    skip_lines: int = 0
    quoted: bool = True
    types: Mapping[str, Any] | None = None

    fields: list[str] = field(default_factory=list, init=False)
    dialect: str | None = field(default=None, init=False)  # the delimiter and header, if all files share them

    def __post_init__(self) -> None:
        self.skip_lines = whole_number("skip_lines", self.skip_lines)
        one_of("quoted", self.quoted, (True, False))
        if self.delimiter is not None and not re.fullmatch(r'(?![\r\n"])[\x01-\x7f]', str(self.delimiter)):
            raise ValueError(f"`delimiter` must be one ASCII character, but is {self.delimiter!r}.")
        if self.names is not None and (isinstance(self.names, str) or len(set(self.names)) < len(self.names)):
            raise ValueError(f"`names` must be a list of distinct field names, but is {self.names!r}.")
        if self.types is not None:
            try:
                self.types = {name: np.dtype(kind).name for name, kind in self.types.items()}
                sound = all(np.dtype(kind).kind in "iufbU" for kind in self.types.values())
            except (AttributeError, TypeError):
                sound = False
            if not sound:
                raise ValueError(f"`types` must map fields to types such as 'int32', but is {self.types!r}.")

    def index_options(self) -> dict[str, Any]:
        return {name: value for name, value in self.options().items() if name != "types"}

    def splitter(self, file: File) -> Splitter:
        return _RowSplitter(self, file)

    def describe(self, scan: Scan) -> dict[str, Any]:
        super().describe(scan)
        assert isinstance(scan.split, _RowSplitter)
        return {"dialect": json.dumps([scan.split.delimiter, scan.split.names or [], scan.split.spare])}

    def prepare(self, files: Sequence[File], indexes: Sequence[Index]) -> Sequence[str]:
        dialects = distinct(files, indexes, "dialect")
        headers = {file: json.loads(dialect)[1] for dialect, file in dialects.items()}
        names = list(dict.fromkeys(name for header in headers.values() for name in header))
        self.fields = [name for name in self.columns or names if name in names]
        self.dialect = next(iter(dialects)) if len(dialects) == 1 else None
        for file, header in headers.items():
            if missing := [name for name in self.fields if name not in header]:
                raise DataError(
                    f"{file} has no column {missing[0]!r}, as other files do. Its header is {header}. "
                    "Name the columns that all files have in `columns`."
                )
        if unknown := [name for name in self.types or () if name not in names]:
            raise ValueError(f"`types` names {unknown[0]!r}, but the fields of {files[0]} are {names}.")
        return names

    def read(self, file: File, index: Index, rows: np.ndarray) -> Column:
        records = super().read(file, index, rows)
        return records if self.dialect else self._parse(records, index.meta["dialect"])

    def bounds(self) -> str | None:
        return super().bounds() if self.dialect else None

    def read_chunk(self, file: File, index: Index, chunk: int) -> Column:
        records = super().read_chunk(file, index, chunk)
        return records if self.dialect else self._parse(records, index.meta["dialect"])

    def decode(self, column: Column) -> Column:
        rows = self._parse(column, self.dialect) if self.dialect else column
        assert isinstance(rows, Struct)
        types = {name: kind for name, kind in (self.types or {}).items() if name in rows.fields}
        return Struct({**rows.fields, **{n: _convert(n, rows.fields[n], kind) for n, kind in types.items()}})

    def _parse(self, records: Column, dialect: str) -> Struct:
        assert isinstance(records, Bytes)
        delimiter, names, spare = json.loads(dialect)
        names += ["\n"] * spare  # no field has this name
        lengths = records.lengths.copy()
        _trim_rows(read_only(records.values), records.starts, lengths, ord(delimiter))
        parse = pyarrow.csv.ParseOptions(
            delimiter=delimiter, quote_char='"' if self.quoted else False, newlines_in_values=True
        )
        convert = pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(self.fields, pa.large_string()),
            include_columns=self.fields,
        )
        tables = []
        for text in as_lines(records.with_runs(records.starts, lengths)):
            block = pyarrow.csv.ReadOptions(use_threads=False, block_size=text.size + 1, column_names=names)
            tables.append(pyarrow.csv.read_csv(pa.BufferReader(text), block, parse, convert))
        table = pa.concat_tables(tables)
        return Struct({name: from_arrow(table[name]) for name in self.fields})


@dataclass(kw_only=True)
class Tsv(Csv):
    name = "tsv"
    suffixes = (".tsv", ".tab")  # type: ignore[assignment]
    usual_delimiter = "\t"


def _convert(name: str, column: Column, dtype: str) -> Column:
    """Strings as numbers or booleans. An empty one is None."""
    import pyarrow.compute as pc

    assert isinstance(column, Bytes)
    if np.dtype(dtype).kind == "U":
        return column
    text, kind = pc.utf8_trim_whitespace(column.to_arrow()), pa.from_numpy_dtype(np.dtype(dtype))
    text = pc.if_else(pc.equal(text, ""), None, text)
    try:
        return from_arrow(text.cast(kind))
    except pa.ArrowInvalid:
        for row, value in enumerate(text):
            try:
                value.cast(kind)
            except pa.ArrowInvalid:
                raise RowError(row, f"`types` makes {name!r} {dtype}, but it is {value.as_py()!r}.") from None
        raise


class _RowSplitter:
    """Reads the header, then finds rows and checks that each has as many fields."""

    def __init__(self, format: Csv, file: File) -> None:
        self.format, self.file = format, file
        self.delimiter = format.delimiter
        self.names = None if format.names is None else list(format.names)
        self.spare = 0  # unnamed columns at the end, as spreadsheets leave them; they must be empty
        self.started = False

    def __call__(self, data: np.ndarray, last: bool) -> Split:
        at = 0 if self.started else self._skip_preamble(data[:_HEAD_BYTES].tobytes())
        assert self.delimiter is not None
        self.started, quoted = True, bool(self.format.quoted)
        found = np.empty((3, np.count_nonzero(data <= CR) + 1), np.int64)
        count, used, fault = _split_rows(data, at, last, ord(self.delimiter), quoted, found)
        starts, lengths, widths = found[:, :count].copy()
        if count and self.names is None:
            self.names = self._header(data[starts[0] : starts[0] + lengths[0]].tobytes(), self.delimiter)
            starts, lengths, widths = starts[1:], lengths[1:], widths[1:]
        uneven = widths != len(self.names or ()) + self.spare
        for back in range(1, self.spare + 1):
            uneven |= data.take(starts + lengths - back, mode="clip") != ord(self.delimiter)
        if self.names and uneven.any():
            row = int(uneven.argmax())
            problem = (
                f"it has {widths[row]} fields, but the header names {len(self.names)}: {self.names[:8]}, "
                f"with the delimiter {self.delimiter!r}. {_TITLE_ADVICE}"
            )
            return Split(starts[:row], lengths[:row], int(starts[row]), problem)
        return Split(starts, lengths, used, _PROBLEMS.get(fault) if last or fault != _UNFINISHED else None)

    def _skip_preamble(self, head: bytes) -> int:
        """Pass the lines above the header, and settle the delimiter by the first line after them."""
        at = 0
        if declared := _SEPARATOR_LINE.match(head):
            at, self.delimiter = declared.end(), self.delimiter or declared[1].decode("latin-1")
        for _, line in zip(range(self.format.skip_lines), _LINE.finditer(head, at), strict=False):
            at = line.end()
        if self.delimiter is None:
            first = next(_LINE.finditer(re.sub(rb'"[^"]*"', b"", head[at:].lstrip())))[0]
            usual = self.format.usual_delimiter
            self.delimiter = (
                usual if ord(usual) in first else max(usual + ",;\t|", key=lambda c: first.count(ord(c)))
            )
        return at

    def _header(self, line: bytes, delimiter: str) -> list[str]:
        quoting = csv.QUOTE_MINIMAL if self.format.quoted else csv.QUOTE_NONE
        try:
            cells = next(csv.reader([line.decode()], delimiter=delimiter, quoting=quoting))  # type: ignore[arg-type]
        except (csv.Error, UnicodeDecodeError) as error:
            raise DataError(f"The header of {self.file} is not a row of UTF-8 names: {error}.") from None
        names = [cell.strip() for cell in cells]
        while len(names) > 1 and not names[-1]:
            names.pop()
            self.spare += 1
        if "" in names[1:] or len(set(names)) < len(names):  # pandas leaves its index column unnamed
            raise DataError(
                f"The header of {self.file} has empty or repeated names: {names[:8]}. {_TITLE_ADVICE}"
            )
        return names


@kernel
def _split_rows(
    data: np.ndarray, start: int, last: bool, delimiter: int, quoted: bool, found: np.ndarray
) -> tuple[int, int, int]:
    """Put each row's start, length and field count in `found`. Rows with nothing in any field are skipped."""
    count, size = 0, len(data)
    while start < size:
        at, width, blank, opens_field = start, 1, True, True
        while at < size and data[at] != LF and data[at] != CR:
            byte = data[at]
            if byte == 0:
                return count, start, _ZERO_BYTE
            if byte == QUOTE and quoted and opens_field:
                while at < size and data[at] == QUOTE:  # a doubled quote closes and opens again
                    at += 1
                    while at < size and data[at] != QUOTE:
                        at += 1
                    if at == size:
                        return count, start, _UNFINISHED
                    at += 1
                if at < size and data[at] != delimiter and data[at] != LF and data[at] != CR:
                    return count, start, _STRAY_QUOTE
                blank = False
                continue
            opens_field = byte == delimiter
            width += opens_field
            blank &= opens_field or byte in (SPACE, TAB)
            at += 1
        if at == size and not last:
            break
        if not blank:
            found[0, count], found[1, count], found[2, count] = start, at - start, width
            count += 1
        start = min(size, at + 1)
    return count, start, 0


@kernel
def _trim_rows(data: np.ndarray, starts: np.ndarray, lengths: np.ndarray, delimiter: int) -> None:
    """Cut off the line end and the blank rows that follow each row."""
    for row in range(len(starts)):
        for i in range(lengths[row] - 1, -1, -1):
            byte = data[starts[row] + i]
            if byte in (LF, CR):
                lengths[row] = i
            elif byte != SPACE and byte != TAB and byte != delimiter:
                break
