"""A row's token ids as text, cut into segments and into runs that the loss counts or leaves out."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from meshfeed.core.step import Step

Decode = Callable[[list[int]], str]

_USUAL_FIELDS = ("tokens", "inputs", "targets", "input_ids")
_CONTEXT = 8  # tokens decoded before a run, since a tokenizer drops the space that starts a text


def token_fields(root: Step, tokenizer: str | None, extra: Sequence[str]) -> dict[str, Decode | None]:
    """The fields that hold token ids at the end of a pipeline, each with its decoder if one is known."""
    known: dict[str, Decode | None] = {}
    for step in root.walk():
        action: Any = getattr(step, "action", None)
        if step.name in ("tokenize", "chat"):
            known[getattr(action, "into", "tokens")] = action.decode
        elif step.name == "rename":
            known |= {
                new: known.get(old)
                for old, new in action.new_names.items()
                if old in (*known, *_USUAL_FIELDS)
            }
    default = known.get("tokens") or next(filter(None, known.values()), None)
    fields = {name: known.get(name) or default for name in (*_USUAL_FIELDS, *known, *extra)}
    if tokenizer is None:
        return fields
    from meshfeed.text.tokenizers.load import load

    return dict.fromkeys(fields, load(tokenizer).tokenizer.decode)


def passages(row: Mapping[str, Any], decoders: Mapping[str, Decode | None]) -> list[dict[str, Any]]:
    """One entry for each token field. `inputs` and `targets` that lie one token apart share an entry."""
    names = [name for name, value in row.items() if name in decoders and _is_sequence(value, "iu")]
    segments = {name: _segments(row, name) for name in names}
    shifted = {"inputs", "targets"} <= segments.keys() and _are_shifted(row, segments)
    entries = []
    for name in names:
        if shifted and name == "inputs":
            continue
        ids, merged = row[name], shifted and name == "targets"
        # With separate inputs and targets, the mask is that of the targets.
        mask = None if name == "inputs" and "targets" in names else _aligned(row, name, "loss_mask")
        counted = np.ones(len(ids), bool) if mask is None else mask != 0
        shown = []
        for number, places in segments[name].items():
            tokens, loss = ids[places], counted[places]
            facts = {
                "segment": number,
                "tokens": len(tokens),
                "in_loss": None if mask is None else int(loss.sum()),
            }
            if merged:  # the first input is no target
                tokens, loss = np.append(row["inputs"][places[0]], tokens), np.append(False, loss)
            shown.append(facts | {"runs": _runs(tokens, loss, decoders[name])})
        padding = len(ids) - sum(map(len, segments[name].values()))
        entries.append(
            {"fields": ["inputs", name] if merged else [name], "segments": shown, "padding": padding}
        )
    return entries


def _is_sequence(value: Any, kinds: str) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in kinds


def _aligned(row: Mapping[str, Any], name: str, *candidates: str) -> np.ndarray | None:
    values = (row[other] for other in candidates if _is_sequence(row.get(other), "biuf"))
    return next((value for value in values if len(value) == len(row[name])), None)


def _segments(row: Mapping[str, Any], name: str) -> dict[int, np.ndarray]:
    """The places of each segment's tokens. Padding is in none."""
    marks = _aligned(row, name, f"{name}_segment_ids", "segment_ids", f"{name}_segmentation", f"{name}_mask")
    marks = np.ones(len(row[name]), int) if marks is None else marks.astype(int)
    return {number: np.flatnonzero(marks == number) for number in np.unique(marks[marks > 0]).tolist()}


def _are_shifted(row: Mapping[str, Any], segments: Mapping[str, dict[int, np.ndarray]]) -> bool:
    inputs, targets = segments["inputs"], segments["targets"]
    return inputs.keys() == targets.keys() and all(
        np.array_equal(at, targets[number]) and np.array_equal(row["inputs"][at[1:]], row["targets"][at[:-1]])
        for number, at in inputs.items()
    )


def _runs(ids: np.ndarray, loss: np.ndarray, decode: Decode | None) -> list[dict[str, Any]]:
    unknown = np.isin(ids, _unknown(np.unique(ids).tolist(), decode) if decode else [])
    bounds = [0, *(np.flatnonzero(np.diff(2 * unknown + loss)) + 1).tolist(), len(ids)]
    runs = []
    for start, stop in pairwise(bounds):
        run, context = ids[start:stop].tolist(), slice(max(0, start - _CONTEXT), start)
        if decode is None:
            text = " " * bool(start) + " ".join(map(str, run))
        elif unknown[start]:
            text = "".join(f"<unknown id {token}>" for token in run)
        else:
            before = ids[context][~unknown[context]].tolist()
            text = decode(before + run)
            text = text[len(os.path.commonprefix([decode(before), text])) :]  # noqa: RUF071 (no paths)
        runs.append({"text": text, "loss": bool(loss[start])})
    return runs


def _unknown(ids: list[int], decode: Decode) -> list[int]:
    """The ids outside the vocabulary. Some libraries raise on them, and others leave them out."""
    texts: dict[int, str] = {}
    for token in ids:
        with contextlib.suppress(Exception):
            texts[token] = decode([token])
    # A lone space can decode to nothing too, but not after another token.
    word = next(([token] for token, text in texts.items() if text), [])
    return [t for t in ids if t not in texts or not (texts[t] or decode([*word, t]) != decode(word))]
