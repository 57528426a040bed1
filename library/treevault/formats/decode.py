"""Checking the document that JSON and msgpack share, and turning it into a tree."""

import base64
from collections import ChainMap
from collections.abc import Mapping
from typing import Any, cast

from treevault.formats.body import bytes_leaf
from treevault.formats.descriptions import used_types
from treevault.formats.numbers import from_numbers, unnest
from treevault.formats.parsed import (
    MAX_NESTING,
    check_plain,
    parse_within,
    read_form,
    too_deep,
    too_many,
)
from treevault.formats.ties import Tie, resolve_ties
from treevault.transfer.sources import Source, bytes_of
from treevault.transfer.writer import Writer
from treevault_schemas.errors import InvalidInput
from treevault_schemas.json.strict import Fault
from treevault_schemas.manifest.content import Content
from treevault_schemas.tree.arrays import Array, Form, decode_form
from treevault_schemas.tree.nodes import DICT, LIST, ZERO, Node, Tree, descendants, zero_node
from treevault_schemas.tree.paths import check_key_lengths, entry
from treevault_schemas.tree.scalars import SCALAR_FORMS, Json, Scalar, decode_scalar
from treevault_schemas.tree.treespec import decode_treespec
from treevault_schemas.tree.types import (
    Types,
    check_node,
    check_scalar,
    decode_types,
    describe,
)

_HOLDERS = ("children", "items", "fields")
NODE_KEYS = ("$type", *_HOLDERS, "attributes", "context", "context_json")


def decode_document(
    data: Json, writer: Writer, known_types: Types, entries: Mapping[str, Array] | None = None
) -> Content:
    """Check a parsed document and turn it into a tree, emptying `data` to save memory.

    `entries` are the arrays of a file, which `$entry` may name.
    """
    own: Types = {}
    if type(data) is dict and "$types" in data:
        check_plain(data["$types"], strict=True)
        own = decode_types(data.pop("$types"))
    if type(data) is dict and list(data) == ["$tree"]:
        data = data["$tree"]
    types = ChainMap(cast(Any, own), cast(Any, known_types))
    decoder = _Decoder(writer, types, entries or {})
    if type(data) is dict and "$treespec" in data:
        tree = decoder.flat(data)
    else:
        try:
            tree = decoder.tree(data, 0)
        except InvalidInput as error:
            raise type(error).at(error.path or "", str(error)) from None
    if decoder.ties:
        tree = resolve_ties(tree, decoder.ties)
    return Content(tree, used_types(tree, types))


def decode_array(data: dict[str, Json], writer: Writer) -> Array | bytes:
    """Store an `$array` form. A streaming parser has already stored long bytes as an Array."""
    given = data.pop("$array")
    if type(given) is str:
        try:
            given = base64.b64decode(given, validate=True)
        except ValueError as error:
            raise InvalidInput(f"the string in $array is not base64: {error}") from None
    if type(given) in (bytes, Array):
        form = read_form(data)
        size = len(given) if type(given) is bytes else given.form.nbytes
        if size != form.nbytes:
            raise InvalidInput(f"{form} needs {form.nbytes} bytes, but {size} were given")
    else:
        form, given = _from_nested_numbers(data, given)
    if type(given) is Array:
        given.form = form
        return given
    if form.framework == "bytes":
        return bytes_leaf(writer, len(given), [given])
    return writer.array(form, Source([given]))


def _from_nested_numbers(flags: dict[str, Json], numbers: Json) -> tuple[Form, memoryview]:
    shape, items = unnest(numbers)
    form = read_form({"shape": list(shape)} | flags)
    # Lists cannot show the axes that follow an empty one, and need not show those before it.
    empty = not items and 0 in form.shape and shape in ((0,), form.shape[: len(shape)])
    if form.shape != shape and not empty:
        raise InvalidInput(f"the numbers have the shape {list(shape)}, not {list(form.shape)}")
    return form, memoryview(b"") if empty else bytes_of(from_numbers(items, form.dtype))


