"""Turning a tree into the document that JSON and msgpack share."""

import json
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache

from treevault.formats.descriptions import used_types
from treevault.formats.parsed import is_portable
from treevault.formats.ties import name_ties
from treevault.formats.view import View
from treevault_schemas.chunks.chunk import Buffer
from treevault_schemas.tree.arrays import Array, Form
from treevault_schemas.tree.nodes import DICT, LIST, ZERO, Node, Tree, descendants, leaves
from treevault_schemas.tree.scalars import Json, Scalar, encode_scalar, is_text
from treevault_schemas.tree.treespec import encode_treespec
from treevault_schemas.tree.types import Types, describe, encode_types

Pack = Callable[[Json, Callable[[Array], Json]], bytes]
"""Serializes data. The second argument gives the value to write in place of each Array."""
Spell = Callable[[Iterable[Buffer]], Iterable[Buffer]]
"""Turns an array's bytes into the array's text in the document."""


def encode_document(
    tree: Tree, types: Types, flat: bool = False, scalar: Callable[[Scalar], Json] = encode_scalar
) -> Json:
    """Turn a tree into plain data. An Array stays an Array once, and then becomes a tie.

    >>> encode_document(Node("builtins.tuple", [0.9, None]), {})
    {'$type': 'builtins.tuple', 'children': [0.9, None]}
    """
    ties, seen = name_ties(tree), set[Array]()

    def encode(item: Tree) -> Json:
        if type(item) is Node:
            return _node(item, [encode(child) for child in item.children], types)
        if type(item) is not Array:
            return scalar(item)
        if item in seen:
            return {"$tie": ties[item]}
        seen.add(item)
        return item

    if flat:
        document = {"$treespec": _treespec(tree, types), "leaves": list(map(encode, leaves(tree)))}
    else:
        document = encode(tree)
    if not (described := encode_types(used_types(tree, types))):
        return document
    is_object = type(document) is dict and (flat or type(tree) is Node)
    return {"$types": described} | (document if is_object else {"$tree": document})


def serialize(
    view: View, document: Json, pack: Pack, speller: Callable[[Form], Spell]
) -> Iterator[Buffer]:
    """Serialize with a placeholder for each array, and stream the arrays into those places."""
    speller = lru_cache(maxsize=1024)(speller)
    arrays: list[Array] = []
    gap = uuid.uuid4().hex

    def leave_gap(array: Array) -> str:
        arrays.append(array)
        return gap

    texts = pack(document, leave_gap).split(pack(gap, leave_gap))

    def buffers() -> Iterator[Buffer]:
        for text, array, content in zip(texts[:-1], arrays, view.contents(arrays), strict=True):
            yield text
            yield from speller(array.form)(content)
        yield texts[-1]

    return buffers()


def _treespec(tree: Tree, types: Types) -> Json:
    spec = encode_treespec(tree, types)
    portable = all(is_portable(item.context) for item in descendants(tree) if type(item) is Node)
    return spec if portable else json.dumps(spec)


def _node(node: Node, children: list[Json], types: Types) -> Json:
    keys = node.keys
    if node.type == LIST:
        return children
    if node.type == DICT and keys is not None and _are_plain(keys):
        return dict(zip(keys, children, strict=True))
    data: dict[str, Json] = {"$type": node.type}
    if keys is None:
        if node.type != ZERO:
            data["children"] = children
    elif not node.named:
        data["items"] = _pairs(keys, children)
    else:
        kind, fields, _ = describe(node.type, types)
        count = len(fields) if kind == "dataclass" else len(keys)
        data["fields"] = _attributes(keys[:count], children[:count])
        if count < len(keys):
            data["attributes"] = _attributes(keys[count:], children[count:])
    if not is_portable(node.context):
        data["context_json"] = json.dumps(node.context)
    elif node.context is not None:
        data["context"] = node.context
    return data


def _are_plain(keys: Sequence[Scalar]) -> bool:
    return all(type(key) is str and key[:1] != "$" and is_text(key) for key in keys)


def _pairs(keys: Sequence[Scalar], children: list[Json]) -> Json:
    return [[encode_scalar(key), child] for key, child in zip(keys, children, strict=True)]


def _attributes(keys: Sequence[Scalar], children: list[Json]) -> Json:
    return dict(zip(keys, children, strict=True)) if _are_plain(keys) else _pairs(keys, children)
