"""Train a small image classifier, then count every test image exactly once.

    python examples/image_classifier.py photos/train photos/test --classes 10

Each path is a folder with one subfolder a class, or any files whose rows have `image` and `label`.
"""

import argparse
from itertools import islice

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import meshfeed as mf


class Classifier(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, images):
        x = images / 127.5 - 1  # uint8 travels to the device; floats would be four times the bytes
        for features in (16, 32, 64):
            x = nn.relu(nn.Conv(features, (3, 3), strides=2)(x))
        return nn.Dense(self.classes)(x.mean(axis=(1, 2)))


@jax.jit
def train_step(state, batch):
    def loss_of(params):
        logits = state.apply_fn(params, batch["image"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads), loss


@jax.jit
def count_correct(state, batch):
    """Sums, not means: the last batch has fewer real rows, and `row_mask` marks them."""
    correct = state.apply_fn(state.params, batch["image"]).argmax(-1) == batch["label"]
    return jnp.array([(correct & batch["row_mask"]).sum(), batch["row_mask"].sum()])


def main(args):
    mesh = Mesh(np.array(jax.devices()), ("data",))
    sharding = NamedSharding(mesh, P("data"))

    train = mf.read(args.train).select("image", "label").shuffle(seed=0).repeat()
    train = train.decode_image(mf.image.random_resized_crop(args.size), mf.image.random_flip())
    test = mf.read(args.test).select("image", "label")
    test = test.decode_image(mf.image.resize(args.size), mf.image.center_crop(args.size))

    def init_fn():
        model = Classifier(args.classes)
        params = model.init(jax.random.key(0), jnp.zeros((1, args.size, args.size, 3)))
        return TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(3e-3))

    state = mf.init_state(init_fn, mesh, rules=[])  # no rules: every device holds the whole model
    for step, batch in enumerate(islice(mf.Loader(train.batch(args.batch_size), sharding), args.steps), 1):
        state, loss = train_step(state, batch)
        if step % 10 == 0:
            print(f"step {step}: loss {loss:.4f}")

    loader = mf.Loader(test.batch(args.batch_size, pad=True), sharding)
    correct, total = sum(np.asarray(count_correct(state, batch)) for batch in loader)
    print(f"{correct} of {total} test images are right: {correct / total:.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--classes", type=int, required=True)
    parser.add_argument("--size", type=int, default=64, help="the side of an image, in pixels")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--steps", type=int, default=1000)
    main(parser.parse_args())
