"""The demo's language model: one attention layer in plain JAX, trained with RMSProp."""

from typing import Any

import jax
import jax.numpy as jnp

WIDTH = 32
LEARNING_RATE = 0.005

Arrays = dict[str, jax.Array]


def init(vocabulary: int, length: int) -> tuple[Arrays, Arrays]:
    """The parameters, and the running mean of their squared gradients."""
    shapes = {
        "token": (vocabulary, WIDTH),
        "position": (length, WIDTH),
        "attention": (WIDTH, 3 * WIDTH),
        "output": (WIDTH, vocabulary),
    }
    params = {
        name: 0.1 * jax.random.normal(jax.random.key(seed), shape)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    return params, jax.tree.map(jnp.zeros_like, params)


def loss_of(params: Arrays, batch: Arrays) -> jax.Array:
    x = params["token"][batch["inputs"]] + params["position"][batch["positions"]]
    query, key, value = jnp.split((x @ params["attention"])[:, :, None], 3, axis=-1)
    segments = batch["segment_ids"]
    same_document = segments[:, None, :, None] == segments[:, None, None, :]
    x += jax.nn.dot_product_attention(query, key, value, mask=same_document, is_causal=True)[:, :, 0]
    log_probabilities = jax.nn.log_softmax(x @ params["output"])
    losses = -jnp.take_along_axis(log_probabilities, batch["targets"][..., None], axis=-1)[..., 0]
    return (losses * batch["loss_mask"]).sum() / batch["loss_mask"].sum()


def train_step(state: tuple[Arrays, Arrays], batch: Arrays) -> tuple[Any, jax.Array, jax.Array]:
    """The next state, the loss, and the number of tokens trained on."""
    params, squares = state
    loss, grads = jax.value_and_grad(loss_of)(params, batch)
    squares = jax.tree.map(lambda mean, grad: 0.9 * mean + 0.1 * grad**2, squares, grads)
    params = jax.tree.map(
        lambda param, grad, mean: param - LEARNING_RATE * grad / (jnp.sqrt(mean) + 1e-8),
        params,
        grads,
        squares,
    )
    return (params, squares), loss, batch["loss_mask"].sum()
