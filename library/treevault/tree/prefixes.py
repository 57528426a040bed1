"""Spreading each leaf of a prefix over the subtree that a fuller tree has in its place."""

from functools import partial
from typing import Any

from treevault.tree.maps import tree_map
from treevault.tree.namespaces import IsLeaf
from treevault.tree.spec import TreeSpec
from treevault.tree.traversal import PyTree, tree_flatten, tree_leaves
from treevault_schemas.errors import TreeMismatch


def tree_broadcast_prefix(
    prefix_tree: PyTree,
    full_tree: PyTree,
    is_leaf: IsLeaf = None,
    *,
    none_is_leaf: bool = True,
    namespace: str = "",
) -> PyTree:
    """Give each leaf of `full_tree` the value that `prefix_tree` has above it.

    Args:
        prefix_tree: The top of `full_tree`, with a value in place of each subtree.
        full_tree: Gives the structure of the result.
        is_leaf, none_is_leaf, namespace: Say what a leaf is, as for `tree_flatten`.

    Returns:
        A tree with the structure of `full_tree` and the values of `prefix_tree`.

    Raises:
        TreeMismatch: `prefix_tree` is no prefix of `full_tree`.

    >>> tree_broadcast_prefix({"body": 0.1, "head": 1.0}, {"body": ["w", "b"], "head": "w"})
    {'body': [0.1, 0.1], 'head': 1.0}
    """
    mapped = partial(tree_map, is_leaf=is_leaf, none_is_leaf=none_is_leaf, namespace=namespace)
    return mapped(lambda leaf, subtree: mapped(lambda _: leaf, subtree), prefix_tree, full_tree)


def broadcast_prefix(
    prefix_tree: PyTree,
    full_tree: PyTree,
    is_leaf: IsLeaf = None,
    *,
    none_is_leaf: bool = True,
    namespace: str = "",
) -> list[Any]:
    """List, for each leaf of `full_tree`, the value that `prefix_tree` has above it.

    Args:
        prefix_tree: The top of `full_tree`, with a value in place of each subtree.
        full_tree: The whole tree.
        is_leaf, none_is_leaf, namespace: Say what a leaf is, as for `tree_flatten`.

    Returns:
        The leaves that `tree_broadcast_prefix` would give.

    Raises:
        TreeMismatch: `prefix_tree` is no prefix of `full_tree`.

    >>> broadcast_prefix([0.1, 1.0], [("w", "b"), "w"])
    [0.1, 0.1, 1.0]
    """
    leaves, treespec = tree_flatten(
        prefix_tree, is_leaf, none_is_leaf=none_is_leaf, namespace=namespace
    )
    return [
        leaf
        for leaf, subtree in zip(leaves, treespec.flatten_up_to(full_tree), strict=True)
        for _ in tree_leaves(subtree, is_leaf, none_is_leaf=none_is_leaf, namespace=namespace)
    ]


def _broadcast_to_and_flatten(
    tree: PyTree, treespec: TreeSpec, is_leaf: IsLeaf = None
) -> list[Any] | None:
    """Do `broadcast_prefix` as torch does, which gives None if `tree` is no prefix."""
    full_tree = treespec.unflatten([0] * treespec.num_leaves)
    none_is_leaf, namespace = treespec.none_is_leaf, treespec.namespace
    try:
        return broadcast_prefix(
            tree, full_tree, is_leaf, none_is_leaf=none_is_leaf, namespace=namespace
        )
    except TreeMismatch:
        return None
