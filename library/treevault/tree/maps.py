"""Calling a function on each leaf."""

import functools
from collections import deque
from collections.abc import Callable
from types import UnionType
from typing import Any, TypeAlias, TypedDict, Unpack

from treevault.tree import optree_private
from treevault.tree.flatten import PyTree, tree_iter
from treevault.tree.namespaces import IsLeaf, arguments
from treevault.tree.treespec import flatten_up_to

Classes: TypeAlias = type | tuple[type, ...] | UnionType
Predicate: TypeAlias = Callable[[Any], bool]
Function: TypeAlias = Callable[[Any], Any]


class Options(TypedDict, total=False):
    none_is_leaf: bool
    namespace: str


def tree_map(
    func: Callable[..., Any],
    tree: PyTree,
    *rests: PyTree,
    is_leaf: IsLeaf = None,
    none_is_leaf: bool = True,
    namespace: str = "",
) -> PyTree:
    """Replace each leaf by `func(leaf, *others)`, which `rests` hold at the leaf's path.

    >>> tree_map(lambda x, y: x * y, {"a": 2, "b": 3}, {"b": [0], "a": 5})
    {'a': 10, 'b': [0, 0, 0]}
    """
    leaves, spec = optree_private.flatten(tree, *arguments(is_leaf, none_is_leaf, namespace))
    if not rests:
        return spec.unflatten(map(func, leaves))
    return spec.unflatten(map(func, leaves, *[flatten_up_to(spec, rest) for rest in rests]))


def tree_map_(
    func: Callable[..., Any],
    tree: PyTree,
    *rests: PyTree,
    is_leaf: IsLeaf = None,
    none_is_leaf: bool = True,
    namespace: str = "",
) -> PyTree:
    """Call `func` as `tree_map` does, for its effects alone, and return `tree`."""
    leaves, spec = optree_private.flatten(tree, *arguments(is_leaf, none_is_leaf, namespace))
    deque(map(func, leaves, *[flatten_up_to(spec, rest) for rest in rests]), maxlen=0)
    return tree


def map_only(type_or_types_or_pred: Classes | Predicate, /) -> Callable[[Function], Function]:
    """Make a function pass over values that are not of these types, or fail the predicate."""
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
    **options: Unpack[Options],
) -> PyTree:
    """Map the leaves that are of these types, or pass the predicate, and keep the others.

    >>> tree_map_only(int, abs, [-1, "a"])
    [1, 'a']
    """
    return tree_map(map_only(type_or_types_or_pred)(func), tree, is_leaf=is_leaf, **options)


def tree_map_only_(
    type_or_types_or_pred: Classes | Predicate,
    /,
    func: Function,
    tree: PyTree,
    is_leaf: IsLeaf = None,
    **options: Unpack[Options],
) -> PyTree:
    return tree_map_(map_only(type_or_types_or_pred)(func), tree, is_leaf=is_leaf, **options)


def tree_all(
    pred: Predicate, tree: PyTree, is_leaf: IsLeaf = None, **options: Unpack[Options]
) -> bool:
    return all(map(pred, tree_iter(tree, is_leaf, **options)))


def tree_any(
    pred: Predicate, tree: PyTree, is_leaf: IsLeaf = None, **options: Unpack[Options]
) -> bool:
    return any(map(pred, tree_iter(tree, is_leaf, **options)))


def tree_all_only(
    type_or_types: Classes,
    /,
    pred: Predicate,
    tree: PyTree,
    is_leaf: IsLeaf = None,
    **options: Unpack[Options],
) -> bool:
    return tree_all(lambda x: not isinstance(x, type_or_types) or pred(x), tree, is_leaf, **options)


def tree_any_only(
    type_or_types: Classes,
    /,
    pred: Predicate,
    tree: PyTree,
    is_leaf: IsLeaf = None,
    **options: Unpack[Options],
) -> bool:
    return tree_any(lambda x: isinstance(x, type_or_types) and pred(x), tree, is_leaf, **options)
