"""Train a diffusion model (rectified flow) on precomputed latents, with noise that survives a resume.

    python examples/diffusion.py 'latents/*.npy' runs/diffusion

Each row is one latent of shape [height, width, channels]. Stop the run at any moment: the same command
continues it, with the batches and the noise that an uninterrupted run would have had.
"""

import argparse
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax.training import train_state
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import meshfeed as mf


class Denoiser(nn.Module):
    width: int

    @nn.compact
    def __call__(self, noisy, time):
        condition = nn.Dense(self.width)(jnp.sin(time * 2.0 ** jnp.arange(8)))
        x = nn.Conv(self.width, (3, 3))(noisy)
        for _ in range(2):
            x += nn.Conv(self.width, (3, 3))(nn.silu(nn.LayerNorm()(x) + condition))
        return nn.Conv(noisy.shape[-1], (3, 3), kernel_init=nn.initializers.zeros)(x)


class TrainState(train_state.TrainState):
    key: jax.Array


@jax.jit
def train_step(state, latents):
    # The noise depends on the saved key and step alone, not on how often this process has drawn any.
    noise_key, time_key = jax.random.split(jax.random.fold_in(state.key, state.step))
    noise = jax.random.normal(noise_key, latents.shape)
    time = jax.random.uniform(time_key, (len(latents), 1, 1, 1))

    def loss_of(params):
        velocity = state.apply_fn(params, (1 - time) * latents + time * noise, time)
        return jnp.mean((velocity - (noise - latents)) ** 2)

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads), loss


def main(args):
    mesh = Mesh(np.array(jax.devices()), ("data",))
    latents = mf.read(args.data, columns=[args.field]).shuffle(seed=args.seed).repeat()
    loader = mf.Loader(latents.batch(args.batch_size), NamedSharding(mesh, P("data")))

    def init_fn():
        model = Denoiser(args.width)
        params_key, key = jax.random.split(jax.random.key(args.seed))
        latent = jnp.zeros((1, *loader.spec[args.field].shape[1:]))
        params = model.init(params_key, latent, jnp.zeros((1, 1, 1, 1)))
        return TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(1e-3), key=key)

    folder = args.checkpoints if "://" in args.checkpoints else Path(args.checkpoints).resolve()
    options = ocp.CheckpointManagerOptions(max_to_keep=2)
    with iter(loader) as batches, ocp.CheckpointManager(folder, options=options) as manager:
        state = mf.init_state(init_fn, mesh, rules=[], restore_from=folder, batches=batches)
        for step in range(int(state.step) + 1, args.steps + 1):
            state, loss = train_step(state, next(batches)[args.field])
            if step % args.save_every == 0 or step == args.steps:
                items = {"state": ocp.args.StandardSave(state), "batches": mf.checkpoint.Save(batches)}
                manager.save(step, args=ocp.args.Composite(**items))
                print(f"step {step}: loss {loss:.7f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("checkpoints")
    parser.add_argument("--field", default="array", help="the field with the latent; .npy files give `array`")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    main(parser.parse_args())
