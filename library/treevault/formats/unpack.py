"""A msgpack parser that hands array bytes to a Writer as they arrive.

The library's `Unpacker` holds each bin whole, and builds containers before anyone can count them.
"""

import io
import struct
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum

from treevault.formats.body import (
    bytes_leaf,
    check_end,
    pieces,
    take,
    uncounted_bytes_leaf,
)
from treevault.formats.decode import NODE_KEYS, decode_array
from treevault.formats.parsed import MAX_NESTING, check_plain, most_values, too_deep, too_many
from treevault.transfer.writer import Writer
from treevault_schemas.budget import reserve
from treevault_schemas.chunks.chunk import SMALL_LEAF
from treevault_schemas.errors import InvalidInput, TooLarge
from treevault_schemas.tree.arrays import Form
from treevault_schemas.tree.scalars import SCALAR_FORMS, Json, decode_scalar, show
from treevault_schemas.tree.treespec import LEAF_SPEC

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = {0xCA + at: struct.Struct(f">{code}") for at, code in enumerate("fdBHIQbhiq")}
_BINS = {0xC4: 1, 0xC5: 2, 0xC6: 4}
_STRINGS = {0xD9: 1, 0xDA: 2, 0xDB: 4}
_LISTS = {0xDC: 2, 0xDD: 4}
_MAPS = {0xDE: 2, 0xDF: 4}
"""These four tables map a type code to the width of the length that follows it."""
_LIST_BYTES, _ITEM_BYTES, _MAP_BYTES, _PAIR_BYTES = 160, 44, 400, 160
"""What a container takes in memory, with the node that is made from it and the numbers in it."""


class ExtType(InvalidInput):
    """The body has an ext type. No document has one, while flax writes every array as one."""


class _Place(Enum):
    TREE = "a node or a leaf"
    ARRAY = "the value of $array"
    PLAIN = "within a context, a scalar or a description, where $ means nothing to the parser"


_TREE, _ARRAY, _PLAIN = _Place
_PLACES = {"$array": _ARRAY, "$types": _PLAIN, "$treespec": _PLAIN}
_FORM_KEYS = {*NODE_KEYS, *Form._fields, *SCALAR_FORMS, *_PLACES}
_FORM_KEYS |= {"$tie", "$entry", "$tree", "leaves", "name", "data"}
"""A value under one of these keys may belong to a `$` form whose `$` key has not come yet."""
_UNSURE_KEYS = _FORM_KEYS - {"$tree", "leaves", "children"}
"""The keys under which nested values, too, may belong to a `$` form and not to the tree."""


def unpack(body: io.BufferedReader, writer: Writer) -> Json:
    """Parse the document, with an Array in the place of each `$array` form and each long bin."""
    if not body.peek(1):
        raise InvalidInput("there is no msgpack: the data is empty")
    parser = _Parser(body, writer)
    try:
        data = parser.value(_TREE, 3 * writer.limits.depth + MAX_NESTING + 4)
    except InvalidInput as error:
        raise type(error).at(_path(reversed(parser.trail)), str(error)) from None
    check_end(body)
    return data


