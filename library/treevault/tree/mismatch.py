"""Saying where and why a tree does not fit a treespec. optree's own error prints whole trees."""

from collections import namedtuple
from typing import Any

import optree

from treevault.tree.key_entries import keystr
from treevault.tree.one_level import MAPPINGS, context_of, keys_of, type_of
from treevault_schemas.errors import TreeMismatch


def mismatch(spec: optree.PyTreeSpec, tree: Any) -> TreeMismatch | None:
    """Make the error that lists every place at which `tree` differs, or None if it fits."""
    faults: list[tuple[str, str]] = []
    pending = [("", spec, tree)]
    while pending:
        path, here, node = pending.pop()
        if (level := here.one_level()) is None:
            continue
        try:
            subtrees = level.flatten_up_to(node)
        except ValueError:
            faults.append((path, _cause(level, node)))
        else:
            paths = [path + keystr((key,)) for key in keys_of(here)]
            pending += reversed(list(zip(paths, here.children(), subtrees, strict=True)))
    return TreeMismatch.at_each("the tree does not fit the treespec", faults) if faults else None


def _cause(level: optree.PyTreeSpec, node: Any) -> str:
    expected, got = level.type, type(node)
    if expected in MAPPINGS and got in MAPPINGS:
        wanted = dict.fromkeys(level.entries())
        missing = [key for key in wanted if key not in node]
        extra = [key for key in node if key not in wanted]
        return "Node keys mismatch" + "".join(
            f"; {label} key(s): {keys!r:.400}"
            for label, keys in (("missing", missing), ("extra", extra))
            if keys
        )
    if got is not expected:
        what = "context" if type_of(level) is namedtuple and optree.is_namedtuple(got) else "type"
        return f"Node {what} mismatch; expected {expected!r}, but got {got!r}"
    if level.kind != optree.PyTreeKind.CUSTOM:
        return f"Node arity mismatch; expected {level.num_children}, but got {len(node)}"
    other = optree.tree_structure(
        node, lambda child: child is not node, none_is_leaf=True, namespace=level.namespace
    )
    if other.num_children != level.num_children:
        return f"Node arity mismatch; expected {level.num_children}, but got {other.num_children}"
    wanted, found = context_of(level), context_of(other)
    return f"Node context mismatch; expected {wanted!r:.200}, but got {found!r:.200}"
