"""Which shapes of `tokenizer.json` allow a faster engine. Any other shape is left to the library."""

from typing import Any

from meshfeed.text.tokenizers import patterns

SPELL_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_PREPEND_SPACE = {"type": "Prepend", "prepend": "▁"}
_WITHIN_WORDS = {"BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "Precompiled", "StripAccents"}


def steps(spec: dict[str, Any], component: str) -> list[dict[str, Any]]:
    """The `normalizer` or the `pre_tokenizer` as a flat list."""
    step = spec.get(component)
    if step and step.get("type") == "Sequence":
        members = step.get("normalizers") or step.get("pretokenizers") or []
        return [inner for member in members for inner in steps({component: member}, component)]
    return [{"type": None} | step] if step else []


def byte_level_rules(spec: dict[str, Any]) -> patterns.Rules | None:
    """How the tokenizer splits text, if it is plain byte-level BPE with a well-known pattern."""
    model = spec["model"]
    splits: list[Any] = []
    is_byte_level = model.get("byte_level")
    for step in steps(spec, "pre_tokenizer"):
        if step["type"] == "ByteLevel" and not step.get("add_prefix_space", True) and not is_byte_level:
            is_byte_level = True
            splits += [patterns.GPT2] if step.get("use_regex", True) else []
        elif step["type"] == "Split" and step.get("behavior", "Isolated") == "Isolated":
            regex = None if step.get("invert") else step["pattern"].get("Regex")
            splits.append(regex["pattern"] if isinstance(regex, dict) else regex)
        else:
            splits.append("digits" if step.get("individual_digits") else None)
    rewrites = {step["type"] for step in steps(spec, "normalizer")} - {"NFC"} or spec.get("piece_normalizer")
    if not is_byte_level or not model.get("merges") or _has_affixes(model) or rewrites:
        return None
    if splits == ["digits", patterns.GPT2]:
        return patterns.Rules(patterns.LIKE_GPT2, digits=1)
    # Hugging Face's regex engine reads the `{1,3}+` of this pattern in another way than tiktoken's.
    return patterns.RULES.get(splits[0]) if len(splits) == 1 and splits != [patterns.CL100K] else None


def drops_whitespace(spec: dict[str, Any]) -> bool:
    """Whether the tokenizer starts by cutting at whitespace, as BERT's and T5's do."""
    first, *others = steps(spec, "pre_tokenizer") or [{"type": None}]
    return (
        first["type"] in ("BertPreTokenizer", "Whitespace", "WhitespaceSplit")
        and all(step.get("prepend_scheme") != "first" for step in others)
        and all(step["type"] in _WITHIN_WORDS for step in steps(spec, "normalizer"))
    )


def space_prefix(spec: dict[str, Any]) -> str | None:
    """For BPE over a whole text that spells each space `▁`: when it puts one in front."""
    model, normalizers, splits = spec["model"], steps(spec, "normalizer"), steps(spec, "pre_tokenizer")
    if (
        not model.get("merges")
        or "▁" not in model["vocab"]
        or model.get("ignore_merges")
        or _has_affixes(model)
    ):
        return None
    if normalizers in ([SPELL_SPACES], [_PREPEND_SPACE, SPELL_SPACES]):
        if all(step.get("pattern") == {"String": " "} and not step.get("invert") for step in splits):
            return "always" if len(normalizers) == 2 else "never"
    elif not normalizers and [(s.get("replacement"), s.get("split")) for s in splits] == [("▁", False)]:
        return "never" if splits[0].get("prepend_scheme") == "never" else "if_missing"
    return None


def _has_affixes(model: dict[str, Any]) -> bool:
    return bool(model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"))
