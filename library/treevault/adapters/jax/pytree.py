"""Types that a program has registered with `jax.tree_util`."""

from dataclasses import fields, replace
from typing import Any

import jax

from treevault.adapters.jax.private import NODE_TYPES
from treevault.objects.codecs import NodeCodec, Parts
from treevault.objects.records import attributes_of, keyed_parts
from treevault.objects.registry import default_name
from treevault_schemas.tree.types import Description


def class_named(name: str) -> type | None:
    # The last is the newest definition.
    return next((cls for cls in reversed(list(NODE_TYPES)) if default_name(cls) == name), None)


def codec_for(cls: type, name: str) -> NodeCodec | None:
    if cls not in NODE_TYPES or cls is type(None):
        return None

    def split(obj: Any) -> Parts:
        pairs, auxiliary = jax.tree_util.flatten_one_level_with_keys(obj)
        keyed = list(pairs)
        return keyed_parts([child for _, child in keyed], [key for key, _ in keyed], auxiliary)

    def build(parts: Parts) -> Any:
        return NODE_TYPES[cls].from_iter(parts.context, parts.children)

    return NodeCodec(cls, name, Description("custom"), split, build, static_fields=lambda _: ())


def refine(codec: NodeCodec) -> NodeCodec:
    if codec.description.kind == "dataclass" and codec.cls in NODE_TYPES:
        return replace(codec, static_fields=static_fields)
    return codec


def static_fields(obj: Any) -> set[str]:
    """List the attributes of a dataclass that JAX does not take for its children."""
    entries = [entry for entry, _ in jax.tree_util.flatten_one_level_with_keys(obj)[0]]
    if any(isinstance(entry, jax.tree_util.FlattenedIndexKey) for entry in entries):
        return set()  # It does not say which they are.
    children = {jax.tree_util.keystr((entry,), simple=True) for entry in entries}
    held = {*attributes_of(obj), *(field.name for field in fields(obj))}
    # Names that are no attributes would make every attribute look static.
    return held - children if children <= held else set()
