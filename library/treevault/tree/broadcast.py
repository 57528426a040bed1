"""Spreading each leaf of a prefix over the subtree that a fuller tree has in its place."""

from typing import Any, Unpack

from treevault.tree.flatten import PyTree, tree_flatten, tree_leaves
from treevault.tree.maps import Options, tree_map
from treevault.tree.namespaces import IsLeaf
from treevault.tree.treespec import TreeSpec
from treevault_schemas.errors import TreeMismatch


def tree_broadcast_prefix(
    prefix_tree: PyTree, full_tree: PyTree, is_leaf: IsLeaf = None, **options: Unpack[Options]
) -> PyTree:
    """Give each leaf of `full_tree` the value that `prefix_tree` has above it.

    >>> tree_broadcast_prefix({"body": 0.1, "head": 1.0}, {"body": ["w", "b"], "head": "w"})
    {'body': [0.1, 0.1], 'head': 1.0}
    """

    def spread(leaf: Any, subtree: PyTree) -> PyTree:
        return tree_map(lambda _: leaf, subtree, is_leaf=is_leaf, **options)

    return tree_map(spread, prefix_tree, full_tree, is_leaf=is_leaf, **options)


def broadcast_prefix(
    prefix_tree: PyTree, full_tree: PyTree, is_leaf: IsLeaf = None, **options: Unpack[Options]
) -> list[Any]:
    """Return the leaves of `tree_broadcast_prefix`."""
    leaves, treespec = tree_flatten(prefix_tree, is_leaf, **options)
    return [
        leaf
        for leaf, subtree in zip(leaves, treespec.flatten_up_to(full_tree), strict=True)
        for _ in tree_leaves(subtree, is_leaf, **options)
    ]


def _broadcast_to_and_flatten(
    tree: PyTree, treespec: TreeSpec, is_leaf: IsLeaf = None
) -> list[Any] | None:
    """Do `broadcast_prefix` as torch does, which gives None if `tree` is no prefix."""
    full_tree = treespec.unflatten([0] * treespec.num_leaves)
    options = Options(none_is_leaf=treespec.none_is_leaf, namespace=treespec.namespace)
    try:
        return broadcast_prefix(tree, full_tree, is_leaf, **options)
    except TreeMismatch:
        return None
