"""Codecs for users' own classes: dataclasses, namedtuples, enums and registered nodes."""

import dataclasses
import inspect
import json
from collections.abc import Sequence
from enum import Enum, Flag
from functools import partial
from typing import Any

from treevault.objects.codecs import Codec, NodeCodec, Parts, ValueCodec
from treevault.objects.registry import NodeFunctions, default_name, is_namedtuple
from treevault_schemas.errors import TreeMismatch, Unsupported
from treevault_schemas.tree.scalars import Json
from treevault_schemas.tree.types import Description


def record_codec(cls: type, name: str) -> Codec | None:
    if issubclass(cls, Enum):
        return ValueCodec(cls, name, _member_name, partial(_member, cls), Description("enum"))
    if is_namedtuple(cls):
        return _namedtuple_codec(cls, name)
    # A dataclass that is also a dict or a list has more in it than its attributes.
    if dataclasses.is_dataclass(cls) and all(
        base.__module__ not in ("builtins", "collections") for base in cls.__mro__[:-1]
    ):
        return _dataclass_codec(cls, name)
    return None


def check_fields(codec: NodeCodec, saved: Description) -> None:
    """Refuse a class that has changed since it was saved. The fields' order may change."""
    kind, fields, _ = codec.description
    records = ("dataclass", "namedtuple")
    if kind != saved.kind and not (kind in records and saved.kind in records):
        raise TreeMismatch(
            f"{codec.name} was saved as a {saved.kind} node and is now a {kind} node"
        )
    added = [name for name in fields if name not in saved.fields]
    removed = [name for name in saved.fields if name not in fields]
    if added or removed:
        changes = [
            f"{word} {', '.join(names)}"
            for word, names in (("gained", added), ("lost", removed))
            if names
        ]
        raise TreeMismatch(
            f"since the save, the fields of {codec.name} have {' and '.join(changes)}; "
            "pass like= with missing='keep' or extra='ignore'"
        )


def attributes_of(obj: object) -> dict[str, Any]:
    """Collect all that an instance holds, in its `__dict__` and in slots."""
    state: Any = object.__getstate__(obj)
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})


def refuse_attributes(obj: object) -> None:
    if attributes := getattr(obj, "__dict__", None):
        raise Unsupported(
            f"this {type(obj).__name__} has attributes that would be lost: {', '.join(attributes)}"
        )


def _member_name(member: Enum) -> str:
    declared = type(member).__members__.get(member.name) is member
    if not declared and not isinstance(member, Flag):
        raise Unsupported(f"{member!r} is not a declared member of its enum")
    return member.name if declared else str(member.value)


def _member(cls: type[Enum], name: str) -> Enum:
    if name in cls.__members__:
        return cls[name]
    if issubclass(cls, Flag) and name.isdigit():
        return cls(int(name))
    raise TreeMismatch(f"{default_name(cls)} no longer has the member {name}")


def _namedtuple_codec(cls: Any, name: str) -> NodeCodec:
    def split(obj: Any) -> Parts:
        refuse_attributes(obj)
        return Parts(list(tuple.__iter__(obj)), cls._fields, named=True)

    def build(parts: Parts) -> Any:
        values = parts.items()
        if len(values) != len(cls._fields):
            raise TreeMismatch(
                f"{name} has no place for {sorted(values.keys() - set(cls._fields))}"
            )
        return tuple.__new__(cls, [values[field] for field in cls._fields])

    return NodeCodec(cls, name, Description("namedtuple", cls._fields), split, build)


def _dataclass_codec(cls: Any, name: str) -> NodeCodec:
    fields = tuple(field.name for field in dataclasses.fields(cls))

    def split(obj: Any) -> Parts:
        held = attributes_of(obj)
        held.pop("__orig_class__", None)  # typing sets this in `Box[int](…)`.
        if unset := [field for field in fields if field not in held and not hasattr(obj, field)]:
            raise Unsupported(f"this {cls.__name__} has no value for its field {unset[0]}")
        values = {field: held[field] if field in held else getattr(obj, field) for field in fields}
        return Parts.of(values | held, named=True)

    def assign(obj: Any, parts: Parts) -> Any:
        for key, value in parts.items().items():
            descriptor = inspect.getattr_static(cls, key, None)
            if inspect.ismemberdescriptor(descriptor) or (
                key in fields and inspect.isdatadescriptor(descriptor)
            ):
                object.__setattr__(obj, key, value)
            else:
                vars(obj)[key] = value
        return obj

    def build(parts: Parts) -> Any:
        return assign(object.__new__(cls), parts)

    # equinox and others freeze their dataclasses with a `__setattr__` of their own.
    mutable = cls.__setattr__ is object.__setattr__
    return NodeCodec(
        cls, name, Description("dataclass", fields), split, build, assign if mutable else None
    )


def custom_codec(cls: type, name: str, functions: NodeFunctions) -> NodeCodec:
    def split(obj: Any) -> Parts:
        children, context = functions.flatten(obj)
        keyed = functions.flatten_with_keys(obj)[0] if functions.flatten_with_keys else ()
        return keyed_parts(list(children), [entry for entry, _ in keyed], context)

    codec = NodeCodec(
        cls,
        name,
        Description("custom"),
        split,
        lambda parts: functions.unflatten(parts.children, parts.context),
    )
    dump, load = functions.to_dumpable_context, functions.from_dumpable_context
    if dump is None or load is None:
        return codec
    return dataclasses.replace(
        codec,
        dump_context=lambda context: _strict_json(dump(context)),
        load_context=lambda data, _: load(data),
    )


def keyed_parts(children: list[Any], entries: Sequence[Any], context: Any) -> Parts:
    """Key the children by their path entries, if all entries are names or all are dict keys."""
    for attribute in ("name", "key"):
        keys = [getattr(entry, attribute) for entry in entries if hasattr(entry, attribute)]
        if children and len(keys) == len(children) and keys != list(range(len(keys))):
            return Parts(children, keys, attribute == "name", context)
    return Parts(children, context=context)


def _strict_json(data: Any) -> Json:
    try:
        return json.loads(json.dumps(data, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError) as error:
        raise Unsupported(f"to_dumpable_context must return strict JSON: {error}") from None
