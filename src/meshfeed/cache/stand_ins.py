"""Rarer Python values, each stored as a plainer value from which it can be made again exactly."""

import datetime as dt
from collections import OrderedDict
from collections.abc import Callable
from decimal import Decimal
from pathlib import PosixPath
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np


class StandIn(NamedTuple):
    type: type
    plain: Callable[[Any], Any]
    restore: Callable[[Any], Any]


def _plain_clock(value: dt.datetime | dt.time) -> tuple[str, str | None, int]:
    return value.isoformat(), getattr(value.tzinfo, "key", None), value.fold


def _clock(kind: Any) -> StandIn:
    def restore(plain: tuple[str, str | None, int]) -> Any:
        value = kind.fromisoformat(plain[0])
        return value.replace(tzinfo=ZoneInfo(plain[1]) if plain[1] else value.tzinfo, fold=plain[2])

    return StandIn(kind, _plain_clock, restore)


def _plain_array(array: np.ndarray) -> tuple[str, list[int], list[Any]]:
    return "T" if array.dtype.kind == "T" else array.dtype.str, list(array.shape), array.ravel().tolist()


def _restore_array(plain: tuple[str, list[int], list[Any]]) -> np.ndarray:
    dtype, shape, items = plain
    return np.fromiter(items, object, len(items)).astype(dtype).reshape(shape)


def _pairs(value: dict[Any, Any]) -> list[tuple[Any, Any]]:
    return list(value.items())


# The names are part of the format. The first five are for values that their type's usual form cannot hold.
STAND_INS = {
    "pairs": StandIn(dict, _pairs, dict),
    "items": StandIn(tuple, list, tuple),
    "long": StandIn(int, hex, lambda digits: int(digits, 16)),
    "surrogates": StandIn(
        str,
        lambda text: text.encode(errors="surrogatepass"),
        lambda data: data.decode(errors="surrogatepass"),
    ),
    "object array": StandIn(np.ndarray, _plain_array, _restore_array),
    "ordered dict": StandIn(OrderedDict, _pairs, OrderedDict),
    "set": StandIn(set, list, set),
    "frozenset": StandIn(frozenset, list, frozenset),
    "bytearray": StandIn(bytearray, bytes, bytearray),
    "numpy str": StandIn(np.str_, str, np.str_),
    "numpy bytes": StandIn(np.bytes_, bytes, np.bytes_),
    "path": StandIn(PosixPath, str, PosixPath),
    "decimal": StandIn(Decimal, str, Decimal),
    "date": StandIn(dt.date, dt.date.toordinal, dt.date.fromordinal),
    "time": _clock(dt.time),
    "datetime": _clock(dt.datetime),
    "timedelta": StandIn(
        dt.timedelta, lambda span: (span.days, span.seconds, span.microseconds), lambda p: dt.timedelta(*p)
    ),
}
