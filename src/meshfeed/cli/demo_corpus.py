"""The demo's data: made-up sentences in Parquet files, and a tokenizer for them."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import sentencepiece

VOCABULARY = 128

_GRAMMAR = [
    ["the", "a", "every", "that"],
    ["quick", "sleepy", "green", "careful", "hungry", "ancient"],
    ["otter", "robot", "sailor", "gardener", "falcon", "librarian"],
    ["carries", "paints", "follows", "repairs", "counts", "hides"],
    ["some", "two", "many", "no"],
    ["lanterns.", "bridges.", "apples.", "letters.", "clocks.", "boats."],
]


def write_corpus(folder: Path) -> int:
    """Write documents of one to five made-up sentences and a tokenizer for them; return how many."""
    rng = np.random.default_rng(0)
    texts = [
        " ".join(words[rng.integers(len(words))] for words in _GRAMMAR * rng.integers(1, 6))
        for _ in range(4000)
    ]
    for part in range(2):
        pq.write_table(
            pa.table({"text": texts[part::2]}), folder / f"part-{part}.parquet", row_group_size=500
        )
    with (folder / "tokenizer.model").open("wb") as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=model,
            model_type="bpe",
            vocab_size=VOCABULARY,
            minloglevel=2,
        )
    return len(texts)
