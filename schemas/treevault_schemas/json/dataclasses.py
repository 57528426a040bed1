"""The JSON of the dataclasses that a vault takes and gives, derived from their fields.

A class's `computed` names the properties that its JSON shows beside its fields.
"""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from datetime import datetime
from functools import cache, partial
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from treevault_schemas.tree.scalars import Json, decode_meta, encode_meta

T = TypeVar("T")
_Convert = Callable[[Any], Any]


def encode(value: Any) -> dict[str, Json]:
    """Strict JSON for a Checkpoint, a Run, an Event or the like."""
    data = {name: getattr(value, name) for name in getattr(value, "computed", ())}
    for name, to_json, _ in _converters(value.__class__):
        item = getattr(value, name)
        data[name] = item if to_json is None or item is None else to_json(item)
    return data


def decode(cls: type[T], data: Mapping[str, Json]) -> T:
    """The inverse of `encode`, for JSON whose shape is known to be right."""
    given = {}
    for name, _, from_json in _converters(cls):  # type: ignore[arg-type]
        if name in data:
            item = data[name]
            given[name] = item if from_json is None or item is None else from_json(item)
    return cls(**given)


@cache
def _converters(cls: Any) -> list[tuple[str, _Convert | None, _Convert | None]]:
    hints = get_type_hints(cls)
    return [(field.name, *_for_hint(hints[field.name])) for field in fields(cls)]


def _for_hint(hint: Any) -> tuple[_Convert | None, _Convert | None]:
    origin = get_origin(hint)
    if origin is UnionType:
        return _for_hint(get_args(hint)[0])
    if origin is Mapping:
        return lambda items: encode_meta(dict(items)), decode_meta
    if origin is tuple:
        to_json, from_json = _for_hint(get_args(hint)[0])
        if to_json is None or from_json is None:
            return list, tuple
        return lambda items: list(map(to_json, items)), lambda items: tuple(map(from_json, items))
    if hint is datetime:
        return datetime.isoformat, datetime.fromisoformat
    if isinstance(hint, type) and is_dataclass(hint):
        return encode, partial(decode, hint)
    return None, None
