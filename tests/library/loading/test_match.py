"""`like=` and `into=`."""

from collections import defaultdict, deque
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Generic, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import linen, nnx
from flax.training.train_state import TrainState
from hypothesis import given, settings
from hypothesis import strategies as st

import treevault
from tests.corpus import frameworks
from tests.corpus.classes import Config, Frozen, Pair
from tests.corpus.compare import differences
from treevault import TreeMismatch, Zero


def test_leaves_match_by_path_and_not_by_position(local):
    local.save("run", {"a": torch.ones(2), "b": torch.zeros(2)})
    loaded = local.load("run", like={"b": torch.empty(2), "a": np.empty(2, np.float32)})
    assert differences({"b": torch.zeros(2), "a": np.ones(2, np.float32)}, loaded) == []


def test_every_misfit_is_reported_before_anything_is_touched(local):
    local.save(
        "run",
        {
            "ok": torch.ones(2),
            "n": 1,
            "shape": torch.ones(2),
            "dtype": torch.ones(2),
            "old": 1,
            "node": [1],
        },
    )
    target = {
        "ok": torch.zeros(2),
        "n": 0,
        "shape": torch.zeros(3),
        "dtype": torch.zeros(2).half(),
        "new": 1,
        "node": 1,
    }
    with pytest.raises(TreeMismatch) as error:
        local.load("run", into=target)
    assert [" ".join(line.split()) for line in str(error.value).splitlines()] == [
        "run@0 does not fit the template in 5 places:",
        "['shape'] saved float32[2], template float32[3]; transform= can resize, stack, fuse or "
        "transpose saved arrays",
        "['dtype'] saved float32[2], template float16[2]; pass cast=True to convert it",
        "['new'] only in the template; pass missing=\"keep\" to leave it as it is",
        "['node'] saved builtins.list, template 1",
        "['old'] only in the checkpoint; pass extra=\"ignore\" to leave it out",
    ]
    assert target["ok"].tolist() == [0, 0] and target["n"] == 0


def test_a_fine_tune_keeps_its_fresh_head(local):
    local.save(
        "run", {"model": {"body": torch.full((2,), 1.5), "lm_head": torch.ones(9)}, "opt": {}}
    )
    target = {"body": torch.zeros(2, dtype=torch.bfloat16), "classifier": torch.full((3,), 7.0)}
    body = target["body"]
    assert (
        local.load("run", path="['model']", into=target, missing="keep", extra="ignore", cast=True)
        is target
    )
    assert body.tolist() == [1.5, 1.5] and target["classifier"].tolist() == [7, 7, 7]


def test_missing_and_symbolic_zeros_become_real_ones(local):
    local.save("run", {"mu": Zero((2,), "float32"), "nu": Zero((2,), "float32")})
    like = {
        "mu": torch.ones(2),
        "nu": Zero((2,), "float32"),
        "new": {"w": jax.ShapeDtypeStruct((1,), jnp.int32)},
    }
    expected = {
        "mu": torch.zeros(2),
        "nu": Zero((2,), "float32"),
        "new": {"w": jnp.zeros(1, jnp.int32)},
    }
    assert differences(expected, local.load("run", like=like, missing="zeros")) == []
    assert like["mu"].tolist() == [1, 1]
    with pytest.raises(TreeMismatch, match="no values to keep"):
        local.load("run", like=like, missing="keep")


def test_abstract_templates_give_real_arrays(local):
    local.save("run", {"t": torch.ones(2), "j": jnp.ones(2), "k": jax.random.key(3)})
    like = {
        "t": torch.nn.Parameter(torch.empty(2, device="meta")),
        **jax.eval_shape(lambda: {"j": jnp.zeros(2), "k": jax.random.key(0)}),
    }
    expected = {"t": torch.nn.Parameter(torch.ones(2)), "j": jnp.ones(2), "k": jax.random.key(3)}
    assert differences(expected, local.load("run", like=like)) == []