class _Parser:
    def __init__(self, body: io.BufferedReader, writer: Writer) -> None:
        self.body, self.writer, self.limits = body, writer, writer.limits
        self.values_left = most_values(self.limits)
        self.arrays_left = self.nodes_left = self.limits.nodes
        self.unsure = 0
        """How many of the keys above this value are among `_UNSURE_KEYS`."""
        self.bytes_left = self.limits.manifest_bytes
        self.trail: list[tuple[Json, Json]] = []
        """After an error, each unfinished container and its key at fault, innermost first."""

    def value(self, place: _Place, depth_left: int) -> Json:
        code = (self.body.read(1) or take(self.body, 1))[0]
        if code < 0x80:
            return code
        if 0xA0 <= code < 0xC0:
            return self._string(code - 0xA0)
        if code < 0x90 or code in _MAPS:
            size = code - 0x80 if code < 0x90 else self._length(_MAPS[code])
            return self._map(size, _TREE if place is _TREE else _PLAIN, depth_left)
        if code < 0xA0 or code in _LISTS:
            size = code - 0x90 if code < 0xA0 else self._length(_LISTS[code])
            if place is _ARRAY and size and self.body.peek(1)[:1] in (b"\xc4", b"\xc5", b"\xc6"):
                return uncounted_bytes_leaf(self.writer, self._bins(size))
            return self._list(size, _TREE if place is _TREE else _PLAIN, depth_left)
        if code in _BINS:
            size = self._length(_BINS[code])
            if place is _PLAIN or (place is _TREE and size < SMALL_LEAF):
                return self._held(size)
            return bytes_leaf(self.writer, size, pieces(self.body, size))
        if number := _NUMBERS.get(code):
            return number.unpack(take(self.body, number.size))[0]
        if code >= 0xE0:
            return code - 0x100
        if code in _STRINGS:
            return self._string(self._length(_STRINGS[code]))
        if code in _CONSTANTS:
            return _CONSTANTS[code]
        if code == 0xC1:
            raise InvalidInput("the byte 0xc1 starts no msgpack value")
        raise ExtType(
            'msgpack ext types are not read; give an array as {"$array": bin, "dtype": …, '
            '"shape": …}, and import a flax file with `treevault import`'
        )

    def _length(self, width: int) -> int:
        return int.from_bytes(take(self.body, width))

    def _held(self, size: int) -> bytes:
        self.bytes_left -= size
        if self.bytes_left < 0:
            raise TooLarge(
                f"the data outside arrays passes the limit of {self.limits.manifest_bytes} bytes"
            )
        reserve(60 + size * (1 if size < SMALL_LEAF else 2))
        return take(self.body, size)

    def _string(self, size: int) -> str:
        try:
            data = self._held(size)
            if not data.isascii():
                reserve(30 + 4 * size)
            return data.decode()
        except UnicodeDecodeError:
            raise InvalidInput("a string is not UTF-8; bytes go in a bin") from None

    def _bins(self, count: int) -> Iterator[bytes]:
        self._open(count, 1)
        for _ in range(count):
            if (width := _BINS.get(self._length(1))) is None:
                raise InvalidInput("a list in $array holds either bins or numbers")
            yield from pieces(self.body, self._length(width))

    def _open(self, size: int, depth_left: int) -> None:
        self.values_left -= size + 1
        if self.values_left < 0:
            raise too_many(self.limits)
        if not depth_left:
            raise too_deep(self.limits)

    def _count(self, nodes: int) -> None:
        """Count only what is surely a node or a leaf, so that no valid tree is refused."""
        if not self.unsure:
            self.nodes_left -= nodes
            if self.nodes_left < 0:
                raise too_many(self.limits)

    def _list(self, size: int, place: _Place, depth_left: int) -> list[Json]:
        self._open(size, depth_left)
        if place is _TREE:
            self._count(size)
            if size > self.limits.nodes + 64:  # It may be a shape.
                raise too_many(self.limits)
        reserve(_LIST_BYTES + _ITEM_BYTES * size)
        items: list[Json] = []
        try:
            for _ in range(size):
                items.append(item := self.value(place, depth_left - 1))
                if item == []:  # As in JSON, it costs what a list of one item does.
                    self.values_left -= 1
        except InvalidInput:
            self.trail.append((items, len(items)))
            raise
        return items

    def _map(self, size: int, place: _Place, depth_left: int) -> Json:
        before = self.values_left, self.bytes_left
        self._open(size + 1, depth_left)
        reserve(_MAP_BYTES + _PAIR_BYTES * size)
        data: dict[Json, Json] = {}
        for _ in range(size):
            key = self.value(_PLAIN, depth_left - 1)
            if type(key) is not str:
                check_plain(key, strict=False)
                key = decode_scalar(key)
            if key in data:
                raise InvalidInput(f"the key {show(key):.200} occurs twice")
            inner = _PLACES.get(key, _TREE) if place is _TREE else _PLAIN
            if "$value" in data or (key == "context" and "$type" in data):
                inner = _PLAIN
            if inner is _TREE and key not in _FORM_KEYS:
                self._count(1)
            unsure = key in _UNSURE_KEYS
            self.unsure += unsure
            try:
                data[key] = self.value(inner, depth_left - 1)
            except InvalidInput:
                self.trail.append((data, key))
                raise
            self.unsure -= unsure
        # The values that are freed here no longer count against the limit.
        if place is _TREE and "$array" in data:
            leaf = decode_array(data, self.writer)
            self.values_left, self.arrays_left = before[0], self.arrays_left - 1
            if self.arrays_left < 0:
                raise too_many(self.limits)
            if type(leaf) is bytes:
                self.bytes_left -= len(leaf)
                reserve(len(leaf))
            return leaf
        if place is _PLAIN and data == LEAF_SPEC and list(data) == list(LEAF_SPEC):
            self.values_left, self.bytes_left = before
            return LEAF_SPEC
        return data


def _path(trail: Iterator[tuple[Json, Json]]) -> str:
    """The path in the tree, as far as the part of the document that was read tells it."""
    path = ""
    with suppress(StopIteration, InvalidInput):
        for container, key in trail:
            if type(container) is list:
                path += f"[{key}]"
            elif "$type" in container and key in ("children", "items", "fields", "attributes"):
                holder, inner = next(trail)
                if type(holder) is list and key != "children":
                    pair, at = next(trail)
                    if type(pair) is not list or at != 1:
                        break
                    inner = decode_scalar(pair[0])
                named = key in ("fields", "attributes") and type(inner) is str
                path += f".{inner}" if named else f"[{show(inner)}]"
            elif key != "$tree":
                if any(type(k) is str and k[:1] == "$" and k != "$types" for k in container):
                    break
                if type(key) is str and key[:1] == "$":
                    break
                path += f"[{show(key)}]"
    return path
