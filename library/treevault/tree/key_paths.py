"""Leaves together with their key paths."""

from collections.abc import Callable
from typing import Any

from optree import PyTreeKind

from treevault.tree.key_entries import KeyPath, keystr
from treevault.tree.namespaces import IsLeaf
from treevault.tree.one_level import keys_in_row
from treevault.tree.optree_private import rows_of
from treevault.tree.spec import TreeSpec
from treevault.tree.traversal import PyTree, tree_flatten
from treevault_schemas.errors import InvalidInput

_LEAF = int(PyTreeKind.LEAF)


def tree_flatten_with_path(
    tree: PyTree, is_leaf: IsLeaf = None, *, none_is_leaf: bool = True, namespace: str = ""
) -> tuple[list[tuple[KeyPath, Any]], TreeSpec]:
    """Take a tree apart as `tree_flatten` does, and give each leaf's key path too.

    Args:
        tree: Any tree.
        is_leaf, none_is_leaf, namespace: Say what a leaf is, as for `tree_flatten`.

    Returns:
        A `(path, leaf)` pair for each leaf, and the treespec.

    Raises:
        InvalidInput: A node was registered without a `flatten_with_keys_fn`.

    >>> tree_flatten_with_path([5])[0]
    [((SequenceKey(idx=0),), 5)]
    """
    leaves, treespec = tree_flatten(tree, is_leaf, none_is_leaf=none_is_leaf, namespace=namespace)
    return list(zip(key_paths(treespec, strict=True), leaves, strict=True)), treespec


def tree_leaves_with_path(
    tree: PyTree, is_leaf: IsLeaf = None, *, none_is_leaf: bool = True, namespace: str = ""
) -> list[tuple[KeyPath, Any]]:
    """List a tree's leaves with their key paths.

    Args:
        tree: Any tree.
        is_leaf, none_is_leaf, namespace: Say what a leaf is, as for `tree_flatten`.

    Returns:
        A `(path, leaf)` pair for each leaf.

    Raises:
        InvalidInput: A node was registered without a `flatten_with_keys_fn`.

    >>> tree_leaves_with_path({"a": [5]})
    [((MappingKey(key='a'), SequenceKey(idx=0)), 5)]
    """
    return tree_flatten_with_path(tree, is_leaf, none_is_leaf=none_is_leaf, namespace=namespace)[0]


def tree_map_with_path(
    func: Callable[..., Any],
    tree: PyTree,
    *rests: PyTree,
    is_leaf: IsLeaf = None,
    none_is_leaf: bool = True,
    namespace: str = "",
) -> PyTree:
    """Map as `tree_map` does, with the leaf's key path as the first argument of `func`.

    Args:
        func: Takes a path, the leaf of `tree` there, and what each of `rests` holds there.
        tree: Gives the structure.
        rests: Trees of the same structure, as for `tree_map`.
        is_leaf, none_is_leaf, namespace: Say what a leaf is, as for `tree_flatten`.

    Returns:
        The new tree.

    Raises:
        TreeMismatch: One of `rests` has another structure.
        InvalidInput: A node was registered without a `flatten_with_keys_fn`.

    >>> tree_map_with_path(lambda path, _: keystr(path), {"a": [5]})
    {'a': ["['a'][0]"]}
    """
    leaves, treespec = tree_flatten(tree, is_leaf, none_is_leaf=none_is_leaf, namespace=namespace)
    others = [treespec.flatten_up_to(rest) for rest in rests]
    return treespec.unflatten(map(func, key_paths(treespec, strict=True), leaves, *others))


def key_paths(treespec: TreeSpec, *, strict: bool) -> list[KeyPath]:
    """List each leaf's path. With `strict`, as in torch, a custom node must have keys."""
    paths: list[KeyPath] = []
    pending: list[KeyPath] = [()]
    for row in reversed(rows_of(treespec._spec)):
        path = pending.pop()
        if row[0] == _LEAF:
            paths.append(path)
            continue
        custom_keys, custom_class = row[3:5]
        if strict and custom_class is not None and custom_keys is None:
            cause = f"{custom_class} was registered without a flatten_with_keys_fn"
            raise InvalidInput.at(keystr(path), cause)
        pending += [(*path, key) for key in keys_in_row(row)]
    return paths[::-1]
