"""Calling a function on each leaf."""

import functools
from collections import deque
from collections.abc import Callable
from types import UnionType
from typing import Any, TypeAlias

from treevault.tree import optree_private
from treevault.tree.namespaces import IsLeaf, arguments, leaf_classes
from treevault.tree.spec import flatten_up_to
from treevault.tree.traversal import PyTree, tree_iter

Classes: TypeAlias = type | tuple[type, ...] | UnionType
Predicate: TypeAlias = Callable[[Any], bool]
Function: TypeAlias = Callable[[Any], Any]


class _Misfit(Exception):
    """Two trees differ in structure at the node that is being mapped."""


def tree_map(
    func: Callable[..., Any],
    tree: PyTree,
    *rests: PyTree,
    is_leaf: IsLeaf = None,
    none_is_leaf: bool = True,
    namespace: str = "",
) -> PyTree:
    """Make a tree of the same structure, with `func(leaf, *others)` in place of each leaf.

    Args:
        func: Takes a leaf of `tree`, and what each of `rests` holds at that leaf's path.
        tree: Gives the structure.
        rests: Trees of that structure. They may have a subtree where `tree` has a leaf.
        is_leaf, none_is_leaf, namespace: Say what a leaf is, as for `tree_flatten`.

    Returns:
        The new tree.

    Raises:
        TreeMismatch: One of `rests` has another structure.

    >>> tree_map(lambda x, y: x * y, {"a": 2, "b": 3}, {"b": [0], "a": 5})
    {'a': 10, 'b': [0, 0, 0]}
    """
    if is_leaf is None and none_is_leaf and not namespace:
        if not rests:
            return _map_one(func, tree, leaf_classes())
        if len(rests) == 1:
            try:
                return _map_two(func, tree, rests[0], leaf_classes())
            except _Misfit:
                pass  # The general path lists every place that differs, before it calls `func`.
    return _map_any(func, tree, rests, arguments(is_leaf, none_is_leaf, namespace))


def _map_any(func: Callable[..., Any], tree: PyTree, rests: Any, options: Any) -> PyTree:
    leaves, spec = optree_private.flatten(tree, *options)
    return spec.unflatten(map(func, leaves, *[flatten_up_to(spec, rest) for rest in rests]))


# Most trees are dicts, lists and tuples. Mapping those in one pass, with no treespec, takes half
# of optree's time. Any other node goes to optree.


def _map_one(func: Function, node: PyTree, leaves: set[type]) -> PyTree:
    cls = type(node)
    if cls is dict:
        mapped = node.copy()
        for key, child in mapped.items():
            mapped[key] = func(child) if type(child) in leaves else _map_one(func, child, leaves)
        return mapped
    if cls is list or cls is tuple:
        items = []
        for child in node:
            items.append(func(child) if type(child) in leaves else _map_one(func, child, leaves))
        return items if cls is list else tuple(items)
    return func(node) if node is None else _map_any(func, node, (), arguments(None, True, ""))


def _map_two(func: Callable[..., Any], node: PyTree, other: PyTree, leaves: set[type]) -> PyTree:
    cls = type(node)
    if cls is dict and type(other) is dict and len(node) == len(other):
        mapped = node.copy()
        for key, child in mapped.items():
            if key not in other:
                raise _Misfit
            if type(child) in leaves:
                mapped[key] = func(child, other[key])
            else:
                mapped[key] = _map_two(func, child, other[key], leaves)
        return mapped
    if (cls is list or cls is tuple) and type(other) is cls and len(node) == len(other):
        items = []
        for child, twin in zip(node, other):  # noqa: B905 (the keyword doubles a short list's time)
            is_leaf = type(child) in leaves
            items.append(func(child, twin) if is_leaf else _map_two(func, child, twin, leaves))
        return items if cls is list else tuple(items)
    if node is None:
        return func(node, other)
    children, spec = optree_private.flatten(node, *arguments(None, True, ""))
    try:
        twins = spec.flatten_up_to(other)
    except ValueError:
        raise _Misfit from None
    return spec.unflatten(map(func, children, twins))


def tree_map_(
    func: Callable[..., Any],
    tree: PyTree,
    *rests: PyTree,
    is_leaf: IsLeaf = None,
    none_is_leaf: bool = True,
    namespace: str = "",
) -> PyTree:
    """Call `func` on each leaf for its effects alone.

    Args:
        func: Takes a leaf of `tree`, and what each of `rests` holds at that leaf's path.
        tree: Any tree.
        rests: Trees of the same structure, as for `tree_map`.
        is_leaf, none_is_leaf, namespace: Say what a leaf is, as for `tree_flatten`.

    Returns:
        `tree` itself.

    Raises:
        TreeMismatch: One of `rests` has another structure.

    >>> tree_map_(print, [1])
    1
    [1]
    """
    leaves, spec = optree_private.flatten(tree, *arguments(is_leaf, none_is_leaf, namespace))
    deque(map(func, leaves, *[flatten_up_to(spec, rest) for rest in rests]), maxlen=0)
    return tree


