"""Train a transformer on packed text, with FSDP, gradient accumulation and resume.

    python examples/language_model.py 'corpus/*.parquet' runs/lm

The files' rows need a `text` field. Stop the run at any moment: the same command continues it. On a cluster,
start it on every host with `--distributed` and a folder that all share. The number of hosts may change.
"""

import argparse
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import meshfeed as mf

RULES = [("embed", "fsdp")]  # split each weight's `embed` dimension over the mesh's `fsdp` axis
HEADS = 4


def named(*axes):
    return nn.with_logical_partitioning(nn.initializers.normal(0.02), axes)


def dense(width, *axes):
    return nn.Dense(width, use_bias=False, kernel_init=named(*axes))


class Transformer(nn.Module):
    vocabulary: int
    length: int
    width: int
    layers: int

    @nn.compact
    def __call__(self, inputs, positions, segment_ids):
        # A row holds several documents. Each attends to itself alone, and counts positions from 0.
        mask = nn.make_attention_mask(segment_ids, segment_ids, jnp.equal, dtype=bool)
        tokens = nn.Embed(self.vocabulary, self.width, embedding_init=named("vocab", "embed"))
        places = nn.Embed(self.length, self.width, embedding_init=named("length", "embed"))
        x = tokens(inputs) + places(positions)
        for _ in range(self.layers):
            heads = dense(3 * self.width, "embed", "heads")(nn.RMSNorm()(x))
            query, key, value = jnp.split(heads.reshape(*inputs.shape, HEADS, -1), 3, axis=-1)
            attended = jax.nn.dot_product_attention(query, key, value, mask=mask, is_causal=True)
            x += dense(self.width, "heads", "embed")(attended.reshape(x.shape))
            hidden = nn.gelu(dense(4 * self.width, "embed", "mlp")(nn.RMSNorm()(x)))
            x += dense(self.width, "mlp", "embed")(hidden)
        return tokens.attend(nn.RMSNorm()(x))


def train_step(state, batch):
    """One update from a stack of microbatches, in which every token weighs the same."""
    tokens = jnp.maximum(batch["loss_mask"].sum(), 1)

    def loss_of(params, micro):
        logits = state.apply_fn(params, micro["inputs"], micro["positions"], micro["segment_ids"])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, micro["targets"])
        return (losses * micro["loss_mask"]).sum() / tokens

    def accumulate(total, micro):
        return jax.tree.map(jnp.add, total, jax.value_and_grad(loss_of)(state.params, micro)), None

    (loss, grads), _ = jax.lax.scan(accumulate, (0.0, jax.tree.map(jnp.zeros_like, state.params)), batch)
    return state.apply_gradients(grads=grads), loss


def main(args):
    if args.distributed:
        jax.distributed.initialize()
    mesh = Mesh(np.array(jax.devices()), ("fsdp",))

    documents = mf.read(args.data, columns=["text"]).shuffle(seed=0).repeat()
    rows = documents.tokenize(args.tokenizer, eos=True).next_token().pack(args.length)
    loader = mf.Loader(rows.batch((args.microbatches, args.batch_size)), NamedSharding(mesh, P(None, "fsdp")))

    def init_fn():
        model = Transformer(args.vocabulary, args.length, args.width, args.layers)
        row = jnp.zeros((1, args.length), jnp.int32)
        params = model.init(jax.random.key(0), row, row, row)
        return TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(args.learning_rate))

    # Compiled before any weight exists. The new state is sharded like the old, whose memory it takes over.
    abstract = mf.abstract_state(init_fn, mesh, RULES)
    shardings = jax.tree.map(lambda array: array.sharding, abstract)
    jitted = jax.jit(train_step, out_shardings=(shardings, NamedSharding(mesh, P())), donate_argnums=0)
    compiled = jitted.lower(abstract, loader.spec).compile()

    folder = args.checkpoints if "://" in args.checkpoints else Path(args.checkpoints).resolve()
    options = ocp.CheckpointManagerOptions(max_to_keep=2)
    with iter(loader) as batches, ocp.CheckpointManager(folder, options=options) as manager:
        state = mf.init_state(init_fn, mesh, RULES, restore_from=folder, batches=batches)
        for step in range(int(state.step) + 1, args.steps + 1):
            state, loss = compiled(state, next(batches))
            if step % args.save_every == 0 or step == args.steps:
                items = {"state": ocp.args.StandardSave(state), "batches": mf.checkpoint.Save(batches)}
                manager.save(step, args=ocp.args.Composite(**items))
                if jax.process_index() == 0:
                    print(f"step {step}: loss {loss:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("checkpoints")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a hub name, a path or a URL")
    parser.add_argument("--vocabulary", type=int, default=50304, help="at least the tokenizer's size")
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=32, help="rows in a microbatch, over all hosts")
    parser.add_argument("--microbatches", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--distributed", action="store_true", help="call jax.distributed.initialize()")
    main(parser.parse_args())
