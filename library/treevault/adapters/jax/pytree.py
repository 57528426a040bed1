"""Types that a program has registered with `jax.tree_util`."""

from typing import Any

import jax

# JAX has no public way to list its registry. No other file uses `jax._src`.
from jax._src.tree_util import _registry

from treevault.objects.codecs import NodeCodec, Parts
from treevault.objects.records import keyed_parts
from treevault.objects.registry import default_name
from treevault_schemas.descriptions import Description


def class_named(name: str) -> type | None:
    # The last is the newest definition.
    return next((cls for cls in reversed(list(_registry)) if default_name(cls) == name), None)


def codec_for(cls: type, name: str) -> NodeCodec | None:
    if cls not in _registry or cls is type(None):
        return None

    def split(obj: Any) -> Parts:
        pairs, auxiliary = jax.tree_util.flatten_one_level_with_keys(obj)
        keyed = list(pairs)
        return keyed_parts([child for _, child in keyed], [key for key, _ in keyed], auxiliary)

    def build(parts: Parts) -> Any:
        return _registry[cls].from_iter(parts.context, parts.children)

    return NodeCodec(cls, name, Description("custom"), split, build)
