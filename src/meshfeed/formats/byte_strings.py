"""Byte strings from a file, turned into what they encode. A failure names its row."""

import zlib
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from meshfeed.core.columns import Bytes, Column, Text
from meshfeed.formats.compression import MAX_RECORD_BYTES
from meshfeed.formats.protocol import RowError


def decode_each(decode: Callable[[Any], Any], strings: Column, complaint: str) -> list[Any]:
    """One call to a codec a row. `complaint` comes before the codec's own message."""
    decoded: list[Any] = []
    try:
        decoded.extend(map(decode, strings.rows()))  # a failure leaves the rows before it in the list
    except (ValueError, TypeError, OverflowError, RecursionError, zlib.error) as error:
        raise RowError(len(decoded), f"{complaint}: {str(error)[:200]}") from None
    return decoded


def as_text(strings: Bytes, name: str) -> Text:
    """The strings of the field `name`, which must be UTF-8."""
    text = Text.from_offsets(*strings.flatten())
    try:
        text.to_arrow().validate(full=True)
    except pa.ArrowInvalid:
        decode_each(bytes.decode, strings, f"its field {name!r} is not UTF-8 text")
    return text


def inflate(data: bytes) -> bytes:
    """Unpack one gzip or zlib stream."""
    stream = zlib.decompressobj(47)
    unpacked = stream.decompress(data, MAX_RECORD_BYTES + 1)
    if len(unpacked) > MAX_RECORD_BYTES:
        raise ValueError(f"it unpacks to more than the limit of {MAX_RECORD_BYTES >> 30} GiB")
    if not stream.eof or stream.unused_data:
        raise ValueError("it is cut off, or other data follows it")
    return unpacked
