"""A stored tree as JAX's own tools see it: without its classes and their static fields."""

from dataclasses import replace

from treevault.adapters.stored_nnx import as_state, is_module
from treevault_schemas.tree.nodes import Node, Tree, descendants, form_of
from treevault_schemas.tree.scalars import FUNCTION, Value
from treevault_schemas.tree.types import Types, describe

PRNG_KEY = "jax.key"


def without_static(tree: Tree, types: Types) -> Tree:
    """Drop the static fields. An nnx module becomes the nested dicts of its `nnx.state`."""
    if type(tree) is not Node or form_of(tree):
        return tree
    if is_module(tree):
        tree = as_state(tree, {})
    description = describe(tree.type, types)
    if description.kind != "dataclass":
        return replace(tree, children=[without_static(child, types) for child in tree.children])
    kept = {
        key: without_static(child, types)
        for key, child in zip(tree.keys or (), tree.children, strict=True)
        # Older checkpoints do not list static fields, but a function can only be one.
        if key in description.fields and key not in description.static and not _is_code(child)
    }
    return replace(tree, children=list(kept.values()), keys=list(kept))


def _is_code(tree: Tree) -> bool:
    items = list(descendants(tree))
    has_function = any(type(item) is Value and item.type == FUNCTION for item in items)
    return has_function and not any(map(form_of, items))
