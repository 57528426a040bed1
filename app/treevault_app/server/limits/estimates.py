"""Estimates of the memory that a request needs, from its route, its body and its checkpoint.

The figures follow CPython's object sizes and err on the high side. test_memory.py compares them
with a real server's peak.
"""

import json
from contextlib import suppress
from sys import getsizeof
from typing import Any, NamedTuple

from starlette.requests import Request

from treevault_schemas.errors import TreevaultError
from treevault_schemas.limits import MiB
from treevault_schemas.manifest.content import Content
from treevault_schemas.manifest.parts import PartedShards
from treevault_schemas.tree.arrays import Array, Form, Sharded
from treevault_schemas.tree.nodes import LIST, Node, Tree
from treevault_schemas.tree.paths import entry, select
from treevault_schemas.tree.scalars import Member, Value

_ARRAY_BYTES, _CHUNK_BYTES = 130, 300
_JSON_FACTOR = 130
"""A JSON body, its parsed data and its reply take at most this many times the body's bytes."""


class Weight(NamedTuple):
    """The measures of a tree that its memory depends on. From `values` on, they are bytes."""

    nodes: int
    leaves: int
    arrays: int
    """A tied array counts once for each of its places."""
    sharded: bool
    values: int
    """The contents of the arrays."""
    held: int
    """The tree's own objects."""
    records: int
    """The part of `held` that describes arrays, shards and chunks."""
    text: int
    """Keys, scalars, contexts and distinct forms, as JSON."""
    forms: int
    """One form for each array, as JSON."""
    paths: int
    """The paths of all nodes and leaves."""


class Cost(NamedTuple):
    """What a route needs: bytes for each node, leaf and array, and copies of text and paths."""

    node: int = 0
    leaf: int = 0
    array: int = 0
    text: int = 0
    paths: int = 0
    buffers: int = 0
    """The most bytes of array contents that are in memory at a time."""


_ANALYSIS = Cost(2200, 1200, 2000, 4, 4, 128 * MiB)
_DOCUMENT = Cost(800, 200, 450, 7, 0, 24 * MiB)
_ARCHIVE = Cost(400, 60, 1800, 12, 6, 24 * MiB)
_OUTLINE = Cost(700, 350, 0, 4, 0, 64 * MiB)
_FILE = Cost(0, 40, 300, 1, 0, 24 * MiB)
_COSTS = {
    **dict.fromkeys(["look_up_chunks", "put_chunks", "commit_upload", "save"], Cost()),
    **dict.fromkeys(["list_files", "get_file", "put_file", "files_fragment"], _FILE),
    **dict.fromkeys(["resolve", "model_info", "list_tree", "paths_info", "list_refs"], _FILE),
    **dict.fromkeys(["get_treespec", "checkpoint_page", "children_fragment"], _OUTLINE),
    **dict.fromkeys(["search_fragment", "leaf_fragment", "values_fragment"], _OUTLINE),
    **dict.fromkeys(["get_folder", "folder_fragment", "file_fragment"], _FILE),
    "load": _DOCUMENT,
}
"""The routes that need less than an analysis, by the names of their functions."""
_LISTS = {"list_runs": 16, "list_checkpoints": 16, "history": 16, "find": 2, "trash": 2}
"""Each list may take one part in so many of the budget. Storage bounds the size of a list."""


def on_entry(request: Request, budget: int) -> int:
    """Estimate what a request needs before it opens any checkpoint."""
    route, size = request.scope["route"], request.state.exchange.size
    name = route.endpoint.__name__
    if parts := _LISTS.get(name, 16 if name.endswith("_page") else 0):
        return budget // parts
    if "requestBody" in (route.openapi_extra or {}) or size == 0:
        return 0  # The route streams its body, and reserves as it learns what the body holds.
    return min(_JSON_FACTOR * (size or 2 * MiB), budget // 4)


def to_read(request: Request, content: Content, weight: Weight) -> int:
    """Estimate what the request needs to work on a manifest that has this weight."""
    name, query = request.scope["route"].endpoint.__name__, request.query_params
    cost, path = _COSTS.get(name, _ANALYSIS), query.get("path", "")
    asked = query.get("format") or request.headers.get("accept", "")
    if cost is _DOCUMENT and ("safetensors" in asked or "npz" in asked or "zip" in asked):
        cost = _ARCHIVE
    if path and name in ("load", "stats", "diff"):
        with suppress(TreevaultError):  # The route reports a wrong path.
            weight = weigh(select(content.tree, path))
    paths = weight.paths + len(path.encode()) * (weight.nodes + weight.leaves)
    buffers = cost.buffers * (3 if weight.sharded and cost in (_DOCUMENT, _ARCHIVE, _FILE) else 1)
    return (
        cost.node * weight.nodes
        + cost.leaf * weight.leaves
        + cost.array * weight.arrays
        + cost.text * (weight.text + weight.forms)
        + cost.paths * paths
        + min(buffers, 8 * weight.values)
    )


def to_commit(weight: Weight) -> int:
    """Estimate what a commit needs beside its tree. Reading the manifest back takes no more."""
    return 800 * weight.nodes + 200 * weight.leaves + 2 * weight.records + 4 * weight.text


def weigh(tree: Tree) -> Weight:
    nodes = leaves = arrays = values = held = records = text = form_text = paths = 0
    forms: dict[Form, tuple[int, int]] = {}
    form, form_length, nbytes = None, 0, 0
    sharded = False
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
            if child.form is not form:  # Neighbours often share one form, and hashing it is slow.
                if (form := child.form) not in forms:
                    size, length = _weigh_data(form)
                    held, text, forms[form] = held + size, text + length, (length, form.nbytes)
                form_length, nbytes = forms[form]
            arrays, form_text, values = arrays + 1, form_text + form_length, values + nbytes
            if type(child.data) is tuple and len(child.data) == 1 and not child.data[0].base:
                records += _ARRAY_BYTES + _CHUNK_BYTES
            elif child not in large:
                large.add(child)
                sharded = sharded or type(child.data) is Sharded
                records += _weigh_records(child)
    held += records
    return Weight(nodes, leaves, arrays, sharded, values, held, records, text, form_text, paths)


def weigh_content(content: Content) -> Weight:
    files = Node(LIST, list(content.files.values()), list(content.files))
    types = Node(LIST, [], context=dict(content.types))
    return weigh(Node(LIST, [content.tree, files, types]))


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
    if type(data) is list and set(map(type, data)) == {str} and sum(map(len, data)) < 4 * MiB:
        # A node's keys are weighed together, since they can be as many as the leaves.
        return size + sum(map(getsizeof, data)) + 8 * len(data), 24 + len(json.dumps(data))
    if isinstance(data, Member | Value):
        data = data.type, data.name if isinstance(data, Member) else data.data
    if isinstance(data, list | tuple | dict):
        parts = [*data, *data.values()] if isinstance(data, dict) else data
        length = 24
        for part_size, part_length in map(_weigh_data, parts):
            size, length = size + part_size, length + part_length
        return size, length
    return size, 24 if type(data) is float else 2 * size
