"""Treespec JSON: protocol 1 of `torch.utils._pytree`.

The JSON equals torch's wherever torch's format loses nothing. Extra facts go in sibling keys, which
torch ignores. A node that torch would misread gets a `treevault.*` name, so that torch refuses it.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from treevault_schemas.errors import InvalidInput, TooLarge
from treevault_schemas.json.strict import parse_json
from treevault_schemas.limits import DEFAULT_LIMITS, Limits
from treevault_schemas.tree.nodes import (
    DEFAULT_DICT,
    DEQUE,
    DICT,
    LIST,
    ORDERED_DICT,
    TUPLE,
    Node,
    Tree,
)
from treevault_schemas.tree.paths import check_key_lengths, path_below
from treevault_schemas.tree.scalars import Json, Member, Scalar, decode_scalar, encode_scalar
from treevault_schemas.tree.types import BUILT_IN, Types, check_node, describe

NAMEDTUPLE = "collections.namedtuple"
_OURS = {
    DICT: "treevault.dict",
    ORDERED_DICT: "treevault.OrderedDict",
    DEFAULT_DICT: "treevault.defaultdict",
}
_THEIRS = {ours: theirs for theirs, ours in _OURS.items()}
_DICTS_KEPT = 1000
LEAF_SPEC: dict[str, Json] = {"type": None, "context": None, "children_spec": []}


def encode_treespec(tree: Tree, types: Types) -> Json:
    """Encode the structure of `tree`, ready for `json.dumps`.

    >>> encode_treespec(Node(DICT, [], keys=[]), {})
    [1, {'type': 'builtins.dict', 'context': '[]', 'children_spec': []}]
    """

    def encode(node: Node) -> Json:
        name, context, siblings = _encode_node(node, types)
        children = [encode(child) if type(child) is Node else LEAF_SPEC for child in node.children]
        return {"type": name, "context": context, "children_spec": children, **siblings}

    return [1, encode(tree) if type(tree) is Node else LEAF_SPEC]


def decode_treespec(
    spec: Json, types: Types, next_leaf: Callable[[], Any], limits: Limits = DEFAULT_LIMITS
) -> Tree:
    """Decode and check a treespec, calling `next_leaf` for each leaf in turn.

    An InvalidInput from `next_leaf` is raised again with the path of that leaf.
    """
    count = 1
    parents: list[Node] = []
    checked: dict[tuple[str, int], Sequence[Scalar]] = {}

    def checked_node(data: Json) -> tuple[Node, set[int]]:
        # A model's layers repeat a few dicts, whose keys are parsed and checked only once.
        shape = _shape_of_dict(data)
        if shape and shape in checked:
            return Node(DICT, [None] * shape[1], list(checked[shape])), set()
        node, nones = _decode_node(data, types)
        check_key_lengths(node.keys, limits)
        check_node(node, types)
        if shape and node.keys and len(checked) < _DICTS_KEPT:
            checked[shape] = node.keys
        return node, nones

    def decode(data: Json) -> Tree:
        nonlocal count
        try:
            if data == LEAF_SPEC:
                return next_leaf()
            if len(parents) >= limits.depth:
                raise TooLarge(f"the tree nests deeper than {limits.depth} levels")
            node, nones = checked_node(data)
            count += len(node.children)
            if count > limits.nodes:
                raise TooLarge(f"the tree has more than {limits.nodes} nodes and leaves")
        except InvalidInput as error:
            raise type(error).at(path_below(parents), str(error)) from None
        specs, size = iter(data["children_spec"]), len(node.children)
        node.children = []
        parents.append(node)
        if data["children_spec"].count(LEAF_SPEC) == size:  # As in a state dict: only leaves.
            try:
                for _ in range(size):
                    node.children.append(next_leaf())
            except InvalidInput as error:
                raise type(error).at(path_below(parents), str(error)) from None
        else:
            for index in range(size):
                node.children.append(None if index in nones else decode(next(specs)))
        parents.pop()
        return node

    if not (isinstance(spec, list) and len(spec) == 2 and spec[0] == 1):
        raise InvalidInput(
            'a treespec is protocol 1: [1, {"type": …, "context": …, "children_spec": […]}]'
        )
    try:
        return decode(spec[1])
    finally:
        # `decode` refers to itself, so it would keep the caller's leaves until a full collection.
        next_leaf = object
        parents.clear()


def split_name(name: str) -> tuple[str, str]:
    """Split a type name as torch does, into the module and the qualified class name.

    >>> split_name("pkg.mod.Outer.Color"), split_name("builtins.list")
    (('pkg.mod', 'Outer.Color'), ('builtins', 'list'))
    """
    match = re.fullmatch(r"(.*?)\.(_*[A-Z].*|[^.]*)", name)
    return (match[1], match[2]) if match else ("", name)


def _join_name(module: Json, qualname: Json) -> str:
    if not (isinstance(module, str) and isinstance(qualname, str)):
        raise InvalidInput("a class is named by two strings")
    return f"{module}.{qualname}" if module else qualname


def _encode_node(node: Node, types: Types) -> tuple[str, Json, dict[str, Json]]:
    if node.type in (LIST, TUPLE, DEQUE):
        return node.type, json.dumps(node.context), {}
    if node.type in _OURS:
        return _encode_dict(node)
    kind = describe(node.type, types).kind
    if kind == "namedtuple":
        return NAMEDTUPLE, node.type, {}
    keys = [encode_scalar(key) for key in node.keys or ()]
    if kind == "dataclass":
        return node.type, json.dumps([keys, []]), {}
    return (
        node.type,
        node.context,
        {} if node.keys is None else {"fields" if node.named else "keys": keys},
    )


def _encode_dict(node: Node) -> tuple[str, Json, dict[str, Json]]:
    assert node.keys is not None
    keys = _torch_keys(node.keys)
    siblings = {"attributes": node.context} if node.type == ORDERED_DICT and node.context else {}
    if keys is not None and node.type != DEFAULT_DICT:
        return node.type, json.dumps(keys), siblings
    if keys is not None and isinstance(node.context, str):
        module, name = split_name(node.context)
        return (
            node.type,
            {"default_factory_module": module, "default_factory_name": name, "dict_context": keys},
            {},
        )
    return _OURS[node.type], node.context, {"keys": [encode_scalar(key) for key in node.keys]}


def _torch_keys(keys: Sequence[Scalar]) -> list[Json] | None:
    """Encode the keys as torch does. Returns None if torch would change one of them."""
    encoded: list[Json] = []
    for key in keys:
        if type(key) is Member:
            encoded.append(encode_torch_member(key))
        elif encode_scalar(key) is key:
            encoded.append(key)
        else:
            return None
    return encoded


def _shape_of_dict(data: Json) -> tuple[str, int] | None:
    """Give the text of a plain dict's keys and its number of children, or None for other nodes."""
    if type(data) is not dict or len(data) != len(LEAF_SPEC) or data.get("type") != DICT:
        return None
    context, specs = data.get("context"), data.get("children_spec")
    return (context, len(specs)) if type(context) is str and type(specs) is list else None


