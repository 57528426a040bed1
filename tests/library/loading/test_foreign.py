"""State that Orbax or flax stored fits its own template, and gives what their restore gives."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx, serialization, struct
from flax.training.train_state import TrainState

from tests.corpus import frameworks
from tests.corpus.classes import Config, Pair
from tests.corpus.compare import differences
from treevault import TreeMismatch

MASKED = optax.masked(optax.adamw(0.1), lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree))
TX = optax.MultiSteps(optax.chain(optax.clip(1.0), MASKED), 2)
CHAINED = optax.chain(optax.clip(1.0), optax.adamw(0.1))
INJECTED = optax.inject_hyperparams(optax.adam)(optax.linear_schedule(1, 0, 9))


@struct.dataclass
class Job:
    boxed: linen.Partitioned
    by_layer: dict
    losses: list
    name: str = struct.field(pytree_node=False)


class Deep(nnx.Module):
    def __init__(self):
        self.layers = nnx.List(
            [frameworks.Net(), nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0))]
        )
        self.off = nnx.Dropout(0.5)


def varied(tree, offset):
    """Give each array values of its own."""
    numbers = iter(range(offset, offset + 400))

    def fill(leaf):
        if not isinstance(leaf, jax.Array):
            return leaf
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.key(next(numbers))
        return jax.device_put(np.full(leaf.shape, next(numbers), leaf.dtype))

    return jax.tree.map(fill, tree)


def train_state(tx=TX):
    return TrainState.create(apply_fn=print, params=frameworks.params(), tx=tx)


def job():
    return Job(linen.Partitioned(jnp.ones(2), ("x",)), {0: jnp.ones(1), 10: jnp.ones(1)}, [], "a")


def optimizer():
    return nnx.Optimizer(Deep(), CHAINED, wrt=nnx.Param)


class Stack(eqx.Module):
    layers: list
    eps: float = 0.25


def stack():
    mlp = eqx.nn.MLP(2, 2, 2, 1, use_bias=False, key=jax.random.key(0))
    return Stack([mlp, jax.nn.relu, eqx.nn.Dropout(0.3)])


def equinox_job():
    return {"model": stack(), "opt": optax.adam(0.1).init(eqx.filter(stack(), eqx.is_array))}


def arrays(tree):
    return eqx.filter(tree, eqx.is_array)


def as_is(tree):
    return tree


def pure(model):
    return nnx.to_pure_dict(nnx.state(model))


ORBAX = {
    "linen": (train_state, as_is),
    "nnx optimizer": (optimizer, nnx.state),
    "nnx model": (Deep, nnx.state),
    "equinox": (equinox_job, arrays),
    "injected": (lambda: train_state(INJECTED), as_is),
    "struct": (job, as_is),
    "nnx pure dict": (Deep, pure),
    "nnx module": (frameworks.Net, as_is),
}
"""How to make the state, and what a program gives Orbax of it."""


def same(expected, actual):
    assert jax.tree.structure(expected) == jax.tree.structure(actual)
    assert differences(jax.tree.leaves(expected), jax.tree.leaves(actual)) == []


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (n > 3)) for n, name in enumerate(ORBAX)]
)
def test_an_orbax_import_loads_as_orbax_restores_it(local, tmp_path, name):
    import orbax.checkpoint as ocp

    make, stored = ORBAX[name]
    saved, fresh = varied(make(), 1), varied(make(), 200)
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(tmp_path / "orbax", stored(saved))
        orbax.wait_until_finished()
        restored = orbax.restore(tmp_path / "orbax", stored(fresh))
    local.import_file(tmp_path / "orbax", "run")
    same(restored, local.load("run", like=stored(fresh)))
    same(restored, local.load("run", like=eqx.filter_eval_shape(lambda: stored(fresh))))
    same(saved, local.load("run", into=fresh))


@pytest.mark.parametrize("make", [train_state, job])
def test_a_msgpack_import_loads_as_flax_restores_it(local, tmp_path, make):
    data = serialization.to_bytes(varied(make(), 1))
    (tmp_path / "state.msgpack").write_bytes(data)
    local.import_file(tmp_path / "state.msgpack", "run")
    restored = serialization.from_bytes(make(), data)
    on_device = jax.tree.map(lambda x: jnp.asarray(x) if type(x) is np.ndarray else x, restored)
    same(on_device, local.load("run", like=make()))


def test_variables_load_with_or_without_their_level(local):
    state = nnx.state(varied(Deep(), 1))
    boxed = jax.tree.map(lambda x: {"raw_value": x}, nnx.to_pure_dict(state))
    for saved in (boxed, nnx.to_pure_dict(state)):
        local.save("run", saved)
        same(state, local.load("run", like=nnx.state(Deep())))
        same(nnx.to_pure_dict(state), local.load("run", like=pure(Deep())))


def test_a_list_fits_a_namedtuple_and_numbered_items_fit_a_list(local):
    local.save("run", {"pair": [1, 2], "losses": {"1": 0.25, "0": 0.5}})
    loaded = local.load("run", like={"pair": Pair(0, 0), "losses": []})
    assert differences({"pair": Pair(1, 2), "losses": [0.5, 0.25]}, loaded) == []


ONE = np.ones(1)


@pytest.mark.parametrize(
    ("saved", "template"),
    [
        (None, {}),
        (None, []),
        (None, ()),
        (None, ONE),
        (None, optax.TraceState(ONE)),
        ({"0": ONE, 0: ONE}, {0: ONE}),
        ({"00": ONE}, {0: ONE}),
        ({"value": ONE, "other": ONE}, ONE),
        ({"values": ONE}, nnx.Param(ONE)),
        ([1], Pair(1, 2)),
        ({"first": 1}, Pair(1, None)),
        ({}, Config(1)),
        ({"step": 0, "opt_state": None}, TrainState(0, print, {"w": ONE}, None, None)),
        ({"layers": [None], "eps": None}, Stack([ONE])),
    ],
)
def test_what_differs_in_its_values_still_does_not_fit(local, saved, template):
    local.save("run", [saved, ONE])
    with pytest.raises(TreeMismatch):
        local.load("run", like=[template, ONE])
