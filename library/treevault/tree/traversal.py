"""Taking a tree apart and putting it together."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from treevault.tree import optree_private
from treevault.tree.namespaces import IsLeaf, arguments
from treevault.tree.spec import TreeSpec, wrap

PyTree: TypeAlias = Any

_new = object.__new__


def tree_flatten(
    tree: PyTree, is_leaf: IsLeaf = None, *, none_is_leaf: bool = True, namespace: str = ""
) -> tuple[list[Any], TreeSpec]:
    """Take a tree apart into its leaves and its structure.

    Args:
        tree: Any value. A value that is no node is a tree of one leaf.
        is_leaf: A predicate that makes a leaf of each node for which it is true.
        none_is_leaf: With False, None is a node without children, as in JAX.
        namespace: Also open the classes that were registered with this `namespace=`.

    Returns:
        The leaves, depth first and in insertion order, and the treespec.

    >>> tree_flatten({"b": (1, None), "a": 2})[0]
    [1, None, 2]
    """
    treespec = _new(TreeSpec)
    is_leaf, none_is_leaf, namespace = arguments(is_leaf, none_is_leaf, namespace)
    leaves, treespec._spec = optree_private.flatten(tree, is_leaf, none_is_leaf, namespace)
    return leaves, treespec


def tree_unflatten(leaves: Iterable[Any], treespec: TreeSpec) -> PyTree:
    """Build a tree from its leaves and its treespec. As in torch, they may come in either order.

    Args:
        leaves: The leaves, in the order of `tree_flatten`.
        treespec: The structure to put them in.

    Returns:
        The new tree.

    Raises:
        TreeMismatch: The treespec has another number of leaves.

    >>> tree_unflatten("xy", tree_structure([0, (0,)]))
    ['x', ('y',)]
    """
    if isinstance(leaves, TreeSpec):
        return leaves.unflatten(treespec)  # type: ignore[arg-type]
    return checked(treespec).unflatten(leaves)


def tree_iter(
    tree: PyTree, is_leaf: IsLeaf = None, *, none_is_leaf: bool = True, namespace: str = ""
) -> Iterator[Any]:
    """Go through the leaves one by one, without listing them.

    Args:
        tree: Any tree.
        is_leaf, none_is_leaf, namespace: Say what a leaf is, as for `tree_flatten`.

    Returns:
        An iterator over the leaves, in the order of `tree_flatten`.

    >>> next(tree_iter({"a": [1, 2]}))
    1
    """
    return optree_private.iterate(tree, *arguments(is_leaf, none_is_leaf, namespace))


def tree_leaves(
    tree: PyTree, is_leaf: IsLeaf = None, *, none_is_leaf: bool = True, namespace: str = ""
) -> list[Any]:
    """List a tree's leaves.

    Args:
        tree: Any tree.
        is_leaf, none_is_leaf, namespace: Say what a leaf is, as for `tree_flatten`.

    Returns:
        The leaves, depth first and in insertion order.

    >>> tree_leaves({"a": [1, None]}, none_is_leaf=False)
    [1]
    """
    return optree_private.flatten(tree, *arguments(is_leaf, none_is_leaf, namespace))[0]


def tree_structure(
    tree: PyTree, is_leaf: IsLeaf = None, *, none_is_leaf: bool = True, namespace: str = ""
) -> TreeSpec:
    """Describe a tree without its leaves.

    Args:
        tree: Any tree.
        is_leaf, none_is_leaf, namespace: Say what a leaf is, as for `tree_flatten`.

    Returns:
        The treespec.

    >>> tree_structure({"a": [1, 2]}).num_leaves
    2
    """
    return wrap(optree_private.flatten(tree, *arguments(is_leaf, none_is_leaf, namespace))[1])


def tree_is_leaf(
    tree: PyTree, is_leaf: IsLeaf = None, *, none_is_leaf: bool = True, namespace: str = ""
) -> bool:
    """Tell a leaf from a node.

    Args:
        tree: Any value.
        is_leaf, none_is_leaf, namespace: Say what a leaf is, as for `tree_flatten`.

    Returns:
        True for a leaf. An empty container is a node.

    >>> tree_is_leaf("text"), tree_is_leaf([])
    (True, False)
    """
    return optree_private.is_leaf(tree, *arguments(is_leaf, none_is_leaf, namespace))


def arg_tree_leaves(*args: PyTree, **kwargs: PyTree) -> list[Any]:
    """List the leaves of a call's arguments.

    Args:
        args, kwargs: Any trees.

    Returns:
        The leaves of `args`, and then those of `kwargs`.

    >>> arg_tree_leaves(1, [2], scale={"by": 3})
    [1, 2, 3]
    """
    return tree_leaves((args, kwargs))


def checked(treespec: object) -> TreeSpec:
    if not isinstance(treespec, TreeSpec):
        raise TypeError(f"expected a treevault.tree.TreeSpec, not {type(treespec)}")
    return treespec
