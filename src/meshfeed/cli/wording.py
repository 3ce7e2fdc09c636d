"""Values and rows of a report in words, for both the terminal and the page."""

import json
import math
from collections.abc import Mapping
from typing import Any

LISTED_VALUES = 12


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:,.1f} {'KMGT'[power - 1]}iB" if power else counted(nbytes, "byte")


def shortened(text: str, most: int | None) -> str:
    """The start and the end of a long text."""
    if most is None or len(text) <= most + 30:
        return text
    return f"{text[: most * 3 // 4]} … {len(text) - most:,} more characters … {text[-most // 4 :]}"


def value_text(facts: Mapping[str, Any]) -> str:
    """One leaf, from what `insight.values.describe` says of it."""
    value = facts.get("value")
    if "length" in facts:
        return f"{size(facts['length'])}: {value}"
    if "shape" not in facts:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    words = [f"{facts['type']}{facts['shape']}"]
    if value is not None:
        more = [] if len(value) <= LISTED_VALUES else ["…"]
        words += [
            f"{item:.6g}" if isinstance(item, float) else str(item) for item in value[:LISTED_VALUES]
        ] + more
    if "min" in facts and (value is None or len(value) > LISTED_VALUES):
        words.append(f"(from {facts['min']:.10g} to {facts['max']:.10g})")
    if facts.get("not_finite"):
        words.append(f"({facts['not_finite']:,} NaN or infinite)")
    return " ".join(words)


def batch_heading(batch: Mapping[str, Any]) -> str:
    rows = " x ".join(map(str, batch["shape"])) + " rows" if math.prod(batch["shape"]) > 1 else "one row"
    padding = f", {batch['padding_rows']} of them padding" if batch["padding_rows"] else ""
    return f"Step {batch['step']:,}: {rows}{padding}"


def segment_heading(row: Mapping[str, Any], segment: Mapping[str, Any]) -> str:
    number = segment["segment"]
    records = [source["record"] for source in row["sources"] if source["segment"] == number]
    loss = "" if segment["in_loss"] is None else f", {segment['in_loss']:,} in the loss"
    extent = counted(segment["tokens"], "token") + loss
    return f"segment {number}: {'; '.join(records)} ({extent})" if records else extent


def row_sources(row: Mapping[str, Any]) -> list[str]:
    """The sources that no segment's heading names."""
    headed = {segment["segment"] for text in row["text"] for segment in text["segments"]}
    return [
        source["record"] if source["segment"] is None else f"segment {source['segment']}: {source['record']}"
        for source in row["sources"]
        if source["segment"] not in headed
    ]


def other_fields(row: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that the row's decoded text does not already show."""
    shown = {name for text in row["text"] for name in text["conveys"]}
    real = {"row_mask"} if row["fields"].get("row_mask", {}).get("value") is True else set()
    return {name: facts for name, facts in row["fields"].items() if name not in shown | real}


def text_heading(text: Mapping[str, Any]) -> str:
    padding = f", with {counted(text['padding'], 'token')} of padding" if text["padding"] else ""
    return " and ".join(text["fields"]) + padding
