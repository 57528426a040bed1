import inspect
import subprocess
import sys
import time
from collections import OrderedDict, deque

import optree
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import _pytree as theirs

from tests.library.tree.trees import Labelled, Point, Record, trees
from treevault import tree as ours
from treevault.objects.partition import PartitionSpec
from treevault_schemas.errors import TreeMismatch

predicates = st.sampled_from([None, lambda node: isinstance(node, tuple | Record)])


def test_every_public_function_of_torchs_takes_the_same_arguments():
    for name in theirs.__all__:
        original, ported = getattr(theirs, name), getattr(ours, name)
        if inspect.isfunction(original) and not name.startswith("is_"):
            wanted = [(p.name, p.kind, p.default) for p in _parameters(original)]
            assert [(p.name, p.kind, p.default) for p in _parameters(ported)][
                : len(wanted)
            ] == wanted


def _parameters(function):
    return inspect.signature(function).parameters.values()


@given(trees(), predicates)
def test_results_are_torchs(tree, is_leaf):
    def results(lib):
        leaves, spec = lib.tree_flatten(tree, is_leaf)
        seen = []
        return [
            (leaves, spec, spec.num_nodes, spec.num_leaves, spec.num_children, spec.is_leaf()),
            (spec.type, spec.context, spec.children(), lib.treespec_pprint(spec)),
            lib.tree_unflatten(iter(leaves), spec),
            (list(lib.tree_iter(tree, is_leaf)), lib.tree_leaves(tree, is_leaf)),
            (lib.tree_structure(tree, is_leaf), lib.tree_is_leaf(tree, is_leaf)),
            lib.arg_tree_leaves(tree, 1, key=tree),
            lib.tree_map(lambda a, b: [a, b], tree, tree, is_leaf=is_leaf),
            lib.tree_map(lambda a: seen.append(a) or [a], tree, is_leaf=is_leaf),
            lib.tree_map_(seen.append, tree, is_leaf=is_leaf) is tree,
            lib.tree_map_only(int | float, lambda x: -x, tree, is_leaf),
            lib.tree_map_only_(bool, seen.append, tree, is_leaf),
            lib.tree_map_only(lambda x: x == 1, str, tree, is_leaf),
            (lib.tree_all(bool, tree, is_leaf), lib.tree_any(bool, tree, is_leaf)),
            (lib.tree_all_only(int, bool, tree), lib.tree_any_only((int, str), bool, tree)),
            lib.tree_flatten_with_path(tree, is_leaf),
            lib.tree_map_with_path(lambda p, x: (lib.keystr(p), x), tree, is_leaf=is_leaf),
            seen,
        ]

    assert repr(results(ours)) == repr(results(theirs))


@given(trees(), trees())
def test_trees_fit_each_other_where_they_do_in_torch(a, b):
    def fit(lib, full):
        spec = lib.tree_structure(a)
        try:
            subtrees = spec.flatten_up_to(full)
        except ValueError:
            subtrees = "refused"
        other = lib.tree_structure(full)
        return subtrees, spec == other, lib._broadcast_to_and_flatten(a, other)

    def mapped(lib, full):
        try:
            return repr(lib.tree_map(lambda *leaves: leaves, a, full))
        except ValueError:
            return "refused"

    for full in (b, theirs.tree_map(lambda _: b, a)):
        assert mapped(ours, full) == mapped(theirs, full)
        assert fit(ours, full) == fit(theirs, full)


@given(trees(custom=False), st.booleans())
def test_additions_are_optrees(tree, none_is_leaf):
    options = {"none_is_leaf": none_is_leaf, "namespace": "oracle"}

    def results(lib):
        leaves, spec = lib.tree_flatten(tree, **options)
        full = lib.tree_map(lambda leaf: [leaf, {"k": None}], tree, **options)
        return [
            (leaves, spec.paths(), spec.accessors(), spec.entries()),
            [spec.entry(index) for index in range(spec.num_children)],
            lib.tree_broadcast_prefix(tree, full, **options),
            lib.broadcast_prefix(tree, full, **options),
        ]

    with optree.dict_insertion_ordered(True, namespace="oracle"):
        assert results(ours) == results(optree)


def test_paths_and_accessors_reach_the_leaves():
    tree = {"r": Record(Point(1, deque([2])), {(1, 2): 3})}
    spec = ours.tree_structure(tree)
    assert spec.paths() == [("r", "first", 0), ("r", "first", 1, 0), ("r", "second", (1, 2))]
    assert (spec.child(0).entries(), spec.child(-1).entry(1)) == (["first", "second"], "second")
    assert [get(tree) for get in spec.accessors()] == [1, 2, 3]
    assert [ours.key_get(tree, path) for path, _ in ours.tree_leaves_with_path(tree)] == [1, 2, 3]


def test_a_mismatch_names_every_place():
    a = {"k": {"x": 1}, "t": [1], "n": (1,), "c": Labelled([1], "x"), "fine": {"a": 1}}
    b = {"k": {"y": 1}, "t": (1,), "n": (), "c": Labelled([1], "y"), "fine": OrderedDict(a=1)}
    with pytest.raises(TreeMismatch) as caught:
        ours.tree_map(max, a, b)
    assert str(caught.value).splitlines()[1:] == [
        "  ['k']  Node keys mismatch; missing key(s): ['x']; extra key(s): ['y']",
        "  ['t']  Node type mismatch; expected <class 'list'>, but got <class 'tuple'>",
        "  ['n']  Node arity mismatch; expected 1, but got 0",
        "  ['c']  Node context mismatch; expected 'x', but got 'y'",
    ]


def test_wrong_arguments_raise_what_torch_raises():
    for lib in (ours, theirs):
        with pytest.raises(ValueError, match="has length 1"):
            lib.tree_unflatten([1], lib.tree_structure([1, 2]))
        with pytest.raises(TypeError):
            lib.tree_unflatten([1], "spec")
        with pytest.raises(TypeError):
            lib.tree_map_only(3, abs, [1])
        with pytest.raises(ValueError):
            lib.treespec_tuple([1])


def test_a_partition_spec_a_subclass_and_a_structseq_are_leaves():
    leaves = [PartitionSpec("x", None), type("Row", (list,), {})([1]), time.gmtime(0)]
    assert ours.tree_leaves(leaves) == leaves == theirs.tree_leaves(leaves)


def test_torchs_own_nodes_are_nodes():
    result = torch.ones(2, 2).max(dim=0)
    for tree in (result, torch.fx.immutable_collections.immutable_dict(a=1), result.values.shape):
        assert repr(ours.tree_flatten_with_path(tree)) == repr(theirs.tree_flatten_with_path(tree))
        assert type(ours.tree_map(lambda leaf: leaf, tree)) is type(
            theirs.tree_map(lambda x: x, tree)
        )


@pytest.mark.slow
def test_torch_and_jax_are_followed_once_imported_and_not_needed_before():
    script = """
import sys
import time
from treevault import tree
assert tree.tree_leaves({"a": [1]}) == [1] and not {"torch", "jax"} & set(sys.modules)
from torch.utils import _pytree
class Box: pass
box = Box()
assert tree.tree_leaves(box) == [box]
_pytree.register_pytree_node(Box, lambda _: ([7], None), lambda *_: Box())
assert tree.tree_leaves(box) == [7]
_pytree._deregister_pytree_node(Box)
assert tree.tree_leaves(box) == [box]
import jax
jax.tree_util.register_pytree_node(Box, lambda _: ([8], None), lambda _, items: items[0])
assert tree.tree_map(str, [box]) == ["8"]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