def test_into_replaces_what_cannot_change_in_its_parent(local):
    def tree(n):
        return {
            "pair": Pair(n, np.full(2, n)),
            "config": Config(n),
            "frozen": Frozen("x", n),
            "jax": [jnp.full(2, n)],
        }

    local.save("run", tree(1))
    target = tree(0)
    array, config, items = target["pair"].second, target["config"], target["jax"]
    assert local.load("run", into=target) is target
    assert differences(tree(1), target) == []
    assert target["pair"].second is array and target["config"] is config and target["jax"] is items


def test_into_fills_arrays_of_any_layout(local):
    values = np.arange(1200 * 1000, dtype=np.float32).reshape(1200, 1000)
    local.save("run", [values] * 4 + [values * 1j])
    wide = np.zeros((1200, 2000), np.float32)
    targets = [
        wide[:, ::-2],
        np.zeros((1200, 1000), ">f4"),
        torch.zeros(1000, 1200).T,
        torch.zeros(1200, 1000).double(),
        torch.zeros(1200, 1000, dtype=torch.cfloat).conj(),
    ]
    local.load("run", into=list(targets), cast=True)
    assert all(np.array_equal(target, values) for target in targets[:4])
    assert np.array_equal(targets[4].resolve_conj(), values * 1j)
    assert not wide[:, ::2].any()


def test_tied_targets_refuse_unequal_values(local):
    tied = torch.zeros(2)
    local.save("equal", [torch.ones(2), torch.ones(2)])
    local.save("unequal", [torch.ones(2), torch.full((2,), 2.0)])
    with pytest.raises(TreeMismatch, match=r"\[1\]  it is tied to \[0\]"):
        local.load("unequal", into=[tied, tied.detach()])
    local.load("equal", into=[tied, tied.detach()])
    assert tied.tolist() == [1, 1]


def test_autograd_notices_a_load_into_a_tensor_that_it_needs(local):
    weight = torch.ones(2, requires_grad=True)
    loss = (weight * weight).sum()
    local.save("run", torch.zeros(2))
    local.load("run", into=weight)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_fresh_train_state_supplies_the_functions_and_takes_an_array_step(local):
    state = jax.jit(lambda tree: tree)(frameworks.train_state()["state"])
    local.save("run", state)
    with pytest.raises(treevault.UnknownType, match=r"\.apply_fn .*pass like="):
        local.load("run")
    fresh = TrainState.create(
        apply_fn=frameworks.APPLY, params=frameworks.params(), tx=optax.adam(0.1)
    )
    loaded = local.load("run", like=fresh)
    assert loaded.tx.update is fresh.tx.update
    assert differences(jax.tree.leaves(state), jax.tree.leaves(loaded)) == []


def test_an_equinox_model_with_state_resumes(local):
    def make():
        return eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode="ema")

    def step(model, state):
        return jax.vmap(model, (0, None), (0, None), "batch")(jnp.arange(6.0).reshape(2, 3), state)

    model, state = make()
    _, state = step(model, state)
    local.save("run", (model, state))
    assert (
        differences(
            jax.tree.leaves(step(model, state)),
            jax.tree.leaves(step(*local.load("run", like=make()))),
        )
        == []
    )


def test_an_nnx_model_is_updated_where_it_is(local):
    local.save("run", frameworks.Net(1))
    model = frameworks.Net(2)
    assert local.load("run", into=model) is model
    assert differences(nnx.state(frameworks.Net(1)), nnx.state(model)) == []


def test_a_template_supplies_a_default_factory(local):
    local.save("run", defaultdict(lambda: 7, a=1))
    with pytest.raises(treevault.UnknownType, match="like="):
        local.load("run")
    loaded = local.load("run", like=defaultdict(lambda: 7, a=0))
    assert (loaded["a"], loaded["b"]) == (1, 7)


