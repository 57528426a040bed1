"""JAX state that was stored in one spelling, respelled as the template has it.

An nnx model has three spellings: the module, its `nnx.state`, and the pure dict of that state.
Orbax and flax's msgpack add more, since they keep no classes. They store a struct as a dict without
its static fields, an empty node as None, the key 0 as '0', and a variable with or without a level
'value'. No rule here drops a saved value, or keeps a value of the template's that is state.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from treevault.adapters import stored_nnx
from treevault.loading.match_leaf import KEPT
from treevault.objects.codecs import NodeCodec
from treevault.objects.flatten import Splitter
from treevault_schemas.limits import DEFAULT_LIMITS
from treevault_schemas.tree.nodes import DICT, LIST, ZERO, Node, Tree
from treevault_schemas.tree.scalars import show
from treevault_schemas.tree.types import BUILT_IN, Types, describe

_BOX_KEYS = ("value", "raw_value")
"""What a variable's one child is called, and was called by earlier versions of flax."""


def unboxed(saved: Tree) -> Tree:
    """Return the value of a saved variable, for a template that has a bare array in its place."""
    return saved.children[0] if _is_box(saved) else unwrapped(saved)


def unwrapped(saved: Tree) -> Tree:
    """Return the value of a variable that was saved with its class, and other trees unchanged."""
    return saved.children[0] if stored_nnx.is_variable(saved) else saved


class Respeller:
    def __init__(self, splitter: Splitter, types: Types) -> None:
        self._splitter, self._types = splitter, types

    def respell(self, saved: Tree, template: Any, codec: NodeCodec, wanted: Node) -> Tree:
        """Return one saved level with the keys of `wanted`, and KEPT for what is never stored."""
        if codec.description.kind == "mapping" and stored_nnx.is_module(saved):
            saved = saved if stored_nnx.is_module(wanted) else stored_nnx.as_state(saved, template)
        elif stored_nnx.is_variable(saved) and "value" not in (wanted.keys or ()):
            saved = unwrapped(saved)
        if type(saved) is Node and saved.type == wanted.type:
            return _with_keys_of(saved, wanted) if saved.type == DICT else saved
        if saved is None and wanted.type not in BUILT_IN and self._holds_nothing(template):
            return KEPT
        kind = describe(saved.type, self._types).kind if type(saved) is Node else None
        static = codec.static_fields(template) if codec.static_fields else ()
        is_variable = codec.static_fields and _items(wanted).keys() - static == {"value"}
        if is_variable and (_is_box(saved) or _is_bare_value(saved, kind, _items(wanted)["value"])):
            saved, kind = Node(DICT, [unboxed(saved)], ["value"]), "mapping"
        is_namedtuple = codec.description.kind == "namedtuple"
        if kind == "sequence" and is_namedtuple and len(saved.children) == len(wanted.children):
            return Node(DICT, saved.children, wanted.keys)
        if kind == "sequence" and codec.static_fields and wanted.keys:
            saved, kind = Node(DICT, saved.children, range(len(saved.children))), "mapping"
        if kind != "mapping":
            return saved
        if wanted.type == LIST and _is_numbered(saved):
            items = _items(saved)
            return Node(LIST, [items[str(index)] for index in range(len(items))])
        saved = _with_keys_of(saved, wanted)
        if codec.description.kind == "mapping":
            return saved
        return self._completed(saved, wanted, codec, static)

    def _completed(
        self, saved: Node, wanted: Node, codec: NodeCodec, static: Collection[Any]
    ) -> Node:
        items = _items(saved)
        for key, child in _items(wanted).items():
            if key not in items:
                may_lack = child is not None or codec.static_fields
                if key in static or (may_lack and self._holds_nothing(child)):
                    items[key] = KEPT
            elif items[key] is None and type(child) is tuple and not child:
                items[key] = KEPT
            elif codec.stores_only_arrays:
                items[key] = self._unfiltered(items[key], child)
        return replace(saved, children=list(items.values()), keys=list(items))

    def _unfiltered(self, saved: Tree, template: Any) -> Tree:
        """Put KEPT for each None that stands for a leaf of the template other than an array."""
        codec = self._splitter.node_codec(template)
        if codec is None:
            return (
                KEPT
                if saved is None and not self._splitter.framework_for(type(template))
                else saved
            )
        if type(saved) is not Node or codec.stores_only_arrays or codec.adopt:
            return saved
        wanted = self._splitter.node(codec, codec.split(template))
        held, saved = _items(wanted), _with_keys_of(saved, wanted)
        children = [
            self._unfiltered(child, held[key]) if key in held else child
            for key, child in _items(saved).items()
        ]
        return replace(saved, children=children)

    def _holds_nothing(self, template: Any, depth: int = 0) -> bool:
        codec = self._splitter.node_codec(template)
        if codec is None or codec.adopt or depth > DEFAULT_LIMITS.depth:
            return template is None
        parts = codec.split(template)
        static = codec.static_fields(template) if codec.static_fields else ()
        return codec.name != ZERO and all(
            key in static or self._holds_nothing(child, depth + 1)
            for key, child in zip(
                parts.keys or range(len(parts.children)), parts.children, strict=True
            )
        )


def _is_box(saved: Tree) -> bool:
    is_single = type(saved) is Node and saved.type == DICT and len(saved.children) == 1
    return is_single and saved.keys[0] in _BOX_KEYS


def _is_bare_value(saved: Tree, kind: str | None, held: Any) -> bool:
    """Whether the saved tree is the value of a variable that now holds `held`, with no variable
    around it: an array, a number, a PRNG key, or a container where `held` is one."""
    if kind is None:
        return saved is not None
    if saved.type in BUILT_IN and type(held) in (dict, list, tuple):
        return True
    return kind == "custom" and "value" not in (saved.keys or ())


def _is_numbered(saved: Node) -> bool:
    return set(saved.keys or ()) == {str(index) for index in range(len(saved.children))}


def _items(node: Node) -> dict[Any, Any]:
    return dict(zip(node.keys or range(len(node.children)), node.children, strict=True))


def _with_keys_of(saved: Node, wanted: Node) -> Node:
    """Turn '0' into 0 where only that is wanted, and 0 into '0' where it names an attribute."""
    if not saved.keys or saved.keys == wanted.keys:
        return saved
    held, keys = set(saved.keys), _items(wanted).keys()
    unpaired = [key for key in keys if key not in held]
    spellings: dict[Any, Any] = {show(key): key for key in unpaired if type(key) is int}
    if wanted.named:
        spellings = {int(key): key for key in unpaired if key.isascii() and key.isdigit()}
    return replace(
        saved, keys=[key if key in keys else spellings.get(key, key) for key in saved.keys]
    )
