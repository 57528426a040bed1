"""All that is used of optree's private parts. tests/library/tree/test_private.py pins each.

Its extension module is called directly since, on a small tree, each Python call in between would
add a tenth to the time. Its pickled state is the only way to a custom node's treespec that needs no
instance of the node.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from optree import _C, PyTreeSpec

flatten = _C.flatten
is_leaf = _C.is_leaf
iterate = _C.PyTreeIter

Row: TypeAlias = tuple[Any, ...]
"""A node or leaf in optree's pickled state, where children come before their parent: its kind,
arity, context, custom keys, custom class, counts of leaves and of nodes, and original dict keys."""


def keep_insertion_order(namespace: str) -> None:
    _C.set_dict_insertion_ordered(True, namespace)


def rows_of(spec: PyTreeSpec) -> Sequence[Row]:
    rows: Sequence[Row] = spec.__getstate__()[0]  # type: ignore[index]
    return rows


def as_custom_node(
    children: PyTreeSpec, cls: type, context: Any, keys: tuple[Any, ...] | None, namespace: str
) -> PyTreeSpec:
    """Put a custom node in the place of the tuple at the root of `children`."""
    *rows, _ = rows_of(children)
    counts = children.num_leaves, children.num_nodes
    root = (0, children.num_children, context, keys, cls, *counts, None)
    spec: PyTreeSpec = PyTreeSpec.__new__(PyTreeSpec)
    spec.__setstate__(((*rows, root), children.none_is_leaf, namespace))  # type: ignore[attr-defined]
    return spec
