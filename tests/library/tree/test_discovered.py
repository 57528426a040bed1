"""The tree functions open what a vault opens, and JAX's nodes as JAX does."""

import argparse
import dataclasses
from collections import Counter
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from flax.core import freeze

import treevault
from tests.corpus import frameworks
from tests.corpus.compare import differences
from treevault import tree

JAX_TREES = {
    **frameworks.WITH_FUNCTIONS,
    "FrozenDict": frameworks.EXACT["flax FrozenDict"],
    "nnx state": frameworks.EXACT["flax nnx.State"],
    "nnx module": lambda: nnx.Sequential(frameworks.Net(), nnx.relu),
    "Partitioned": lambda: linen.Partitioned(jnp.ones(2), ("x",)),
    "Partial": lambda: jax.tree_util.Partial(max, jnp.ones(2)),
}


@dataclasses.dataclass
class Unregistered:
    w: object


@pytest.mark.parametrize("name", JAX_TREES)
def test_jax_nodes_have_the_leaves_and_paths_that_jax_gives(name):
    state = JAX_TREES[name]()
    pairs = tree.tree_leaves_with_path(state, none_is_leaf=False)
    assert sorted(id(leaf) for _, leaf in pairs) == sorted(map(id, jax.tree.leaves(state)))
    if name != "Partial":
        theirs = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(state)]
        assert sorted(tree.keystr(path) for path, _ in pairs) == sorted(theirs)
    ours = tree.tree_map(lambda a, b: repr(a is b), state, state, none_is_leaf=False)
    assert jax.tree.structure(ours) == jax.tree.structure(state)
    assert set(jax.tree.leaves(ours)) == {"True"}


def test_zeros_like_zeroes_the_weights_and_keeps_static_fields():
    state = frameworks.train_state()["state"]
    zeros = tree.zeros_like([state, nnx.state(frameworks.Net(), nnx.Param)])
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(zeros))
    assert zeros[0].tx is state.tx
    nan = freeze({"w": jnp.array([jnp.nan])})
    assert not tree.tree_all_only(jax.Array, lambda x: bool(jnp.isfinite(x).all()), nan)


def containers(w):
    return [make(w=w * 1) for make in (Unregistered, Counter, SimpleNamespace, argparse.Namespace)]


def test_every_array_that_a_vault_stores_is_a_leaf(local):
    ones = np.ones(2)
    local.save("run", containers(ones))
    assert differences(containers(2 * ones), tree.tree_map(np.add, *[containers(ones)] * 2)) == []
    paths = [tree.keystr(path) for path, _ in tree.tree_leaves_with_path(containers(ones))]
    assert paths == ["[0].w", "[1]['w']", "[2].w", "[3].w"]
    zeros = tree.zeros_like(local.load("run", unknown="opaque"))
    local.save("zeros", tree.zeros_like({"a": zeros, "b": treevault.PerRank(ones, "keep")}))
    assert type(zeros[0]) is treevault.Opaque and not zeros[0]["w"].any()
    assert (
        differences(
            {"a": containers(0 * ones), "b": [0 * ones]},
            local.load("zeros", like={"a": containers(ones), "b": [ones]}),
        )
        == []
    )


def test_their_treespecs_survive_text():
    for node in (*containers(1)[1:], freeze({"w": 1}), nnx.Param(1), linen.Partitioned(1, ("x",))):
        spec = tree.tree_structure(node)
        assert tree.treespec_loads(tree.treespec_dumps(spec)) == spec


@pytest.mark.parametrize("name", [name for name in vars(jax.tree) if not name.startswith("_")])
def test_a_name_of_jax_tree_is_no_module_here(name):
    with pytest.raises(AttributeError, match="tree_flatten" if name == "flatten" else name):
        getattr(tree, name)
