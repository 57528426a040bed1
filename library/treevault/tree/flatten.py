"""Taking a tree apart and putting it together."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from treevault.tree import optree_private
from treevault.tree.namespaces import IsLeaf, arguments
from treevault.tree.treespec import TreeSpec, wrap

PyTree: TypeAlias = Any

_new = object.__new__


def tree_flatten(
    tree: PyTree, is_leaf: IsLeaf = None, *, none_is_leaf: bool = True, namespace: str = ""
) -> tuple[list[Any], TreeSpec]:
    """Return the leaves, depth first and in insertion order, and the structure.

    >>> tree_flatten({"b": (1, None), "a": 2})[0]
    [1, None, 2]
    """
    treespec = _new(TreeSpec)
    is_leaf, none_is_leaf, namespace = arguments(is_leaf, none_is_leaf, namespace)
    leaves, treespec._spec = optree_private.flatten(tree, is_leaf, none_is_leaf, namespace)
    return leaves, treespec


def tree_unflatten(leaves: Iterable[Any], treespec: TreeSpec) -> PyTree:
    """Undo `tree_flatten`. As in torch, the arguments may come in either order.

    >>> tree_unflatten("xy", tree_structure([0, (0,)]))
    ['x', ('y',)]
    """
    if isinstance(leaves, TreeSpec):
        return leaves.unflatten(treespec)  # type: ignore[arg-type]
    return checked(treespec).unflatten(leaves)


def tree_iter(
    tree: PyTree, is_leaf: IsLeaf = None, *, none_is_leaf: bool = True, namespace: str = ""
) -> Iterator[Any]:
    """Yield the leaves, finding each only when it is asked for."""
    return optree_private.iterate(tree, *arguments(is_leaf, none_is_leaf, namespace))


def tree_leaves(
    tree: PyTree, is_leaf: IsLeaf = None, *, none_is_leaf: bool = True, namespace: str = ""
) -> list[Any]:
    return optree_private.flatten(tree, *arguments(is_leaf, none_is_leaf, namespace))[0]


def tree_structure(
    tree: PyTree, is_leaf: IsLeaf = None, *, none_is_leaf: bool = True, namespace: str = ""
) -> TreeSpec:
    return wrap(optree_private.flatten(tree, *arguments(is_leaf, none_is_leaf, namespace))[1])


def tree_is_leaf(
    tree: PyTree, is_leaf: IsLeaf = None, *, none_is_leaf: bool = True, namespace: str = ""
) -> bool:
    return optree_private.is_leaf(tree, *arguments(is_leaf, none_is_leaf, namespace))


def arg_tree_leaves(*args: PyTree, **kwargs: PyTree) -> list[Any]:
    """Return the leaves of a call's arguments.

    >>> arg_tree_leaves(1, [2], scale={"by": 3})
    [1, 2, 3]
    """
    return tree_leaves((args, kwargs))


def checked(treespec: object) -> TreeSpec:
    if not isinstance(treespec, TreeSpec):
        raise TypeError(f"expected a treevault.tree.TreeSpec, not {type(treespec)}")
    return treespec
