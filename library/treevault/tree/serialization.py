"""Treespecs as text: the protocol 1 JSON of torch and of manifests."""

import json
from collections import defaultdict, deque, namedtuple
from collections.abc import Iterator, Mapping
from types import NoneType
from typing import Any

from optree import is_structseq_class

from treevault.objects.codecs import Codec, NodeCodec, Parts
from treevault.objects.flatten import Splitter
from treevault.objects.freezing import decode_context, freeze, thaw
from treevault.objects.lookup import codec_for, codec_named, name_of
from treevault.objects.registry import NodeFunctions
from treevault.objects.user_classes import custom_codec
from treevault.tree import namespaces
from treevault.tree.discovered import KEYED, entries_of
from treevault.tree.key_entries import KeyEntry
from treevault.tree.one_level import MAPPINGS, keys_of
from treevault.tree.spec import TreeSpec, assemble, treespec_leaf
from treevault.tree.traversal import checked
from treevault_schemas.errors import InvalidInput, UnknownType
from treevault_schemas.json.strict import parse_json
from treevault_schemas.limits import UNLIMITED, Limits
from treevault_schemas.tree.nodes import Node, Tree, descendants
from treevault_schemas.tree.paths import entry
from treevault_schemas.tree.treespec import decode_treespec, encode_treespec
from treevault_schemas.tree.types import BUILT_IN, Description

_NONE = "treevault.None"
"""The type name of None, which is a node with `none_is_leaf=False` and never in torch."""

_LIMITS = Limits(depth=256, key_length=UNLIMITED.key_length)
_NATIVE = NodeFunctions(lambda node: (node, None), lambda children, _: children)
"""Stands in for the functions of a node that optree traverses itself."""


class NotRegistered(UnknownType, NotImplementedError):
    """A type name is unknown. Programs written for torch catch it as NotImplementedError."""


def treespec_dumps(treespec: TreeSpec, protocol: int | None = None) -> str:
    """Write a treespec as JSON text, which torch reads too.

    Args:
        treespec: The structure to write.
        protocol: The version of the text. The only one is 1.

    Returns:
        The text, for `treespec_loads`.

    Raises:
        Unsupported: A key or a context could not be read back, such as one with a function.

    >>> treespec_dumps(TreeSpec(list, None, []))
    '[1, {"type": "builtins.list", "context": "null", "children_spec": []}]'
    """
    splitter = Splitter()

    def as_node(spec: TreeSpec, path: str) -> Tree:
        try:
            node = _node(spec, splitter)
        except InvalidInput as error:
            raise type(error).at(path, str(error)) from None
        node.children = [
            None if child.is_leaf() else as_node(child, f"{path}{key}")
            for key, child in zip(keys_of(spec._spec), node.children, strict=True)
        ]
        return node

    _check_protocol(1 if protocol is None else protocol)
    tree = None if checked(treespec).is_leaf() else as_node(treespec, "")
    return json.dumps(encode_treespec(tree, splitter.types))


def treespec_loads(serialized: str, *, none_is_leaf: bool = True, namespace: str = "") -> TreeSpec:
    """Read a treespec from JSON text. The classes that it names are looked up, never imported.

    Args:
        serialized: What `treespec_dumps`, torch or a manifest wrote.
        none_is_leaf, namespace: The options with which the tree was flattened.

    Returns:
        The treespec.

    Raises:
        UnknownType: The text names a class that is not registered.
        InvalidInput: The text is no treespec.

    >>> treespec_loads('[1, {"type": "builtins.dict", "context": "[]", "children_spec": []}]')
    TreeSpec(dict, [], [])
    """
    data = parse_json(serialized, "the treespec", nan=True)
    if isinstance(data, list) and len(data) == 2:
        _check_protocol(data[0])
    known = _Known(namespace)
    tree = decode_treespec(data, known, lambda: None, _LIMITS)
    none_is_leaf &= not any(node and node.type == _NONE for node in descendants(tree))
    leaf = treespec_leaf(none_is_leaf=none_is_leaf)

    def as_spec(node: Node, path: str) -> TreeSpec:
        children = [
            leaf if child is None else as_spec(child, path + entry(node, index))
            for index, child in enumerate(node.children)
        ]
        try:
            cls, context, keys = _level(node, known.codec(node.type))
            return assemble(cls, context, children, keys, none_is_leaf, namespace)
        except InvalidInput as error:
            raise type(error).at(path, str(error)) from None

    return leaf if tree is None else as_spec(tree, "")


