"""What the pages of a Parquet column say of themselves. Arrow believes them, whatever the footer says.

The field numbers are those of the format's `parquet.thrift`.
"""

import contextlib
from dataclasses import dataclass
from typing import IO, Any

_TRUE, _FALSE, _INTEGERS, _BINARY, _STRUCT = 1, 2, (4, 5, 6), 8, 12  # Thrift's compact types
_UNPACKED, _STORED, _DATA, _DICTIONARY, _DATA_V2 = 2, 3, 5, 7, 8  # fields of `PageHeader`
_VALUES, _ENCODING, _ENCODING_V2 = 1, 2, 4  # fields of the headers in it
_DICTIONARY_CODES, _SHARED_PREFIXES = (2, 8), 7  # encodings


@dataclass
class Pages:
    least: int = 0  # the bytes that they decode to
    repeated: int = 0  # the most that repeats of strings, or of their starts, add to that
    largest: int = 1  # the bytes of one page, and so the most of one value


def measure_pages(stream: IO[bytes], size: int) -> Pages:
    """The pages in the next `size` bytes. Damage is left for Arrow to report."""
    pages, end, dictionary, repeats = Pages(), stream.tell() + size, 0, 0
    with contextlib.suppress(LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        while stream.tell() < end:
            header = _struct(stream)
            inner = header.get(_DATA) or header.get(_DATA_V2) or header.get(_DICTIONARY) or {}
            unpacked, values = max(0, header[_UNPACKED]), max(0, inner.get(_VALUES, 0))
            encoding = inner.get(_ENCODING_V2 if _DATA_V2 in header else _ENCODING)
            if _DICTIONARY in header:
                dictionary, repeats = unpacked, -values
            elif encoding in _DICTIONARY_CODES:
                repeats += values
            elif encoding == _SHARED_PREFIXES:
                pages.repeated += values * unpacked
            pages.least, pages.largest = pages.least + max(unpacked, values), max(pages.largest, unpacked)
            stream.seek(max(0, header[_STORED]), 1)
    pages.repeated += dictionary * max(0, repeats)
    return pages


def _varint(stream: IO[bytes]) -> int:
    number = 0
    for shift in range(0, 70, 7):
        number |= ((byte := stream.read(1)[0]) & 127) << shift
        if byte < 128:
            break
    return number


def _integer(stream: IO[bytes]) -> int:
    return (number := _varint(stream)) >> 1 ^ -(number & 1)


def _struct(stream: IO[bytes]) -> dict[int, Any]:
    fields, field = {}, 0
    while byte := stream.read(1)[0]:
        field, kind = field + (byte >> 4) if byte >> 4 else _integer(stream), byte & 15
        if kind in _INTEGERS or kind == _STRUCT:
            fields[field] = _struct(stream) if kind == _STRUCT else _integer(stream)
        elif kind == _BINARY:
            stream.seek(_varint(stream) & 0xFFFFFFFF, 1)
        elif kind not in (_TRUE, _FALSE):
            raise KeyError(kind)
    return fields