def test_a_saved_value_never_takes_the_place_of_a_function_or_the_reverse(local):
    @dataclass
    class Layer:
        activation: object

    local.save("function", Layer(abs))
    local.save("none", Layer(None))
    for run, template in (("function", Layer(None)), ("none", Layer(abs))):
        with pytest.raises(treevault.InvalidInput, match=r"\.activation"):
            local.load(run, like=template)


def test_generators_are_set_where_they_are(local):
    local.save("run", [np.random.default_rng(1), torch.Generator().manual_seed(1)])
    ours, theirs = np.random.default_rng(2), torch.Generator().manual_seed(2)
    local.load("run", into=[ours, theirs])
    assert ours.random() == np.random.default_rng(1).random() and theirs.initial_seed() == 1


def test_a_template_supplies_an_nnx_graph_and_a_linen_module(local):
    local.save("run", [nnx.split(frameworks.Net(1)), frameworks.DENSE])
    parts, dense = local.load("run", like=[nnx.split(frameworks.Net(2)), linen.Dense(5)])
    assert differences(nnx.state(frameworks.Net(1)), nnx.state(nnx.merge(*parts))) == []
    assert dense.features == 2


def test_a_template_supplies_a_set_of_classes(local):
    local.save("run", Frozen("wrap", {torch.nn.Linear}))
    loaded = local.load("run", like=Frozen("", {torch.nn.Linear}))
    assert loaded == Frozen("wrap", {torch.nn.Linear})


def test_a_generic_dataclass_saves_however_it_was_made(local):
    item = TypeVar("item")

    @dataclass
    class Box(Generic[item]):
        value: item

    local.save("run", Box[int](1))
    assert local.load("run", like=Box[int](0)) == Box(1)


def test_a_target_keeps_attributes_that_could_not_be_saved(local):
    local.save("run", torch.ones(2))
    weight = torch.nn.Parameter(torch.zeros(2))
    weight.main_grad = gradient = torch.zeros(2)
    local.load("run", into=weight)
    assert weight.tolist() == [1, 1] and weight.main_grad is gradient


def test_overlapping_targets_load_only_values_that_agree(local):
    a = torch.arange(6.0).view(2, 3)
    views = {
        "transposed": lambda w: w.T,
        "a row": lambda w: w[1],
        "flat": lambda w: w.view(-1),
        "through NumPy": lambda w: w.numpy()[::-1],
        "as integers": lambda w: w.view(torch.int32),
    }
    for view in views.values():
        w = torch.zeros(2, 3)
        unequal, equal = (local.save("run", {"a": a, "b": view(b)}).ref for b in (a + 10, a))
        with pytest.raises(TreeMismatch, match=r"it is tied to \['[ab]'\] in the target"):
            local.load(unequal, into={"a": w, "b": view(w)})
        assert not w.any()
        local.load(equal, into={"a": w, "b": view(w)})
        assert torch.equal(w, a)


CUTS = st.builds(slice, st.none() | st.integers(0, 2), st.none(), st.sampled_from([1, 2, -1]))
VIEWS = st.lists(st.tuples(CUTS, CUTS, st.booleans(), st.booleans()), min_size=2, max_size=3)


@settings(max_examples=25)
@given(VIEWS)
def test_views_of_one_array_load_exactly_if_they_can_all_hold_their_values(local, views):
    def cut(array, rows, columns, transposed, _):
        return array[rows, columns].T if transposed else array[rows, columns]

    values, target, by_hand = np.arange(1.0, 13).reshape(3, 4), np.zeros((3, 4)), np.zeros((3, 4))
    saved = [cut(values + 100 * view[3], *view) for view in views]
    for view, array in zip(views, saved, strict=True):
        cut(by_hand, *view)[...] = array
    possible = all(map(np.array_equal, saved, (cut(by_hand, *view) for view in views)))
    with nullcontext() if possible else pytest.raises(TreeMismatch):
        local.load(local.save("run", saved).ref, into=[cut(target, *view) for view in views])
    assert np.array_equal(target, by_hand * possible)


