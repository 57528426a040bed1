"""A JAX template decides what is shared and which mode a model is in."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.experimental.layout import Format, Layout

from tests.corpus import frameworks
from tests.corpus.compare import differences
from treevault import TreeMismatch, Zero


class Tied(nnx.Module):
    def __init__(self, seed, tie=True):
        rngs = nnx.Rngs(seed)
        self.a, self.b = (nnx.Linear(2, 2, use_bias=False, rngs=rngs) for _ in range(2))
        self.layers = nnx.List([self.a, self.a])
        if tie:
            self.b.kernel = self.a.kernel


@dataclasses.dataclass
class Block(nnx.Module):
    mean: jax.Array = nnx.data()  # noqa: RUF009
    deterministic: bool = False


def test_shared_variables_and_modules_stay_shared(local):
    local.save("module", Tied(0))
    local.save("state", nnx.state(Tied(0)))
    for run in ("module", "state"):
        for how in (
            {"like": Tied(1)},
            {"like": nnx.eval_shape(lambda: Tied(1))},
            {"into": Tied(1)},
        ):
            model = local.load(run, **how)
            assert (
                model.a.kernel is model.b.kernel and model.a is model.layers[0] is model.layers[1]
            )
            assert differences(nnx.state(Tied(0)), nnx.state(model)) == []


def test_sharing_is_the_templates_and_needs_equal_values(local):
    model = local.load(local.save("run", Tied(0)).ref, like=Tied(1, tie=False))
    assert model.a.kernel is not model.b.kernel
    local.save("run", Tied(0, tie=False))
    for how in ("like", "into"):
        with pytest.raises(TreeMismatch, match=r"\.b\.kernel  it is tied to \.a\.kernel"):
            local.load("run", **{how: Tied(1)})


def test_separate_template_arrays_can_be_donated(local):
    def tree(make):
        return [
            make(jnp.ones, 8),
            make(jnp.ones, 8),
            make(jax.random.key, 1),
            make(jax.random.key, 1),
        ]

    ones, key = jnp.ones(8), jax.random.key(1)
    local.save("run", [ones, ones, key, key])
    step = jax.jit(lambda state: state, donate_argnums=0)
    abstract = jax.ShapeDtypeStruct((8,), jnp.float32)
    zero, keys = Zero((8,), "float32"), [key, jax.random.key(2)]
    for template in (tree(lambda f, n: f(n)), [abstract, abstract, *keys], [zero, zero, *keys]):
        assert differences([ones, ones, key, key], step(local.load("run", like=template))) == []
    first, second, *_ = local.load("run", like=[ones, ones, key, key])
    assert first is second


@pytest.mark.parametrize("how", ["like", "into"])
def test_an_nnx_model_keeps_its_mode_and_takes_its_state(local, how):
    saved, model = frameworks.Net(1), frameworks.Net(2)
    saved.block, model.block = Block(jnp.ones(2)), Block(jnp.zeros(2))
    saved.mean, model.mean = jnp.ones(2), jnp.zeros(2)
    model.dropout.rate = 0.5
    model.eval()
    parts = (model, model.norm, model.block)
    local.save("run", saved)
    loaded = local.load("run", **{how: model})
    assert loaded.norm.use_running_average and loaded.block.deterministic
    assert (loaded.dropout.deterministic, loaded.dropout.rate) == (True, 0.5)
    assert differences(nnx.state(saved), nnx.state(loaded)) == []
    for before, after in zip(parts, (loaded, loaded.norm, loaded.block), strict=True):
        assert (before is after) == (how == "into")


def test_an_nnx_graph_keeps_its_mode(local):
    model = frameworks.Net(2)
    model.eval()
    local.save("run", nnx.split(frameworks.Net(1)))
    assert nnx.merge(*local.load("run", like=nnx.split(model))).dropout.deterministic


def test_an_equinox_model_keeps_its_mode(local):
    def make(rate, seed):
        return eqx.nn.Sequential(
            [eqx.nn.Linear(2, 2, key=jax.random.key(seed)), eqx.nn.Dropout(rate)]
        )

    local.save("run", make(0.5, 0))
    loaded = local.load("run", like=eqx.nn.inference_mode(make(0.1, 1)))
    assert eqx.tree_equal(loaded, eqx.nn.inference_mode(make(0.1, 0)))


def test_gradient_accumulation_saves_like_any_optimizer(local):
    def make():
        tx = optax.MultiSteps(optax.sgd(0.1), 4)
        state = TrainState.create(apply_fn=print, params=frameworks.params(), tx=tx)
        wrt = nnx.All(nnx.Param, nnx.Not(nnx.PathContains("norm")))
        return state, nnx.Optimizer(frameworks.Net(), tx, wrt=wrt)

    state, optimizer = make()
    state = state.replace(opt_state=state.opt_state._replace(mini_step=jnp.int32(3)))
    optimizer.opt_state.mini_step[...] = 2
    local.save("run", (state, optimizer))
    fresh = make()
    state, optimizer = local.load("run", like=fresh)
    assert state.tx is optimizer.tx is fresh[0].tx
    assert (state.opt_state.mini_step, optimizer.opt_state.mini_step[...]) == (3, 2)


def test_a_variable_keeps_the_templates_mesh(local):
    def variable(value, name):
        mesh = jax.make_mesh((1,), (name,))
        return nnx.Param(jnp.full(2, value), mesh=mesh, eager_sharding=False)

    local.save("run", variable(1.0, "old"))
    loaded = local.load("run", like=variable(0.0, "new"))
    assert loaded[...].tolist() == [1, 1] and loaded.mesh.axis_names == ("new",)


def test_an_equinox_model_with_tied_weights_loads_tied(local):
    def tied(seed):
        key = jax.random.key(seed)
        layers = eqx.nn.Embedding(3, 2, key=key), eqx.nn.Linear(2, 3, key=key)
        return eqx.nn.Shared(layers, lambda pair: pair[1].weight, lambda pair: pair[0].weight)

    local.save("run", tied(0))
    embedding, head = local.load("run", like=tied(1))()
    assert head.weight is embedding.weight and differences(tied(0)()[1], head) == []


def test_a_templates_layout_in_device_memory_is_kept(local):
    values = jnp.arange(6.0).reshape(2, 3)
    columns = Format(Layout((1, 0)), values.sharding)
    local.save("r", [values, values])
    like = [jax.ShapeDtypeStruct((2, 3), "float32", sharding=s) for s in (columns, values.sharding)]
    for template in (like, [jax.device_put(values, columns), values]):
        loaded = local.load("r", like=template)
        assert [array.format.layout.major_to_minor for array in loaded] == [(1, 0), (0, 1)]
        assert all((array == values).all() for array in loaded)


def test_another_optimizers_moments_are_refused(local):
    weights = jnp.ones(2)
    local.save("r", optax.adabelief(0.1).init(weights))
    with pytest.raises(TreeMismatch, match="ScaleByBeliefState"):
        local.load("r", like=optax.adam(0.1).init(weights))


def test_a_count_does_not_move_to_another_transformation(local):
    steps = optax.scale_by_adam(), optax.scale_by_schedule(abs)
    local.save("r", optax.chain(*steps).init(jnp.ones(2)))
    like = optax.chain(optax.clip(1), *steps).init(jnp.ones(2))
    with pytest.raises(TreeMismatch, match=r"saved optax\.ScaleByScheduleState"):
        local.load("r", like=like, missing="keep", extra="ignore")


def test_a_thinned_field_counts_as_missing(local):
    state = TrainState.create(apply_fn=None, params={"w": jnp.ones(2)}, tx=optax.adam(0.1))
    local.set_retention("r", thin={"opt_state": 1})
    for step in (0, 1):
        local.save("r", state.replace(step=7), step=step)
    with pytest.raises(TreeMismatch, match=r"(?s)only in the template.*thinned"):
        local.load("r@0", like=state)
    loaded = local.load("r@0", like=state, missing="keep")
    assert loaded.step == 7 and differences(state.opt_state, loaded.opt_state) == []
