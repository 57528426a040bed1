"""Rebuilding a stored tree as it was saved, with its classes from the registry."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeAlias

from treevault.loading.options import Options
from treevault.loading.pending import PendingArrays
from treevault.objects.codecs import NodeCodec, Parts
from treevault.objects.flatten import classes_in
from treevault.objects.freezing import decode_context, thaw
from treevault.objects.lookup import class_named, codec_named
from treevault.objects.opaque import Opaque
from treevault.objects.user_classes import check_fields
from treevault_schemas.errors import InvalidInput, TreevaultError, UnknownType
from treevault_schemas.tree.arrays import Array, Form
from treevault_schemas.tree.nodes import Node, Tree
from treevault_schemas.tree.paths import entry
from treevault_schemas.tree.scalars import Member, Scalar, Value
from treevault_schemas.tree.types import BUILT_IN, Types, describe, type_names

Plan: TypeAlias = Callable[[], Any]
"""Builds a subtree, once its arrays have been read."""


def constant(value: Any) -> Plan:
    return lambda: value


class Rebuilder:
    """Plans a load, and collects all its faults. Planning reads no array and changes nothing."""

    def __init__(self, types: Types, options: Options, template: Any = None) -> None:
        self.types, self.options = types, options
        self.pending = PendingArrays(options.device)
        self.faults: list[tuple[str, InvalidInput]] = []
        self._template, self.has_template = template, template is not None
        self._codecs: dict[str, NodeCodec] = {}

    def rebuild(self, saved: Tree, path: str, convert: bool = True, owner: Hashable = None) -> Plan:
        """Plan a subtree as it was saved.

        `convert` says whether `framework=` applies. Arrays with different `owner`s share no memory.
        """
        try:
            if type(saved) is Array:
                form = self.converted(saved.form) if convert else saved.form
                return self.pending.new(saved, form, owner=owner)
            if type(saved) is Node:
                return self._node(saved, path, convert, owner)
            return constant(self.value(saved))
        except InvalidInput as error:
            return self.fault(path, error)

    def fault(self, path: str, error: InvalidInput) -> Plan:
        self.faults.append((path, error))
        return constant(None)

    def converted(self, form: Form) -> Form:
        wanted = self.options.framework
        if wanted is None or form.framework in (wanted, "bytes"):
            return form
        return Form(form.dtype, form.shape, wanted, form.order)

    def value(self, scalar: Scalar) -> Any:
        if not isinstance(scalar, Member | Value | tuple):
            return scalar
        try:
            return self.thaw(scalar)
        except UnknownType:
            if self.options.unknown != "opaque":
                raise
            name = "builtins.tuple" if isinstance(scalar, tuple) else scalar.type
            return Opaque(name, scalar, self._descriptions(type_names(scalar)))

    def thaw(self, scalar: Scalar, functions: Iterator[Any] | None = None) -> Any:
        return thaw(scalar, self._class_named, functions)

    def context(self, codec: NodeCodec, node: Node, functions: Iterator[Any] | None = None) -> Any:
        try:
            if codec.load_context:
                return codec.load_context(node.context, self.thaw)
            if node.type in BUILT_IN:
                return node.context
            return decode_context(node.context, lambda scalar: self.thaw(scalar, functions))
        except TreevaultError:
            raise
        except Exception as error:
            raise InvalidInput(f"the stored context does not fit {node.type}: {error!r}") from error

    def build(self, codec: NodeCodec, parts: Parts, path: str) -> Any:
        try:
            return codec.build(parts)
        except Exception as error:
            raise InvalidInput.at(
                path, f"the stored data does not make a {codec.name}: {error}"
            ) from error

    def open_node(self, node: Node) -> tuple[NodeCodec, Parts]:
        """Return a stored node's codec, and its keys and context as Python objects."""
        codec = self._codec(node.type)
        keys = node.keys
        if keys and not all(type(key) is str for key in keys):
            keys = [self.value(key) for key in keys]
        return codec, Parts([], keys, node.named, self.context(codec, node))

    def opaque(self, node: Node, children: list[Any]) -> Opaque:
        types = self._descriptions({node.type} | type_names(tuple(node.keys or ())))
        return Opaque(node.type, replace(node, children=children), types)

    def _node(self, node: Node, path: str, convert: bool, owner: Hashable) -> Plan:
        try:
            codec, parts = self.open_node(node)
        except InvalidInput as error:
            plans = self.children(node, path, convert, owner)  # Their faults are reported too.
            if not (isinstance(error, UnknownType) and self.options.unknown == "opaque"):
                raise
            return lambda: self.opaque(node, [plan() for plan in plans])
        is_one_value = codec.adopt is not None or codec.context_from == "both"
        plans = self.children(node, path, convert and not is_one_value, owner)
        return lambda: self.build(codec, parts._replace(children=[plan() for plan in plans]), path)

    def children(
        self, node: Node, path: str, convert: bool = True, owner: Hashable = None
    ) -> list[Plan]:
        return [
            self.rebuild(child, path + entry(node, i), convert, owner)
            for i, child in enumerate(node.children)
        ]

    def _codec(self, name: str) -> NodeCodec:
        if name not in self._codecs:
            codec = codec_named(name, self._class_named)
            if not isinstance(codec, NodeCodec):
                raise InvalidInput(f"{name} was saved as a node, and is now a value")
            check_fields(codec, describe(name, self.types))
            self._codecs[name] = codec
        return self._codecs[name]

    def _class_named(self, name: str) -> type:
        return self._template_classes.get(name) or class_named(name)

    @cached_property
    def _template_classes(self) -> dict[str, type]:
        return classes_in(self._template)

    def _descriptions(self, names: set[str]) -> Types:
        return {name: self.types[name] for name in names if name in self.types}
