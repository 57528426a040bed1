"""Trees of JAX arrays, and the states of the libraries around JAX."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import linen, nnx
from flax.core import FrozenDict
from flax.training.train_state import TrainState

DENSE = linen.Dense(2)
APPLY = DENSE.apply
ADAM = optax.adam(0.1)


def params():
    return {"w": jnp.arange(6.0).reshape(2, 3), "b": jnp.ones(3)}


def stepped(optimizer):
    return {"opt": optimizer.update(params(), optimizer.init(params()), params())[1]}


def train_state():
    state = TrainState.create(apply_fn=APPLY, params=params(), tx=ADAM)
    return {"state": state.apply_gradients(grads=params())}


class Net(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.linear = nnx.Linear(2, 3, rngs=rngs)
        self.norm = nnx.BatchNorm(3, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)


EXACT = {
    "JAX dtypes": lambda: {
        name: jnp.arange(3).astype(name) for name in ("bool", "int32", "float32", "complex64")
    },
    "JAX bfloat16 and float8": lambda: {
        name: jnp.arange(3).astype(name) for name in ("bfloat16", "float8_e4m3fn")
    },
    "JAX int4": lambda: {"a": jnp.array([-8, 0, 7], jnp.int4)},
    "JAX weak types": lambda: {
        "weak": jnp.asarray(1.0),
        "strong": jnp.float32(1),
        "many": jnp.full(3, 2),
    },
    "JAX zero-size": lambda: {"a": jnp.zeros((0, 2))},
    "JAX float0": lambda: {"a": np.zeros((2, 3), jax.dtypes.float0)},
    "JAX typed keys": lambda: {
        "a": jax.random.key(1),
        "b": jax.random.split(jax.random.key(2, impl="rbg"), 3),
    },
    "JAX raw key": lambda: {"a": jax.random.PRNGKey(1)},
    "JAX values": lambda: {"a": jnp.bfloat16, "b": jax.P("x", None)},
    "three frameworks": lambda: {"jax": jnp.ones(2), "numpy": np.ones(2), "torch": torch.ones(2)},
    "optax adamw": lambda: stepped(
        optax.chain(optax.clip(1.0), optax.adamw(optax.linear_schedule(1, 0, 9)))
    ),
    "optax masked": lambda: stepped(optax.masked(optax.sgd(0.1, 0.9), {"w": True, "b": False})),
    "optax MultiSteps": lambda: stepped(
        optax.MultiSteps(optax.inject_hyperparams(optax.adam)(0.1), 2)
    ),
    "flax FrozenDict": lambda: {"p": FrozenDict({"z": {"w": jnp.ones(2)}, "a": jnp.zeros(1)})},
    "flax nnx.State": lambda: {"s": nnx.state(Net())},
    "equinox Linear": lambda: {"m": eqx.nn.Linear(2, 3, key=jax.random.key(0))},
}

WITH_FUNCTIONS = {
    "flax TrainState": train_state,
    "equinox MLP": lambda: {"m": eqx.nn.MLP(2, 2, 4, 1, jax.nn.gelu, key=jax.random.key(0))},
}