class _Decoder:
    """Decodes one document. Paths are built only while an error propagates, to keep it fast."""

    def __init__(self, writer: Writer, types: Types, entries: Mapping[str, Array]) -> None:
        self.writer, self.limits, self.types, self.entries = writer, writer.limits, types, entries
        self.ties: set[str | int] = set()
        self.count = 1

    def tree(self, data: Json, depth: int) -> Tree:
        if type(data) is list:
            node = Node(LIST, data)
        elif type(data) is not dict:
            return self.leaf(data)
        elif "$type" in data:
            node = self._typed(data)
        elif any(type(key) is str and key[:1] == "$" for key in data):
            return self.leaf(data)
        else:
            node = Node(DICT, list(data.values()), list(data))
            check_node(node, self.types)
        if depth >= self.limits.depth:
            raise too_deep(self.limits)
        check_key_lengths(node.keys, self.limits)
        self.count += len(node.children)
        if self.count > self.limits.nodes:
            raise too_many(self.limits)
        for index, child in enumerate(node.children):
            try:
                node.children[index] = self.tree(child, depth + 1)
            except InvalidInput as error:
                error.path = entry(node, index) + (error.path or "")
                raise
        return node

    def flat(self, data: dict[str, Json]) -> Tree:
        if set(data) != {"$treespec", "leaves"} or type(data["leaves"]) is not list:
            raise InvalidInput('the flat form is {"$treespec": […], "leaves": […]}')
        spec, given = data["$treespec"], data["leaves"]
        spec = parse_within(spec, self.limits) if type(spec) is str else spec
        check_plain(spec, strict=True, depth=2 * self.limits.depth + MAX_NESTING + 4)
        left = given[::-1]

        def next_leaf() -> Tree:
            if not left:
                raise InvalidInput(f"the treespec has more leaves than the {len(given)} given")
            return self.leaf(left.pop())

        tree = decode_treespec(spec, self.types, next_leaf, self.limits)
        if left:
            raise InvalidInput(
                f"the treespec has {len(given) - len(left)} leaves, but {len(given)} are given"
            )
        for item in descendants(tree):
            if type(item) is Node and item.context is not None:
                _settle_context(item)
        return tree

    def leaf(self, data: Json) -> Tree:
        if type(data) is dict and "$array" in data:
            return decode_array(data, self.writer)
        if type(data) in (dict, list):
            data = self._form(data)
        if type(data) is Fault:
            raise InvalidInput(data.cause)
        return bytes_leaf(self.writer, len(data), [data]) if type(data) is bytes else data

    def _form(self, data: Json) -> Tree:
        match data:
            case {"$tie": to} if len(data) == 1 and type(to) in (str, int):
                self.ties.add(to)
                return Tie(to)
            case {"$tie": _}:
                raise InvalidInput("a $tie holds the path of an array, and nothing beside it")
            case {"$entry": str(name)} if len(data) == 1 and name in self.entries:
                return self.entries[name]
            case dict() if not SCALAR_FORMS.isdisjoint(data):
                value = _scalar(data)
                check_scalar(value, self.types)
                return value
            case dict() if "$type" not in data:
                for key in data:
                    if type(key) is str and key[:1] == "$":
                        raise InvalidInput(
                            f"{key!r:.80} is no form that can stand here; write a dict with such "
                            'a key as {"$type": "builtins.dict", "items": [[key, value], …]}'
                        )
        raise InvalidInput("the flat form's leaves are arrays and scalars; nodes go in $treespec")

    def _typed(self, data: dict[str, Json]) -> Node:
        name = data["$type"]
        if type(name) is not str:
            raise InvalidInput("$type is a type name, such as 'builtins.tuple'")
        kind, fields, _ = describe(name, self.types)
        if unknown := [key for key in data if key not in NODE_KEYS]:
            raise InvalidInput(f"a node has no {unknown[0]!r:.80}; it has {', '.join(NODE_KEYS)}")
        if sum(key in data for key in _HOLDERS) != 1 and name != ZERO:
            raise InvalidInput(f"{name} needs exactly one of {', '.join(_HOLDERS)}")
        node = Node(name, [], context=data.get("context"))
        if "context_json" in data:
            if "context" in data or type(data["context_json"]) is not str:
                raise InvalidInput("context_json is a string of JSON, in place of context")
            node.context = parse_within(data["context_json"], self.limits)
        _settle_context(node)
        if "children" in data:
            if type(data["children"]) is not list:
                raise InvalidInput("children are a list")
            node.children = data["children"]
        if "items" in data or "fields" in data:
            node.named = "fields" in data
            node.keys, node.children = _pairs(data, "fields" if node.named else "items")
        if kind in ("namedtuple", "dataclass") and "items" not in data:
            _order_fields(node, fields)
        if "attributes" in data:
            if kind != "dataclass":
                raise InvalidInput("only a dataclass has attributes beyond its fields")
            keys, children = _pairs(data, "attributes")
            node.keys, node.children = [*(node.keys or ()), *keys], node.children + children
        check_node(node, self.types)
        return node


def _scalar(data: Json) -> Scalar:
    if type(data) is not str:
        check_plain(data, strict=False)
    return decode_scalar(data)


def _settle_context(node: Node) -> None:
    check_plain(node.context, strict=True)
    if node.type == ZERO:  # Equal Zeros get equal contexts, however they were spelled.
        node.context = zero_node(decode_form(node.context)).context


def _pairs(data: dict[str, Json], holder: str) -> tuple[list[Scalar], list[Json]]:
    given = data[holder]
    if type(given) is Fault:
        raise InvalidInput(given.cause)
    if type(given) is dict:
        return list(given), list(given.values())
    if type(given) is not list or any(type(p) is not list or len(p) != 2 for p in given):
        raise InvalidInput(f"{holder} are an object, or a list of [key, value] pairs")
    return [_scalar(key) for key, _ in given], [value for _, value in given]


def _order_fields(node: Node, fields: tuple[str, ...]) -> None:
    """Put the children in the order of the type's fields, each under its field's name."""
    if node.keys is None:
        if len(node.children) != len(fields):
            raise InvalidInput(
                f"{node.type} has the fields {list(fields)}, not {len(node.children)} children"
            )
    else:
        given = dict(zip(node.keys, node.children, strict=True))
        if len(node.keys) != len(fields) or given.keys() != set(fields):
            shown = [key for key in node.keys if type(key) is str]
            raise InvalidInput(f"{node.type} has the fields {list(fields)}, not {shown!r:.400}")
        node.children = [given[field] for field in fields]
    node.keys, node.named = fields, True
