"""Nodes whose children are attributes. Their context is torch's for a dataclass: the names of the
children, and the names of the fields that are None and left out."""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

from treevault.objects.freezing import decode_context
from treevault.objects.registry import NodeFunctions
from treevault.objects.user_classes import attributes_of, record_codec
from treevault.tree.key_entries import GetAttrKey
from treevault_schemas.errors import InvalidInput, TreeMismatch
from treevault_schemas.tree.scalars import Json


@cache
def field_by_field(cls: type) -> NodeFunctions | None:
    """Traverse every field, then any other attribute, and rebuild without running `__init__`.

    Returns None for a class that a checkpoint would not hold as a dataclass.
    """
    codec = record_codec(cls, "")
    if codec is None or codec.description.kind != "dataclass":
        return None
    fields = codec.description.fields

    def flatten(obj: Any) -> tuple[list[Any], Any]:
        values = {name: getattr(obj, name) for name in fields} | attributes_of(obj)
        return list(values.values()), [list(values), []]

    return _functions(fields, flatten, lambda values: with_attributes(object.__new__(cls), values))


def through_init(cls: type, fields: Sequence[str]) -> NodeFunctions:
    """Traverse the named attributes that are not None, and rebuild by passing them to `cls`."""

    def flatten(obj: Any) -> tuple[list[Any], Any]:
        values = {name: getattr(obj, name) for name in fields}
        given = {name: value for name, value in values.items() if value is not None}
        return list(given.values()), [list(given), [name for name in fields if name not in given]]

    def build(values: dict[str, Any]) -> Any:
        # The treespec of a checkpoint also has the attributes that __init__ does not take.
        return with_attributes(cls(**{name: values.pop(name) for name in fields}), values)

    return _functions(fields, flatten, build)


def keys_in(functions: NodeFunctions, context: Any) -> list[GetAttrKey] | None:
    """Return the keys of a node whose functions this module made, or None for any other."""
    return list(map(GetAttrKey, context[0])) if functions.to_dumpable_context is _dump else None


def with_attributes(obj: Any, values: dict[str, Any]) -> Any:
    """Set the attributes of `obj`, even if it is frozen, and return it."""
    for name, value in values.items():
        object.__setattr__(obj, name, value)
    return obj


def _dump(context: Any) -> str:
    return json.dumps(context)


def _functions(
    fields: Sequence[str],
    flatten: Callable[[Any], tuple[list[Any], Any]],
    build: Callable[[dict[str, Any]], Any],
) -> NodeFunctions:
    def unflatten(children: Iterable[Any], context: Any) -> Any:
        given, nones = context
        return build(dict(zip(given, children, strict=True)) | dict.fromkeys(nones))

    def flatten_with_keys(obj: Any) -> tuple[list[tuple[GetAttrKey, Any]], Any]:
        children, context = flatten(obj)
        return list(zip(map(GetAttrKey, context[0]), children, strict=True)), context

    def load(data: Json) -> Any:
        match decode_context(data):
            case [list(given), list(nones)] if all(type(name) is str for name in given + nones):
                if gained := [name for name in fields if name not in given + nones]:
                    raise TreeMismatch(f"the class has gained the fields {', '.join(gained)}")
                return [given, nones]
        raise InvalidInput("a dataclass's context lists its children's names and its None fields")

    return NodeFunctions(flatten, unflatten, _dump, load, flatten_with_keys)
