"""`tokenizer.json`, under `tokenizers` 0.2x and 1.x."""

import json
import os
from typing import Any

import numpy as np
import tokenizers

from meshfeed.core.columns import Ragged, Text
from meshfeed.core.hashing import digest
from meshfeed.text.tokenizers.base import Engine, Tokenizer, as_ids, as_text

# Its ids stand for the normalizer and the pre-tokenizer, whose JSON differs between library versions.
FINGERPRINT_TEXT = "It's  Héllo, WORLD!\n\n\t12345 ﬁne e\u0301 camelCase 你好 Мир "
UNMATCHABLE = "\U0010fffe\x00\U0010ffff"


class HuggingFace(Tokenizer):
    def __init__(self, definition: bytes) -> None:
        super().__init__(definition)
        self.spec = spec = json.loads(definition)
        model, added = spec["model"], spec.get("added_tokens") or []
        if is_unigram := isinstance(model["vocab"], list):
            self.vocab = {piece: id for id, (piece, _) in enumerate(model["vocab"])}
        else:
            self.vocab = model["vocab"]
        self.merges = [m.split(" ") if isinstance(m, str) else m for m in model.get("merges", ())]
        self.special = {token["content"]: token["id"] for token in added if token["special"]}
        self.added = [token for token in added if not token["special"]]
        names = self.vocab | {token["content"]: token["id"] for token in added}
        self.size = max(names.values()) + 1

        self._decoder = self._encoder = _compile(definition.decode())
        if model.get("dropout") or is_unigram or model.get("type") == "WordLevel":
            self._encoder = _compile(json.dumps(_for_plain_text(spec, self.special)))
        self.fingerprint = digest(
            "\0".join(sorted(names, key=names.__getitem__)),
            "\0".join(map(" ".join, self.merges)),
            np.array([score for _, score in model["vocab"]] if is_unigram else [], "<f4").tobytes().hex(),
            sorted(self.special),
            self.encode_with_library(as_text([FINGERPRINT_TEXT])).values.tolist(),
        )

    def encode_with_library(self, texts: Text) -> Ragged:
        if hasattr(self._encoder, "encode_batch_fast"):
            encodings = self._encoder.encode_batch_fast(texts.rows(), add_special_tokens=False)
        else:
            encodings = self._encoder.encode_batch(
                texts.rows(),
                add_special_tokens=False,
                encode_special_tokens=True,
                padding=None,
                truncation=None,
            )
        return as_ids([encoding.ids for encoding in encodings])

    def decode(self, ids: list[int]) -> str:
        return self._decoder.decode(ids, skip_special_tokens=False)

    def build_engine(self) -> Engine | None:
        return None


def _compile(definition: str) -> Any:
    """The library's tokenizer, on one thread: the loader already runs a block on each core."""
    library: Any = tokenizers
    tokenizer = library.Tokenizer.from_str(definition)
    if hasattr(tokenizer, "compile"):
        library.set_max_threads(1)
        return tokenizer.compile()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True
    return tokenizer


def _for_plain_text(spec: dict[str, Any], special: dict[str, int]) -> dict[str, Any]:
    """The tokenizer without dropout, and with control tokens that its model cannot find in text.

    Unigram and word-level models list them as ordinary pieces, which they match even with parsing off.
    """
    model = dict(spec["model"])
    if "merges" in model:
        return spec | {"model": model | {"dropout": None}}
    hidden = {name: UNMATCHABLE + name for name in special if name != model.get("unk_token")}
    if isinstance(model["vocab"], list):
        model["vocab"] = [[hidden.get(piece, piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {hidden.get(word, word): id for word, id in model["vocab"].items()}
    added = [t | {"content": hidden.get(t["content"], t["content"])} for t in spec.get("added_tokens") or []]
    return spec | {"model": model, "added_tokens": added}