def treespec_pprint(treespec: TreeSpec) -> str:
    """Print a treespec as its tree, with an asterisk for each leaf.

    Args:
        treespec: The structure to print.

    Returns:
        The text.

    >>> treespec_pprint(TreeSpec(dict, ["w"], [treespec_leaf()]))
    "{'w': *}"
    """
    # A leaf's treespec prints as an asterisk.
    return repr(checked(treespec).unflatten([treespec_leaf()] * treespec.num_leaves))


def _check_protocol(protocol: object) -> None:
    if protocol != 1:
        raise InvalidInput(f"Unknown protocol {protocol!r:.40}; the only one is 1")


def _codec(cls: type, namespace: str) -> NodeCodec:
    known = namespaces.by_class(cls, namespace)
    if cls is NoneType:
        return custom_codec(cls, _NONE, _NATIVE)
    if known and known.functions and known.name not in BUILT_IN:
        return custom_codec(cls, known.name, known.functions)
    codec = codec_for(cls)
    if isinstance(codec, NodeCodec) and (
        cls in (*namespaces.FIXED, *KEYED) or hasattr(cls, "_fields")
    ):
        return codec
    return custom_codec(cls, known.name if known else name_of(cls), _NATIVE)


def _node(spec: TreeSpec, splitter: Splitter) -> Node:
    cls, context, keys = spec.type, spec.context, None
    if cls is namedtuple:
        cls, context = context, None
        keys = cls._fields
    elif cls in MAPPINGS:
        context, keys = context if cls is defaultdict else (None, context)
    codec = _codec(cls, spec.namespace)
    named = spec.type is namedtuple
    if cls in KEYED and codec.name in BUILT_IN:
        context, keys, named = None, context, codec.description.kind != "mapping"
    if cls is defaultdict or codec.dump_context is None:
        freeze(context)  # Refuses functions, for which a checkpoint would hold stand-ins.
    return splitter.node(codec, Parts(spec.children(), keys, named, context))


def _level(node: Node, codec: NodeCodec) -> tuple[Any, Any, list[KeyEntry] | None]:
    """Return the type, context and keys of the node's TreeSpec."""
    cls, kind, context = codec.cls, codec.description.kind, node.context
    keys: list[Any] = [thaw(key) for key in node.keys or ()]
    if kind == "namedtuple":
        return namedtuple, cls, None
    if cls in MAPPINGS and cls is not defaultdict:
        return cls, keys, None
    if cls in KEYED and codec.name in BUILT_IN:
        return cls, keys, entries_of(keys, node.named)
    if codec.load_context:
        context = codec.load_context(context, thaw)
    elif cls is not deque:
        context = decode_context(context)
    if cls is defaultdict:
        return cls, [context, keys], None
    return cls, context, entries_of(keys, node.named)


class _Known(Mapping[str, Description]):
    """The types of this program, each looked up when a treespec first names it."""

    def __init__(self, namespace: str) -> None:
        namespaces.resolve(namespace)
        self._namespace = namespace
        self._nodes = {_NONE: _codec(NoneType, namespace)}

    def codec(self, name: str) -> NodeCodec:
        if name not in self._nodes:
            known = namespaces.by_name(name, self._namespace)
            self._nodes[name] = _codec(known.cls if known else _named(name).cls, self._namespace)
        return self._nodes[name]

    def __getitem__(self, name: str) -> Description:
        known = namespaces.by_name(name, self._namespace)
        if name == _NONE or (known and (known.functions or is_structseq_class(known.cls))):
            return self.codec(name).description
        return _named(name).description

    def __iter__(self) -> Iterator[str]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)


def _named(name: str) -> Codec:
    try:
        return codec_named(name)
    except UnknownType:
        raise NotRegistered(
            f"{name:.200} is not registered: pass the class to treevault.register or to "
            "treevault.tree.register_pytree_node"
        ) from None
