"""The classes that are nodes without being registered here, because a vault opens them too."""

import argparse
import dataclasses
import sys
import types
from collections import Counter
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any

from treevault.objects.codecs import NodeCodec, Parts
from treevault.objects.freezing import decode_context, encode_context, freeze
from treevault.objects.lookup import codec_for, framework_for
from treevault.objects.markers import PerRank
from treevault.objects.opaque import Opaque
from treevault.objects.registry import NodeFunctions, is_namedtuple
from treevault.tree.fields import field_by_field
from treevault.tree.key_entries import GetAttrKey, KeyEntry, MappingKey, SequenceKey
from treevault_schemas.errors import InvalidInput
from treevault_schemas.tree.nodes import Node
from treevault_schemas.tree.scalars import Json

KEYED = (Counter, argparse.Namespace, types.SimpleNamespace)
"""The standard containers that torch takes for leaves. The context of each is its list of keys."""


def jax_nodes() -> Mapping[type, Any]:
    """Return JAX's live registry of nodes, which is empty until the program imports JAX."""
    if not sys.modules.get("jax"):
        return {}
    nodes: Mapping[type, Any] = import_module("treevault.adapters.jax.private").NODE_TYPES
    return nodes


def discover(cls: type) -> NodeFunctions | None:
    """Return the functions that traverse a class, or None if the class is a leaf."""
    if not isinstance(cls, type) or is_namedtuple(cls):
        return None  # optree opens a namedtuple, whose type in a TreeSpec is a function.
    if cls in jax_nodes():
        return _as_jax_does(cls)
    if cls in KEYED:
        return _by_keys(cls)
    if cls.__module__.partition(".")[0] in ("treevault", "treevault_schemas"):
        return _OUR_NODES.get(cls)
    if dataclasses.is_dataclass(cls) and not framework_for(cls):
        return field_by_field(cls)
    return None


def entries_of(keys: Any, named: bool) -> list[KeyEntry]:
    return [GetAttrKey(key) if named else MappingKey(key) for key in keys]


@cache
def _by_keys(cls: type) -> NodeFunctions:
    codec = codec_for(cls)
    assert isinstance(codec, NodeCodec)

    def flatten(obj: Any) -> tuple[list[Any], Any]:
        parts = codec.split(obj)
        return parts.children, parts.keys

    def flatten_with_keys(obj: Any) -> tuple[Any, Any]:
        children, keys = flatten(obj)
        return zip(entries_of(keys, cls is not Counter), children, strict=True), keys

    def unflatten(children: Any, keys: Any) -> Any:
        return codec.build(Parts(children, keys))

    return NodeFunctions(flatten, unflatten, flatten_with_keys=flatten_with_keys)


@cache
def _as_jax_does(cls: type) -> NodeFunctions:
    """Give the children that JAX gives, in its order. Static fields are part of the context."""
    from jax import tree_util

    def entry(key: Any, index: int) -> KeyEntry:
        if isinstance(key, tree_util.GetAttrKey):
            return GetAttrKey(key.name)
        if isinstance(key, tree_util.DictKey):
            return MappingKey(key.key)
        return SequenceKey(key.idx if isinstance(key, tree_util.SequenceKey) else index)

    def flatten_with_keys(obj: Any) -> tuple[Any, Any]:
        pairs, context = tree_util.flatten_one_level_with_keys(obj)
        return [(entry(key, index), child) for index, (key, child) in enumerate(pairs)], context

    node = jax_nodes()[cls]
    return NodeFunctions(
        node.to_iter,
        lambda children, context: node.from_iter(context, tuple(children)),
        _dump_jax_context,
        _load_jax_context,
        flatten_with_keys,
    )


def _dump_jax_context(context: Any) -> Json:
    freeze(context)  # Refuses functions, for which a context would hold stand-ins.
    return {"jax": encode_context(context)}


def _load_jax_context(data: Json) -> Any:
    # A manifest describes the same class with other children, which must not pass for JAX's.
    if not (isinstance(data, dict) and data.keys() == {"jax"}):
        raise InvalidInput("this node of JAX's was not written by treespec_dumps")
    return decode_context(data["jax"])


def _split_opaque(opaque: Opaque) -> tuple[list[Any], Opaque]:
    children = list(opaque.children.values())
    return children, _build_opaque([None] * len(children), opaque)


def _build_opaque(children: Any, opaque: Opaque) -> Opaque:
    if not isinstance(opaque.stored, Node):
        return opaque
    return dataclasses.replace(opaque, stored=dataclasses.replace(opaque.stored, children=children))


_OUR_NODES: dict[type, NodeFunctions] = {
    Opaque: NodeFunctions(
        _split_opaque,
        _build_opaque,
        flatten_with_keys=lambda node: (
            [(MappingKey(k), v) for k, v in node.children.items()],
            None,
        ),
    ),
    PerRank: NodeFunctions(
        lambda node: ([node.tree], node.if_resized),
        lambda children, if_resized: PerRank(next(iter(children)), if_resized),
        flatten_with_keys=lambda node: ([(GetAttrKey("tree"), node.tree)], node.if_resized),
    ),
}
