"""Reading torch's registry of pytree nodes, which is private, without importing torch.

tests/library/tree/test_private.py fails when it moves.
"""

import sys
from collections.abc import Sized
from typing import Any

import optree

from treevault.objects.registry import NodeFunctions, Registration, default_name
from treevault.tree.key_entries import GetAttrKey, MappingKey, SequenceKey

MODULE = "torch.utils._pytree"

_OUR_KEYS: dict[str, Any] = {cls.__name__: cls for cls in (SequenceKey, MappingKey, GetAttrKey)}


def read_registry() -> tuple[dict[type, Registration], Sized, int] | None:
    """Return torch's nodes, its live table of them, and the length that the table had.

    Returns None until torch has been imported in full.
    """
    pytree: Any = sys.modules.get(MODULE)
    if not hasattr(pytree, "key_get"):  # The last name that the module defines.
        return None
    with pytree._NODE_REGISTRY_LOCK:
        nodes, names = dict(pytree.SUPPORTED_NODES), dict(pytree.SUPPORTED_SERIALIZED_TYPES)
    registrations = {
        cls: _registration(cls, node, names[cls], pytree)
        for cls, node in nodes.items()
        if isinstance(cls, type)
    }
    return registrations, pytree.SUPPORTED_NODES, len(nodes)


def our_key(key: Any) -> Any:
    """Turn one of torch's key entries into our equal of it, and leave any other as it is."""
    ours = _OUR_KEYS.get(type(key).__name__)
    if ours is None or type(key).__module__ != MODULE:
        return key
    return ours(getattr(key, ours.__match_args__[0]))


def _registration(cls: type, node: Any, naming: Any, pytree: Any) -> Registration:
    named = naming.serialized_type_name != pytree.NO_SERIALIZED_TYPE_NAME_FOUND
    name = naming.serialized_type_name if named else default_name(cls)
    if optree.is_namedtuple_class(cls) or optree.is_structseq_class(cls):
        return Registration(cls, name)
    functions = NodeFunctions(
        node.flatten_fn,
        node.unflatten_fn,
        naming.to_dumpable_context,
        naming.from_dumpable_context,
        node.flatten_with_keys_fn,
    )
    return Registration(cls, name, functions=functions)
