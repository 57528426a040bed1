"""Stored nnx modules and variables, read as `nnx.state` would give them. This needs no flax."""

from collections.abc import Iterator, Mapping
from typing import Any

from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.nodes import DICT, ZERO, Node, Tree, descendants, form_of, leaves
from treevault_schemas.tree.scalars import Json
from treevault_schemas.tree.types import BUILT_IN

_PRNG_KEY = "jax.key"


def is_module(saved: Tree) -> bool:
    return type(saved) is Node and "_pytree__state" in (saved.keys or ())


def is_variable(saved: Tree) -> bool:
    """Whether the node wraps one value, as `nnx.Param` and linen's `Partitioned` do."""
    if not (type(saved) is Node and saved.named and saved.keys and saved.keys[0] == "value"):
        return False
    return len(saved.keys) == 1 or (saved.type.startswith("flax.") and not is_module(saved))


def static_values(node: Node) -> dict[str, Json]:
    """Split a node's context into its static values, each under its path below the node."""
    match node.context:
        case {"$context": [_, list(names), list(values)]} if is_module(node):
            named = {f".{name}": value for name, value in zip(names, values, strict=False)}
            return {name: value for name, value in named.items() if "_pytree__" not in name}
    return {"": node.context}


def as_state(module: Node, template: Mapping[Any, Any]) -> Node:
    """Turn a stored module into nested dicts of its variables, for a state or a pure dict.

    A state lists a shared variable under one path only. So a subtree that the template lacks is
    left out if the template takes all of the subtree's arrays under other paths.
    """
    state: Node = _nested_dicts(module, template)
    return _without_aliases(state, template, set(_paired_arrays(state, template)))


def _nested_dicts(saved: Tree, template: Any) -> Tree:
    if type(saved) is not Node or is_variable(saved) or saved.type in (_PRNG_KEY, ZERO):
        return saved
    if not isinstance(template, Mapping | None):
        return saved
    wanted = template or {}
    # A dataclass stores its static fields as children. Other classes store them in the context.
    has_static_children = saved.named and saved.context is None and saved.type not in BUILT_IN
    # An nnx.List holds its items in the attributes "0", "1" and so on.
    is_list = saved.named and is_module(saved) and "_length" in (saved.keys or ())
    items = {}
    for key, child in _items(saved).items():
        if is_list and key.isdecimal() and key not in wanted:
            key = int(key)
        below = _nested_dicts(child, wanted.get(key))
        is_empty = below is None or (_is_dict(below) and not below.children)
        if key in wanted or not (is_empty or (has_static_children and not _holds_state(child))):
            items[key] = below
    return Node(DICT, list(items.values()), list(items))


def _holds_state(saved: Tree) -> bool:
    return any(form_of(item) or is_variable(item) for item in descendants(saved))


def _paired_arrays(state: Tree, template: Any) -> Iterator[int]:
    """Yield the `id` of each stored array that has a place in the template."""
    if not (_is_dict(state) and isinstance(template, Mapping)):
        yield from (id(leaf) for leaf in leaves(state) if type(leaf) is Array)
        return
    for key, child in _items(state).items():
        if key in template:
            yield from _paired_arrays(child, template[key])


def _without_aliases(state: Node, template: Mapping[Any, Any], paired: set[int]) -> Node:
    items = {}
    for key, child in _items(state).items():
        if key in template:
            is_level = _is_dict(child) and isinstance(template[key], Mapping)
            items[key] = _without_aliases(child, template[key], paired) if is_level else child
        elif not (held := leaves(child)) or any(id(leaf) not in paired for leaf in held):
            items[key] = child
    return Node(DICT, list(items.values()), list(items))


def _is_dict(saved: Tree) -> bool:
    return type(saved) is Node and saved.type == DICT


def _items(node: Node) -> dict[Any, Tree]:
    return dict(zip(node.keys or range(len(node.children)), node.children, strict=True))
