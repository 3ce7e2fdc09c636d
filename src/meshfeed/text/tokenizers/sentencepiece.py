"""SentencePiece `.model` files."""

import hashlib
import itertools

import numpy as np
import sentencepiece

from meshfeed.core.columns import Ragged, Text, offsets_of
from meshfeed.text.tokenizers.base import Engine, Tokenizer


class SentencePiece(Tokenizer):
    def __init__(self, definition: bytes) -> None:
        super().__init__(definition)
        self._library = library = sentencepiece.SentencePieceProcessor(model_proto=definition)
        self.fingerprint = hashlib.blake2b(definition, digest_size=8).hexdigest()
        self.size = library.get_piece_size()
        ids = list(range(self.size))
        self.special = {
            library.id_to_piece(id): id for id in itertools.compress(ids, library.is_control(ids))
        }
        self.bos_id, self.eos_id = (id if id >= 0 else None for id in (library.bos_id(), library.eos_id()))

    def encode_with_library(self, texts: Text) -> Ragged:
        rows = self._library.encode(texts.rows(), return_type="numpy", num_threads=1)
        offsets = offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))
        return Ragged.from_offsets(np.concatenate([np.empty(0, np.int32), *rows]), offsets)

    def decode(self, ids: list[int]) -> str:
        names = {id: name for name, id in self.special.items()}
        runs = itertools.groupby(ids, names.get)
        return "".join(
            name * len(list(run)) if name else self._library.decode(list(run)) for name, run in runs
        )

    def build_engine(self) -> Engine | None:
        return None