def _decode_node(data: Json, types: Types) -> tuple[Node, set[int]]:
    """Decode one node without its children. Also returns where torch has left out a None."""
    match data:
        case {"type": str(name), "context": context, "children_spec": list(specs)}:
            children: list[Tree] = [None] * len(specs)
        case _:
            raise InvalidInput("a treespec node has a type, a context and a children_spec")
    if name in (LIST, TUPLE, DEQUE):
        return Node(name, children, context=_loads(context)), set()
    if name in (DICT, ORDERED_DICT):
        return Node(name, children, _keys(_loads(context)), context=data.get("attributes")), set()
    if name == DEFAULT_DICT:
        match context:
            case {
                "default_factory_module": module,
                "default_factory_name": factory,
                "dict_context": keys,
            }:
                return Node(name, children, _keys(keys), context=_join_name(module, factory)), set()
        raise InvalidInput("a defaultdict's context names its factory and lists its keys")
    if name == NAMEDTUPLE:
        if not isinstance(context, str) or describe(context, types).kind != "namedtuple":
            raise InvalidInput(f"{context!r:.200} does not name a namedtuple")
        return Node(context, children, types[context].fields, named=True), set()
    if name not in _THEIRS and name not in BUILT_IN and describe(name, types).kind == "dataclass":
        return _decode_dataclass(name, context, len(specs), types[name].fields)
    keys = data.get("fields", data.get("keys"))
    keys = None if keys is None else _keys(keys)
    return Node(_THEIRS.get(name, name), children, keys, "fields" in data, context), set()


def _decode_dataclass(
    name: str, context: Json, size: int, fields: tuple[str, ...]
) -> tuple[Node, set[int]]:
    match _loads(context):
        case [list(given), list(nones)] if len(given) == size:
            keys, left_out = _keys(given), set(_keys(nones))
        case _:
            raise InvalidInput(
                "a dataclass's context lists its children's names and its None fields"
            )
    if not left_out <= set(fields):
        raise InvalidInput(f"{name} has the fields {list(fields)}, not {nones!r:.400}")
    places = [index for index, field in enumerate(fields) if field in left_out]
    for index in places:
        keys.insert(index, fields[index])
    return Node(name, [None] * len(keys), keys, named=True), set(places)


def _keys(data: Json) -> list[Scalar]:
    if not isinstance(data, list):
        raise InvalidInput("a node's keys are a list")
    return [key if type(key) is str else decode_torch_key(key) for key in data]


def encode_torch_member(member: Member) -> Json:
    return {"__enum__": True, "fqn": ":".join(split_name(member.type)), "name": member.name}


def decode_torch_key(data: Json) -> Scalar:
    match data:
        case {"__enum__": True, "fqn": str(fqn), "name": str(name)}:
            module, _, qualname = fqn.partition(":")
            return decode_scalar({"$enum": _join_name(module, qualname), "name": name})
    return decode_scalar(data)


def _loads(context: Json) -> Json:
    if context == "null":  # Every list and tuple has this one.
        return None
    if type(context) is not str:
        raise InvalidInput(f"the context {context!r:.80} should be a string that holds JSON")
    return parse_json(context, "the context", nan=True)
