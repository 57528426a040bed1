"""Types that a program has registered with torch: as pytree nodes, or as safe to load."""

from torch.utils import _pytree

from treevault.adapters.torch.subclasses import SUBCLASS, allowed_class, flattens_itself
from treevault.objects.codecs import NodeCodec
from treevault.objects.registry import NodeFunctions, default_name
from treevault.objects.user_classes import custom_codec


def name_of(cls: type) -> str | None:
    serialized = _pytree.SUPPORTED_SERIALIZED_TYPES.get(cls)
    if (
        serialized is None
        or serialized.serialized_type_name == _pytree.NO_SERIALIZED_TYPE_NAME_FOUND
    ):
        return None
    return serialized.serialized_type_name


def class_named(name: str) -> type | None:
    known = [*_pytree.SUPPORTED_SERIALIZED_TYPES, *_pytree.SUPPORTED_NODES]
    # A class that was defined twice, as in a notebook, is found by its newest definition.
    return next(
        (
            c
            for c in reversed(known)
            if isinstance(c, type) and name in (name_of(c), default_name(c))
        ),
        None,
    ) or allowed_class(name)


def codec_for(cls: type, name: str) -> NodeCodec | None:
    node = _pytree.SUPPORTED_NODES.get(cls)
    if node is None:
        return SUBCLASS if flattens_itself(cls) else None
    serialized = _pytree.SUPPORTED_SERIALIZED_TYPES.get(cls)
    dump, load = (
        (serialized.to_dumpable_context, serialized.from_dumpable_context)
        if serialized
        else (None, None)
    )
    return custom_codec(
        cls,
        name,
        NodeFunctions(node.flatten_fn, node.unflatten_fn, dump, load, node.flatten_with_keys_fn),
    )
