"""Train a flax model with optax, save over HTTP, restart everything, and go on bit for bit.

pip install ".[jax]" flax optax
python examples/resume_jax.py
"""

import argparse
from contextlib import suppress

import interruption

import treevault


def train(vault: treevault.Vault, run: str, until: int, options: argparse.Namespace) -> list[float]:
    import jax
    import jax.numpy as jnp
    import optax
    from flax import linen as nn
    from flax.training.train_state import TrainState

    model = nn.Sequential(
        [nn.Dense(64), nn.gelu, nn.Dropout(0.1, deterministic=False), nn.Dense(1)]
    )
    params = model.init(jax.random.key(0), jnp.ones((1, 4)))
    optimizer = optax.adamw(optax.cosine_decay_schedule(1e-2, options.steps))

    @jax.jit
    def step(state, key):
        key, data_key, dropout_key = jax.random.split(key, 3)
        x = jax.random.normal(data_key, (32, 4))

        def loss_of(params):
            guess = state.apply_fn(params, x, rngs={"dropout": dropout_key})
            return jnp.mean((guess[:, 0] - jnp.sin(x).sum(1)) ** 2)

        loss, grads = jax.value_and_grad(loss_of)(state.params)
        return state.apply_gradients(grads=grads), key, loss

    state, key = (
        TrainState.create(apply_fn=model.apply, params=params, tx=optimizer),
        jax.random.key(1),
    )
    with suppress(treevault.NotFound):  # The first start.
        state, key = vault.load(run, like=(state, key))  # The template supplies apply_fn and tx.

    losses = []
    while state.step < until:
        state, key, loss = step(state, key)
        losses.append(loss.item())
    vault.save(run, (state, key), step=state.step, metrics={"loss": losses[-1]})
    return losses


if __name__ == "__main__":
    interruption.main(train, argparse.ArgumentParser(description=__doc__))
