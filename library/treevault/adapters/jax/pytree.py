"""Types that a program has registered with `jax.tree_util`."""

import copy
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

import jax

from treevault.adapters.jax.private import NODE_TYPES
from treevault.objects.codecs import NodeCodec, Parts
from treevault.objects.registry import default_name
from treevault.objects.user_classes import attributes_of, keyed_parts
from treevault_schemas.tree.types import Description


def class_named(name: str) -> type | None:
    # Search backwards: a class that was defined again, as in a notebook, is registered last.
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

    return NodeCodec(
        cls,
        name,
        Description("custom"),
        split,
        build,
        context_from="template",
        static_fields=lambda _: (),
    )


def refine(codec: NodeCodec) -> NodeCodec:
    if codec.description.kind != "dataclass" or codec.cls not in NODE_TYPES:
        return codec
    names, static = codec.description.fields, set[str]()
    # The description is of the class, so ask a blank instance. Not every class can flatten one.
    with suppress(Exception):
        static = static_fields(codec.build(Parts.of(dict.fromkeys(names))))
    description = codec.description._replace(static=tuple(n for n in names if n in static))
    return replace(codec, description=description, static_fields=static_fields)


def static_fields(obj: Any) -> set[str]:
    """List the attributes of a dataclass that JAX does not take for its children."""
    entries = [entry for entry, _ in jax.tree_util.flatten_one_level_with_keys(obj)[0]]
    named = {jax.tree_util.keystr((entry,), simple=True) for entry in entries}
    held = {*attributes_of(obj), *(field.name for field in fields(obj))}
    if named <= held:
        return held - named
    return {name for name in held if _is_static(obj, name)}


def _is_static(obj: Any, name: str) -> bool:
    """For a class whose children are not named after its attributes: put a probe in the attribute
    of a copy, and see whether the probe comes out as a leaf."""
    probe = object()
    try:
        twin = copy.copy(obj)
        object.__setattr__(twin, name, probe)
        children = NODE_TYPES[type(obj)].to_iter(twin)[0]
        return not any(leaf is probe for leaf in jax.tree.leaves(list(children)))
    except Exception:  # The class looks into the attribute, so the attribute may hold children.
        return False
