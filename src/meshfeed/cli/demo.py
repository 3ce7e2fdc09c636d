"""`meshfeed demo`: from a small corpus to a trained model, with a stop and a resume, and no download."""

import json
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import meshfeed as mf

DEVICES = 8
BATCH_SIZE = 16
LENGTH = 64
VOCABULARY = 128
STEPS = 120
REPORT_EVERY = 20

_GRAMMAR = [
    ["the", "a", "every", "that"],
    ["quick", "sleepy", "green", "careful", "hungry", "ancient"],
    ["otter", "robot", "sailor", "gardener", "falcon", "librarian"],
    ["carries", "paints", "follows", "repairs", "counts", "hides"],
    ["some", "two", "many", "no"],
    ["lanterns.", "bridges.", "apples.", "letters.", "clocks.", "boats."],
]


def demo() -> None:
    """Train a tiny language model on 8 CPU devices from a packed loader, stop, and resume."""
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    from meshfeed.cli import demo_model

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    mesh = Mesh(np.array(jax.devices()), ("data",))

    with tempfile.TemporaryDirectory(prefix="meshfeed-demo-") as name:
        folder = Path(name)
        print(f"Wrote {_write_corpus(folder):,} documents to Parquet, and trained a tokenizer on them.")

        def make_loader() -> Any:
            documents = mf.read(folder / "*.parquet").shuffle(seed=0).repeat()
            rows = documents.tokenize(folder / "tokenizer.model", eos=True).next_token().pack(LENGTH)
            return mf.Loader(rows.batch(BATCH_SIZE), NamedSharding(mesh, PartitionSpec("data")))

        loader = make_loader()
        print(
            f"Each batch is {BATCH_SIZE} packed rows of {LENGTH} tokens, split over {DEVICES} CPU devices.\n"
        )
        state = mf.init_state(lambda: demo_model.init(VOCABULARY, LENGTH), mesh, [])
        step = jax.jit(demo_model.train_step).lower(state, loader.spec).compile()

        with iter(loader) as batches:
            state = _train(step, state, batches, range(1, STEPS // 2 + 1))
            saved = json.dumps(batches.get_state(all_hosts=True))
            expected = next(batches)
        print(f"\nStopped. The loader's state is {len(saved):,} bytes of JSON.")

        with iter(make_loader()) as batches:
            batches.set_state(json.loads(saved))
            if not jax.tree.all(jax.tree.map(np.array_equal, next(batches), expected)):
                raise RuntimeError("The resumed loader gave another batch. Please report this as a bug.")
            print("Resumed in a new loader: its next batch is the one the first would have given.\n")
            batches.set_state(json.loads(saved))
            _train(step, state, batches, range(STEPS // 2 + 1, STEPS + 1))


def _train(step: Callable[..., Any], state: Any, batches: Any, numbers: range) -> Any:
    started, tokens = time.perf_counter(), 0
    for number, batch in zip(numbers, islice(batches, len(numbers)), strict=True):
        state, loss, count = step(state, batch)
        tokens += int(count)
        if number == 1 or number % REPORT_EVERY == 0:
            rate = tokens / (time.perf_counter() - started)
            print(f"step {number:3}   loss {float(loss):.3f}   {rate:9,.0f} tokens a second", flush=True)
            started, tokens = time.perf_counter(), 0
    return state


def _write_corpus(folder: Path) -> int:
    """Write documents of one to five made-up sentences and a tokenizer for them; return how many."""
    import pyarrow as pa
    import pyarrow.parquet as pq
    import sentencepiece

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
