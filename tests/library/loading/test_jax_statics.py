"""Static values stay the template's, shardings are honoured, and nnx's three spellings fit."""

import dataclasses
import itertools
import random

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx, struct
from flax.core import freeze
from jax.sharding import AxisType, NamedSharding

import treevault
from tests.corpus.compare import differences
from tests.library.loading.test_foreign import same, varied


class Struct(struct.PyTreeNode):
    data: object
    setting: object = struct.field(pytree_node=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Registered:
    data: object
    setting: object = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass
class ByPosition:
    data: object
    setting: object

    def tree_flatten(self):
        return (self.data,), self.setting

    @classmethod
    def tree_unflatten(cls, setting, children):
        return cls(*children, setting)


@jax.tree_util.register_pytree_with_keys_class
class ByKey:
    def __init__(self, data, setting):
        self.data, self.setting = data, setting

    def tree_flatten_with_keys(self):
        return [(jax.tree_util.GetAttrKey("data"), self.data)], self.setting

    @classmethod
    def tree_unflatten(cls, setting, children):
        return cls(*children, setting)


class Equinox(eqx.Module):
    data: object
    setting: object = eqx.field(static=True)


class Module(nnx.Module):
    def __init__(self, data, setting):
        self.data, self.setting = nnx.data(data), nnx.static(setting)


class Config:
    pass


@dataclasses.dataclass(eq=False)
class Cyclic:
    def __post_init__(self):
        self.parents = [self, self]


NODES = [Struct, Registered, ByPosition, ByKey, Equinox, Module]


def mesh_of(shape, names, kind=AxisType.Auto):
    return jax.make_mesh(shape, names, axis_types=(kind,) * len(shape))


@pytest.mark.parametrize("how", ["like", "into"])
@pytest.mark.parametrize("node", NODES)
def test_a_static_value_stays_the_templates_and_the_difference_is_logged(local, caplog, node, how):
    local.save("run", {"ema": node(jnp.ones(2), 0.9)})
    local.load("run", **{how: {"ema": node(jnp.zeros(2), 0.9)}})
    assert not caplog.messages
    loaded = local.load("run", **{how: {"ema": node(jnp.zeros(2), 0.999)}})["ema"]
    assert (loaded.data.tolist(), loaded.setting) == ([1, 1], 0.999)
    [message] = caplog.messages
    assert all(part in message for part in ("static", "['ema']", "0.9", "0.999"))


@pytest.mark.parametrize("node", NODES)
def test_a_static_value_that_cannot_be_stored_is_left_for_the_template(local, node):
    for setting in (Config(), (1, Config()), NamedSharding(mesh_of((2,), ("x",)), jax.P("x"))):
        local.save("run", node(jnp.ones(2), setting))
        loaded = local.load("run", like=node(jnp.zeros(2), setting))
        assert loaded.data.tolist() == [1, 1] and loaded.setting is setting
        with pytest.raises(treevault.UnknownType, match="static value that was not saved"):
            local.load("run")
    local.save("run", node(jnp.ones(2), Cyclic()))
    assert local.load("run", like=node(jnp.zeros(2), Cyclic())).data.tolist() == [1, 1]
    with pytest.raises(treevault.Unsupported, match=r"\.data"):
        local.save("run", node(Config(), 1))


@pytest.mark.parametrize("node", [Struct, Registered, ByPosition, Equinox])
def test_a_checkpoint_says_which_fields_are_static(local, node):
    [description] = local.inspect(local.save("run", node(1, 2)).ref).content.types.values()
    assert description.static == ("setting",)


def test_a_static_field_that_holds_arrays_is_loaded(local):
    config = Config()
    local.save("run", Struct(1, {"frozen": jnp.ones(2), "config": config}))
    loaded = local.load("run", like=Struct(0, {"frozen": jnp.zeros(2), "config": config}))
    assert loaded.setting["frozen"].tolist() == [1, 1] and loaded.setting["config"] is config


def test_partitioned_weights_keep_the_templates_names_and_fit_unboxed_ones(local):
    local.save("run", {"k": linen.Partitioned(jnp.ones((2, 2)), ("fsdp", None))})
    like = {"k": linen.Partitioned(jnp.zeros((2, 2)), ("data", "model"))}
    assert local.load("run", like=like)["k"].names == ("data", "model")
    assert local.load("run", like=linen.unbox(like))["k"].all()


def test_an_abstract_mesh_needs_its_devices(local):
    mesh = mesh_of((4,), ("x",), AxisType.Explicit)

    def initial():
        keys = jax.sharding.reshard(jax.random.split(jax.random.key(3), 4), jax.P("x"))
        return {"w": jnp.ones((8, 8), out_sharding=jax.P("x")), "key": keys}

    with jax.set_mesh(mesh):
        local.save("run", initial())
        like = jax.eval_shape(initial)
        loaded = local.load("run", like=like)
    assert loaded["w"].sharding.is_equivalent_to(NamedSharding(mesh, jax.P("x")), 2)
    assert loaded["key"].sharding.device_set == set(mesh.devices.flat)
    for other in (None, mesh_of((2,), ("x",)), mesh_of((4,), ("y",))):
        with jax.set_mesh(other), pytest.raises(treevault.Unsupported, match=r"\['w'\].*set_mesh"):
            local.load("run", like=like)


def test_weak_arrays_stay_in_host_memory_and_transfers_pass_a_guard(local):
    mesh = mesh_of((4,), ("x",))
    state = {
        "count": jax.device_put(
            jnp.asarray(3), NamedSharding(mesh, jax.P(), memory_kind="pinned_host")
        ),
        "w": jax.device_put(jnp.ones(4), NamedSharding(mesh, jax.P("x"))),
        "key": jax.device_put(jax.random.key(1), NamedSharding(mesh, jax.P())),
        "plain": jnp.asarray(2.0),
    }
    with jax.transfer_guard("disallow"):
        loaded = local.load(local.save("run", state).ref, like=state)
    assert loaded["count"].weak_type and int(loaded["count"]) == 3
    for name, array in state.items():
        assert loaded[name].sharding == array.sharding


def generated_state(choices, settings, mesh, depth=0):
    """`choices` decides the structure, and `settings` the static values and the shardings."""
    if depth == 3 or (depth and choices.random() < 0.3):
        dtype = choices.choice(["float32", "bfloat16", "int32"])
        spec = settings.choice([jax.P(), jax.P("x"), jax.P(None, "y"), jax.P(("x", "y"))])
        array = jax.device_put(
            np.full((4, 4), settings.randrange(99), dtype), NamedSharding(mesh, spec)
        )
        names = (settings.choice("xy"), None)
        return linen.Partitioned(array, names) if choices.random() < 0.2 else array
    first, second = (generated_state(choices, settings, mesh, depth + 1) for _ in range(2))
    data = choices.choice(
        [[first, second], {"b": first, "a": second}, freeze({"w": first}), optax.TraceState(first)]
    )
    return choices.choice(NODES[:-1])(data, settings.random())


@pytest.mark.slow
def test_generated_states_load_as_orbax_restores_them(local, tmp_path):
    import orbax.checkpoint as ocp

    def states(seed, mesh):
        settings = random.Random(seed)
        return [generated_state(random.Random(n), settings, mesh) for n in range(20)]

    saved, fresh = states(1, mesh_of((2, 2), ("x", "y"))), states(2, mesh_of((1, 4), ("x", "y")))
    abstract = jax.tree.map(ocp.utils.to_shape_dtype_struct, fresh)
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(tmp_path / "orbax", saved)
        orbax.wait_until_finished()
        restored = orbax.restore(tmp_path / "orbax", abstract)
    local.save("run", saved)
    for how in ({"like": abstract}, {"like": fresh}, {"into": fresh}):
        loaded = local.load("run", **how)
        same(restored, loaded)
        for theirs, ours in zip(*map(jax.tree.leaves, (restored, loaded)), strict=True):
            assert theirs.sharding == ours.sharding


@dataclasses.dataclass
class Fields(nnx.Module):
    inner: object = nnx.data()
    rate: float = 0.5


def generated_module(choices, shared, depth=0):
    rngs = nnx.Rngs(0)
    if depth == 3 or (depth and choices.random() < 0.3):
        return choices.choice(
            [
                lambda: nnx.Linear(2, 2, use_bias=choices.random() < 0.5, rngs=rngs),
                lambda: nnx.BatchNorm(2, rngs=rngs),
                lambda: nnx.Dropout(0.1),
                lambda: nnx.Dropout(0.1, rngs=rngs),
                lambda: Module(nnx.Variable({"a": jnp.zeros(1)}), None),
                lambda: Module(jnp.zeros(3), Config()),
                lambda: shared,
            ]
        )()
    first, second = (generated_module(choices, shared, depth + 1) for _ in range(2))
    return choices.choice(
        [
            lambda: nnx.List([first, second]),
            lambda: nnx.List([nnx.relu, first, nnx.relu, second]),
            lambda: nnx.Sequential(first, nnx.relu, second),
            lambda: nnx.Dict(z=first, a=second),
            lambda: Module((first, {"k": second}), 1),
            lambda: Fields([first, second]),
        ]
    )()


def model_with_optimizer(seed, offset):
    shared = Module(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), 0)
    shared.rngs = nnx.Rngs(1)
    model = nnx.List([generated_module(random.Random(seed), shared), shared])
    job = nnx.Dict(model=model, opt=nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param))
    nnx.update(job, varied(nnx.state(job), offset))
    return job


