"""These fail when optree or torch moves a private part that `treevault.tree` leans on."""

import optree
import torch.utils._pytree as theirs

from treevault.tree import MappingKey, optree_private, torch_private


class Pair(tuple):
    pass


def test_optrees_extension_does_what_its_public_functions_do():
    tree = {"b": [1, None], "a": 2}
    optree_private.keep_insertion_order("pinned")
    leaves, spec = optree_private.flatten(tree, None, True, "pinned")
    assert (leaves, spec) == optree.tree_flatten(tree, none_is_leaf=True, namespace="pinned")
    assert leaves == list(optree_private.iterate(tree, None, True, "pinned")) == [1, None, 2]
    assert [optree_private.is_leaf(None, None, flag, "") for flag in (True, False)] == [True, False]


def test_optrees_pickled_state_has_the_rows_that_we_read_and_write():
    optree.register_pytree_node(
        Pair, lambda pair: (pair, "context", "xy"), lambda _, both: Pair(both), namespace="pinned"
    )
    spec = optree.tree_structure(Pair([1, [2]]), namespace="pinned")
    assert optree_private.rows_of(spec)[-1] == (0, 2, "context", ("x", "y"), Pair, 2, 4, None)
    children = optree.tree_structure((1, [2]), namespace="pinned")
    assert optree_private.as_custom_node(children, Pair, "context", ("x", "y"), "pinned") == spec


def test_torchs_registry_can_be_read():
    nodes, table, length = torch_private.read_registry()
    assert table is theirs.SUPPORTED_NODES and length == len(table)
    assert nodes[list].name == "builtins.list" and nodes[list].functions.flatten([1]) == ([1], None)
    assert torch_private.our_key(theirs.MappingKey("w")) == MappingKey("w")