def map_only(type_or_types_or_pred: Classes | Predicate, /) -> Callable[[Function], Function]:
    """Make a decorator under which a function changes only some values, and returns the others.

    Args:
        type_or_types_or_pred: The class or classes of the values to change, or a predicate.

    Returns:
        The decorator, for a function of one value.

    Raises:
        TypeError: The argument is neither classes nor a predicate.

    >>> map_only(int)(abs)("text")
    'text'
    """
    which = type_or_types_or_pred
    if isinstance(which, type | tuple | UnionType):
        return map_only(lambda leaf: isinstance(leaf, which))
    if not callable(which):
        raise TypeError(f"expected a type, a tuple of types or a predicate, not {which!r:.80}")
    return lambda func: functools.wraps(func)(lambda leaf: func(leaf) if which(leaf) else leaf)


def tree_map_only(
    type_or_types_or_pred: Classes | Predicate,
    /,
    func: Function,
    tree: PyTree,
    is_leaf: IsLeaf = None,
    *,
    none_is_leaf: bool = True,
    namespace: str = "",
) -> PyTree:
    """Map some of the leaves, and keep the others.

    Args:
        type_or_types_or_pred: The class or classes of the leaves to map, or a predicate.
        func: Takes one of those leaves, and returns its replacement.
        tree: Any tree.
        is_leaf, none_is_leaf, namespace: Say what a leaf is, as for `tree_flatten`.

    Returns:
        The new tree.

    >>> tree_map_only(int, abs, [-1, "a"])
    [1, 'a']
    """
    func = map_only(type_or_types_or_pred)(func)
    return tree_map(func, tree, is_leaf=is_leaf, none_is_leaf=none_is_leaf, namespace=namespace)


def tree_map_only_(
    type_or_types_or_pred: Classes | Predicate,
    /,
    func: Function,
    tree: PyTree,
    is_leaf: IsLeaf = None,
    *,
    none_is_leaf: bool = True,
    namespace: str = "",
) -> PyTree:
    """Call `func` on some of the leaves for its effects alone.

    Args:
        type_or_types_or_pred: The class or classes of the leaves to visit, or a predicate.
        func: Takes one of those leaves.
        tree: Any tree.
        is_leaf, none_is_leaf, namespace: Say what a leaf is, as for `tree_flatten`.

    Returns:
        `tree` itself.

    >>> tree_map_only_(int, print, [1, "a"])
    1
    [1, 'a']
    """
    func = map_only(type_or_types_or_pred)(func)
    return tree_map_(func, tree, is_leaf=is_leaf, none_is_leaf=none_is_leaf, namespace=namespace)


def tree_all(
    pred: Predicate,
    tree: PyTree,
    is_leaf: IsLeaf = None,
    *,
    none_is_leaf: bool = True,
    namespace: str = "",
) -> bool:
    """Test whether every leaf meets a condition.

    Args:
        pred: Takes a leaf.
        tree: Any tree.
        is_leaf, none_is_leaf, namespace: Say what a leaf is, as for `tree_flatten`.

    Returns:
        True if `pred` is true for every leaf, or there are no leaves.

    >>> tree_all(bool, {"a": 1, "b": [0]})
    False
    """
    return all(map(pred, tree_iter(tree, is_leaf, none_is_leaf=none_is_leaf, namespace=namespace)))


def tree_any(
    pred: Predicate,
    tree: PyTree,
    is_leaf: IsLeaf = None,
    *,
    none_is_leaf: bool = True,
    namespace: str = "",
) -> bool:
    """Test whether any leaf meets a condition.

    Args:
        pred: Takes a leaf.
        tree: Any tree.
        is_leaf, none_is_leaf, namespace: Say what a leaf is, as for `tree_flatten`.

    Returns:
        True if `pred` is true for at least one leaf.

    >>> tree_any(bool, {"a": 1, "b": [0]})
    True
    """
    return any(map(pred, tree_iter(tree, is_leaf, none_is_leaf=none_is_leaf, namespace=namespace)))


def tree_all_only(
    type_or_types: Classes,
    /,
    pred: Predicate,
    tree: PyTree,
    is_leaf: IsLeaf = None,
    *,
    none_is_leaf: bool = True,
    namespace: str = "",
) -> bool:
    """Test whether every leaf of some classes meets a condition.

    Args:
        type_or_types: The class or classes of the leaves to test.
        pred: Takes a leaf.
        tree: Any tree.
        is_leaf, none_is_leaf, namespace: Say what a leaf is, as for `tree_flatten`.

    Returns:
        True if `pred` is true for every such leaf, or there are none.

    >>> tree_all_only(int, bool, [1, ""])
    True
    """
    leaves = tree_iter(tree, is_leaf, none_is_leaf=none_is_leaf, namespace=namespace)
    return all(pred(leaf) for leaf in leaves if isinstance(leaf, type_or_types))


def tree_any_only(
    type_or_types: Classes,
    /,
    pred: Predicate,
    tree: PyTree,
    is_leaf: IsLeaf = None,
    *,
    none_is_leaf: bool = True,
    namespace: str = "",
) -> bool:
    """Test whether any leaf of some classes meets a condition.

    Args:
        type_or_types: The class or classes of the leaves to test.
        pred: Takes a leaf.
        tree: Any tree.
        is_leaf, none_is_leaf, namespace: Say what a leaf is, as for `tree_flatten`.

    Returns:
        True if `pred` is true for at least one such leaf.

    >>> tree_any_only(int, bool, [0, "a"])
    False
    """
    leaves = tree_iter(tree, is_leaf, none_is_leaf=none_is_leaf, namespace=namespace)
    return any(pred(leaf) for leaf in leaves if isinstance(leaf, type_or_types))
