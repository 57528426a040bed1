"""Estimates of the memory that a tree takes, and that parsing a JSON text does.

They follow CPython's sizes and err on the high side, which the server's tests check.
"""

import json
from sys import getsizeof
from typing import Any, NamedTuple

from treevault_schemas.budget import ACCOUNT, reserve
from treevault_schemas.chunks.chunk import Buffer
from treevault_schemas.json.strict import decode_text, parse_json
from treevault_schemas.limits import MiB
from treevault_schemas.manifest.content import Content
from treevault_schemas.manifest.parts import PartedShards
from treevault_schemas.tree.arrays import Array, Form, Sharded
from treevault_schemas.tree.nodes import LIST, Node, Tree
from treevault_schemas.tree.paths import entry
from treevault_schemas.tree.scalars import Json, Member, Value
from treevault_schemas.tree.treespec import LEAF_SPEC

_ARRAY_BYTES, _CHUNK_BYTES = 130, 300
_LEAF_SPEC = '{"type":null,"context":null,"children_spec":[]}'


class Weight(NamedTuple):
    nodes: int
    leaves: int
    arrays: int
    """An array counts once for each place that it has."""
    held: int
    """The tree's own objects take this many bytes."""
    records: int
    """This many of those bytes are the records of its arrays, shards and chunks."""
    text: int
    """Its keys, scalars, contexts and distinct forms take this many bytes as JSON."""
    forms: int
    """A form for each array takes this many bytes as JSON."""
    paths: int
    """The paths of its nodes and leaves take this many bytes together."""


def weigh(tree: Tree) -> Weight:
    nodes = leaves = arrays = held = records = text = form_text = paths = 0
    forms: dict[Form, int] = {}
    large: set[Array] = set()
    stack: list[tuple[Node, int]] = [(Node(LIST, [tree]), 0)]
    while stack:
        node, path = stack.pop()
        size, length = (
            _weigh_data([node.keys, node.context]) if node.keys or node.context else (0, 0)
        )
        nodes += 1
        held += 200 + 26 * len(node.children) + size
        text += len(node.type) + length
        paths += (path + 9) * len(node.children) + (length if node.keys else 0)
        for index, child in enumerate(node.children):
            if type(child) is Node:
                stack.append((child, path + _path_bytes(node, index) if child.children else 0))
                continue
            leaves += 1
            if type(child) is not Array:
                size, length = _weigh_data(child)
                held, text = held + size, text + length
                continue
            if child.form not in forms:
                size, length = _weigh_data(child.form)
                held, text, forms[child.form] = held + size, text + length, length
            arrays, form_text = arrays + 1, form_text + forms[child.form]
            if type(child.data) is tuple and len(child.data) == 1 and not child.data[0].base:
                records += _ARRAY_BYTES + _CHUNK_BYTES
            elif child not in large:
                large.add(child)
                records += _weigh_records(child)
    return Weight(nodes, leaves, arrays, held + records, records, text, form_text, paths)


def reserve_for(
    tree: Tree,
    path: str = "",
    *,
    node: int = 0,
    leaf: int = 0,
    array: int = 0,
    text: int = 0,
    paths: int = 0,
) -> None:
    """Reserve so many bytes for each node, leaf and array, and so many copies of text and paths."""
    if ACCOUNT.get():
        weight = weigh(tree)
        items = node * weight.nodes + leaf * weight.leaves + array * weight.arrays
        above = getsizeof(path) * (weight.nodes + weight.leaves) if path else 0
        reserve(items + text * (weight.text + weight.forms) + paths * (weight.paths + above))


def weigh_content(content: Content) -> Weight:
    files = Node(LIST, list(content.files.values()), list(content.files))
    types = Node(LIST, [], context=dict(content.types))
    return weigh(Node(LIST, [content.tree, files, types]))


def commit_bytes(weight: Weight) -> int:
    """Estimate what a commit needs beside its tree. Reading the manifest back takes no more."""
    return 800 * weight.nodes + 200 * weight.leaves + 2 * weight.records + 4 * weight.text


def weigh_json(text: str, *, shared_leaves: bool = False) -> int:
    """Estimate the bytes of the parsed data, and of a tree made from it. The text is not included.

    `shared_leaves` says that the parser keeps one copy of a treespec's leaf.
    """
    leaves = text.count(_LEAF_SPEC) if shared_leaves else 0
    length = len(text) - len(_LEAF_SPEC) * leaves
    objects, lists = text.count("{") - leaves, text.count("[") - leaves
    commas, keys = text.count(",") - 2 * leaves, text.count(":") - 3 * leaves
    strings = max(0, text.count('"') // 2 - 3 * leaves - keys)
    # The parser keeps one copy of equal keys, and these are the ones that come in numbers.
    for form in ('"children_spec"', '"$array"'):
        keys -= 3 * (text.count(form) - leaves * (form in _LEAF_SPEC))
    # Python keeps one copy of each number of one digit.
    numbers = min(max(0, commas - strings - objects), max(0, length - 2 * commas))
    width = 1 if text.isascii() and "\\u" not in text else 4
    containers = 190 * objects + 170 * lists + 20 * commas
    return width * length + containers + 250 * max(0, keys) + 56 * strings + 32 * numbers


def parse_manifest(data: Buffer, what: str) -> Json:
    """Parse JSON that holds a treespec, once there is memory for it and for its tree."""
    text = decode_text(data)
    reserve(weigh_json(text, shared_leaves=True))
    return parse_json(text, what, shared=LEAF_SPEC)


def reserve_row(text: bytes) -> None:
    """Reserve for one item of a list and its reply. It never waits, so a transaction may ask."""
    if ACCOUNT.get():
        reserve(2000 + (weigh_json(text.decode()) if len(text) > 1000 else 0), wait=False)


def _path_bytes(node: Node, index: int) -> int:
    text = entry(node, index)
    return len(text) if text.isascii() else 12 * len(text)


def _weigh_records(array: Array) -> int:
    if type(listed := array.shards) is PartedShards:  # Its share of the layout and of the parts.
        layout = (
            len(listed)
            * (300 + 80 * len(array.form.shape))
            * (listed.number in listed.parts.first_users)
        )
        return _ARRAY_BYTES + layout + 2 * listed.parts.nbytes // len(listed.parts.arrays)
    links = sum(1 for chunk in array.chunks() for _ in chunk.links())
    shards = len(array.data.shards) if isinstance(array.data, Sharded) else 0
    return _ARRAY_BYTES + _CHUNK_BYTES * links + shards * (300 + 80 * len(array.form.shape))


def _weigh_data(data: Any) -> tuple[int, int]:
    """Weigh a scalar or plain data: its bytes in memory, and as JSON."""
    if data is None or type(data) is bool or (type(data) is int and 0 <= data <= 256):
        return 0, 5
    size = getsizeof(data) + 8
    if type(data) is str:
        if data.isascii() and data.isalnum():
            return size, len(data) + 3
        return size, sum(
            len(json.dumps(data[at : at + MiB])) for at in range(0, len(data) + 1, MiB)
        )
    if isinstance(data, Member | Value):
        data = data.type, data.name if isinstance(data, Member) else data.data
    if isinstance(data, list | tuple | dict):
        parts = [*data, *data.values()] if isinstance(data, dict) else data
        length = 24
        for part_size, part_length in map(_weigh_data, parts):
            size, length = size + part_size, length + part_length
        return size, length
    return size, 24 if type(data) is float else 2 * size