def test_interleaved_targets_do_not_overlap_and_a_window_overlaps_itself(local):
    local.save("run", [torch.ones(3, 2), torch.arange(6.0).view(3, 2)])
    w = torch.zeros(3, 4)
    local.load("run", into=[w[:, :2], w[:, 2:]])
    assert w[2].tolist() == [1, 1, 4, 5]
    with pytest.raises(TreeMismatch, match="its items share memory"):
        local.load("run", path="[1]", into=torch.zeros(4).unfold(0, 2, 1))


def test_one_container_or_generator_in_two_places_takes_only_equal_values(local):
    for make in (lambda n: {"n": n}, np.random.default_rng):
        shared = make(0)
        with pytest.raises(TreeMismatch, match=r"\[1\]  it is tied to \[0\]"):
            local.load(local.save("run", [make(1), make(2)]).ref, into=[shared, shared])
        local.load(local.save("run", [make(1), make(1)]).ref, into=[shared, shared])
        assert differences(make(1), shared) == []


@pytest.mark.parametrize(
    ("saved", "held"),
    [
        ([0.5, 0.25], []),
        ([0.5], [9.0, np.float32(8)]),
        ([], [1]),
        ([{"step": 1, "loss": np.float32(2)}, jnp.float32(1)], []),
        (deque([1, 2], 3), deque(maxlen=3)),
        ({"train": [1.0]}, {}),
    ],
)
def test_plain_data_of_another_length_takes_what_was_saved(local, saved, held):
    local.save("run", {"losses": saved})
    assert differences(saved, local.load("run", like={"losses": held})["losses"]) == []
    local.load("run", into={"losses": held}, missing="keep")
    assert differences(saved, held) == []


def test_a_list_of_arrays_and_a_tuple_do_not_change_their_length(local):
    for saved, held in (([np.ones(2)], []), ([1, 2], [np.ones(())]), ((1, 2), (1,))):
        with pytest.raises(TreeMismatch, match="only in the checkpoint"):
            local.load(local.save("run", saved).ref, like=held)


def test_dense_tensors_that_overlap_are_loaded_only_if_their_saved_values_agree(local):
    def target():
        memory = torch.zeros(6)
        return {"a": memory[:4], "b": memory[2:], "tied": memory[:4].detach(), "c": torch.zeros(4)}

    values = torch.arange(6.0)
    saved = {"a": values[:4], "b": values[2:], "tied": values[:4].clone(), "c": -values[:4]}
    loaded = local.load(local.save("run", saved), into=target())
    assert all(torch.equal(loaded[key], saved[key]) for key in saved)
    for key in ("b", "tied"):
        untouched = target()
        with pytest.raises(treevault.TreeMismatch, match="saved values differ"):
            local.load(local.save("run", saved | {key: -saved[key]}), into=untouched)
        assert not any(tensor.any() for tensor in untouched.values())


@pytest.mark.parametrize("zeros", [torch.zeros, np.zeros])
def test_a_template_decides_what_is_tied(local, zeros):
    local.save("run", [zeros(2)] * 3)
    tied = zeros(2)
    first, second, third = local.load("run", like=[tied, tied[:], zeros(2)])
    first += 1
    assert (second.tolist(), third.tolist()) == ([1, 1], [0, 0])


@pytest.mark.parametrize("cls", [np.random.Generator, np.random.RandomState])
def test_another_algorithms_generator_is_refused_before_any_change(local, cls):
    local.save("run", [np.ones(2), cls(np.random.PCG64(1))])
    target = [np.zeros(2), cls(np.random.PCG64DXSM(2))]
    with pytest.raises(TreeMismatch, match="saved a PCG64 generator, template PCG64DXSM"):
        local.load("run", into=target)
    assert not target[0].any()
    local.load("run", into=[np.zeros(2), same := cls(np.random.PCG64(2))])
    assert same.random() == cls(np.random.PCG64(1)).random()