SPELLINGS = [lambda model: model, nnx.state, lambda model: nnx.to_pure_dict(nnx.state(model))]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 8))]
)
def test_a_module_its_state_and_its_pure_dict_fit_each_other(local, seed):
    saved, fresh = model_with_optimizer(seed, 1), model_with_optimizer(seed, 500)
    for spell, respell in itertools.product(SPELLINGS, repeat=2):
        local.save("run", spell(saved))
        loaded = local.load("run", like=respell(fresh))
        assert differences(*map(jax.tree.leaves, (respell(saved), loaded))) == []
        assert type(loaded) is type(respell(fresh))


def layers(seed, count=2):
    rngs = nnx.Rngs(seed)
    return Module(nnx.List([nnx.relu, *(nnx.Linear(2, 2, rngs=rngs) for _ in range(count))]), 0)


@pytest.mark.parametrize("spell", SPELLINGS)
def test_layers_that_one_side_lacks_are_named(local, spell):
    local.save("run", layers(0, 2))
    for count, cause in (
        (1, r"2\]?  only in the checkpoint"),
        (3, r"3\]?  only in the template"),
    ):
        with pytest.raises(treevault.TreeMismatch, match=cause):
            local.load("run", like=spell(layers(1, count)))
    grown = local.load("run", like=spell(layers(1, 3)), missing="keep")
    assert differences(jax.tree.leaves(layers(0, 2)), jax.tree.leaves(grown)[:4]) == []
