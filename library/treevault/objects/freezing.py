"""Values without arrays in them, frozen into scalars: leaves, keys, set members and contexts."""

import functools
import inspect
import json
from collections.abc import Iterator
from typing import Any

from treevault.objects import adapters, registry
from treevault.objects.codecs import Codec, NodeCodec, Parts, Thaw, ValueCodec
from treevault.objects.lookup import (
    ClassNamed,
    class_named,
    codec_for,
    codec_named,
    framework_for,
    name_of,
)
from treevault.objects.opaque import Opaque
from treevault.objects.user_classes import check_fields
from treevault_schemas.errors import (
    InvalidInput,
    TooLarge,
    TreevaultError,
    UnknownType,
    Unsupported,
)
from treevault_schemas.tree.nodes import DICT, LIST, Node
from treevault_schemas.tree.scalars import (
    FUNCTION,
    Json,
    Member,
    Scalar,
    Value,
    decode_scalar,
    encode_scalar,
)
from treevault_schemas.tree.treespec import decode_torch_key, encode_torch_member
from treevault_schemas.tree.types import (
    BUILT_IN,
    Description,
    check_type_name,
    decode_description,
    encode_description,
)

NATIVE = frozenset({type(None), bool, int, float, complex, str, bytes})
CLASS = "builtins.type"
_MAX_DEPTH = 32


class Freezer:
    """Freezes the values of one tree, and notes each type that it meets."""

    def __init__(self, types: dict[str, Description] | None = None) -> None:
        self.types = {} if types is None else types
        self.classes: dict[str, type] = {}
        self.functions: list[Any] = []
        """The functions that stand-ins have replaced, in order."""
        self._codecs: dict[type, Codec | None] = {}

    def codec_for(self, cls: type) -> Codec | None:
        if cls not in self._codecs:
            codec = codec_for(cls)
            if codec is not None and codec.name not in BUILT_IN:
                self._claim(codec.name, codec.cls)
            self._codecs[cls] = codec
        return self._codecs[cls]

    def describe(self, name: str, description: Description) -> None:
        if name in BUILT_IN or self.types.get(name) == description:
            return
        if name in self.types:
            raise Unsupported(f"two types in this tree have the name {name} and differ")
        self.types[check_type_name(name)] = decode_description(encode_description(description))

    def freeze(self, value: Any, functions: bool = False, depth: int = 0) -> Scalar:
        """Turn a value into a scalar. With `functions`, a stand-in replaces each function."""
        cls = type(value)
        if cls in NATIVE:
            return value  # type: ignore[no-any-return]
        if depth > _MAX_DEPTH:
            raise TooLarge(
                f"a key or a value nests deeper than {_MAX_DEPTH} levels, or holds itself"
            )
        if cls is tuple:
            return tuple([self.freeze(item, functions, depth + 1) for item in value])
        if cls is Opaque and not isinstance(value.stored, Node):
            for name, description in value.descriptions.items():
                self.describe(name, description)
            return value.stored  # type: ignore[no-any-return]
        if isinstance(value, type) and self._is_known_class(value):
            self.classes.setdefault(name_of(value), value)
            return Value(CLASS, name_of(value))
        codec = self.codec_for(cls)
        if codec is not None:
            self.describe(codec.name, codec.description)
            data = (
                codec.to_data(value)
                if isinstance(codec, ValueCodec)
                else _as_data(codec, codec.split(value))
            )
            if codec.description.kind == "enum":
                return Member(codec.name, data)
            frozen = self.freeze(data, functions, depth + 1)
            if isinstance(value, set | frozenset) and isinstance(frozen, tuple):
                frozen = tuple(sorted(frozen, key=lambda item: json.dumps(encode_scalar(item))))
            return Value(codec.name, frozen)
        if functions and is_function(value):
            self.functions.append(value)
            return stand_in(value)
        raise Unsupported(_why_not(value))

    def _is_known_class(self, cls: type) -> bool:
        if self.codec_for(cls) is not None:
            return True
        try:
            return class_named(name_of(cls)) is cls
        except UnknownType:
            return False

    def _claim(self, name: str, cls: type) -> None:
        holder = registry.by_name(name)
        taken = holder is not None and registry.default_name(holder.cls) != registry.default_name(
            cls
        )
        if taken or self.classes.setdefault(name, cls) is not cls:
            raise Unsupported(
                f"two different classes have the name {name}; register one with another name="
            )


class StaticFreezer(Freezer):
    """Freezes the static data of JAX's nodes. A stand-in replaces whatever cannot be stored."""

    def freeze(self, value: Any, functions: bool = False, depth: int = 0) -> Scalar:
        try:
            return super().freeze(value, functions, depth)
        except TooLarge:
            if depth:  # Going on at each level of a cycle would take exponential time.
                raise
            return stand_in(value)
        except Unsupported:
            return stand_in(value)


def stand_in(value: Any) -> Value:
    """Make the record of a function or a static value that is left for a template to supply."""
    name = getattr(value, "__qualname__", None) if callable(value) else None
    return Value(FUNCTION, name if isinstance(name, str) else type(value).__qualname__)


def freeze(value: Any, types: dict[str, Description] | None = None) -> Scalar:
    """Turn a value into a scalar, and add to `types` a description of each type in it.

    >>> freeze(({3, 1}, range(2)))
    (set(1, 3), range(0, 2, 1))
    """
    return Freezer(types).freeze(value)


def thaw(
    scalar: Scalar, find: ClassNamed = class_named, functions: Iterator[Any] | None = None
) -> Any:
    """Turn a scalar back into its value. `functions` yields the function for each stand-in."""
    if type(scalar) is tuple:
        return tuple([thaw(item, find, functions) for item in scalar])
    if not isinstance(scalar, Member | Value):
        return scalar
    if scalar.type == FUNCTION:
        if functions is not None:
            return next(functions)
        raise UnknownType(
            f"{scalar!r} stands for a function or a static value that was not saved; "
            "pass like= or into= to supply it"
        )
    data = scalar.name if isinstance(scalar, Member) else thaw(scalar.data, find, functions)
    if type(data) is range:  # A few stored bytes could otherwise fill all memory.
        raise InvalidInput(f"the stored data does not make a {scalar.type}")
    if scalar.type == CLASS:
        return find(str(data))
    codec = codec_named(scalar.type, find)
    try:
        return (
            codec.from_data(data)
            if isinstance(codec, ValueCodec)
            else codec.build(_as_parts(codec, data))
        )
    except TreevaultError:
        raise
    except Exception as error:
        raise InvalidInput(f"the stored data does not make a {scalar.type}: {error}") from error


def encode_context(context: Any, freezer: Freezer | None = None) -> Json:
    """Encode a context as the string of JSON that torch writes, unless that would lose something.

    >>> encode_context(["a", 1]), encode_context(("a", 1))
    ('["a", 1]', {'$context': ['a', 1]})
    """
    frozen = (freezer or Freezer()).freeze(context, functions=True)
    if not _is_plain(frozen):
        return {"$context": encode_scalar(frozen)}
    return json.dumps(_as_json(frozen))


def decode_context(data: Json, thaw: Thaw = thaw) -> Any:
    match data:
        case None:
            return None
        case {"$context": frozen}:
            return thaw(decode_scalar(frozen))
    try:
        return json.loads(
            data, object_hook=lambda o: thaw(decode_torch_key(o)) if "__enum__" in o else o
        )
    except TreevaultError:
        raise
    except (TypeError, ValueError, RecursionError):
        raise InvalidInput(f"the context {data!r:.80} needs a from_dumpable_context") from None


def is_function(value: Any) -> bool:
    """Tell whether the value is code, and not a callable object with state, such as a model."""
    if type(value) is functools.partial:
        arguments = (*value.args, *value.keywords.values())
        return is_function(value.func) and not any(framework_for(type(a)) for a in arguments)
    if any(isinstance(value, adapter.function_classes) for adapter in adapters.in_use()):
        return True
    return callable(value) and (
        inspect.isroutine(value)
        or isinstance(value, type)
        or hasattr(value, "__wrapped__")
        or type(value).__name__ in ("ufunc", "_HashableCallableShim")
    )


def _is_plain(frozen: Scalar) -> bool:
    if isinstance(frozen, Value) and isinstance(frozen.data, tuple):
        items: Any = frozen.data
        if frozen.type == DICT:
            return all(
                type(key) is str and key != "__enum__" and _is_plain(key) and _is_plain(item)
                for key, item in items
            )
        return frozen.type == LIST and all(map(_is_plain, items))
    return type(frozen) is Member or encode_scalar(frozen) is frozen


def _as_json(frozen: Any) -> Json:
    if type(frozen) is not Value:
        return encode_torch_member(frozen) if type(frozen) is Member else frozen
    items: Any = frozen.data
    return (
        {key: _as_json(item) for key, item in items}
        if frozen.type == DICT
        else list(map(_as_json, items))
    )


def _as_data(codec: NodeCodec, parts: Parts) -> Any:
    kind, keys, children = codec.description.kind, parts.keys, tuple(parts.children)
    if kind == "custom":
        return parts.context, keys and tuple(keys), children
    if parts.context is not None:
        raise Unsupported(f"this {codec.name} cannot be part of a key, a set or a context")
    return children if keys is None else tuple(zip(keys, children, strict=True))


def _as_parts(codec: NodeCodec, data: Any) -> Parts:
    kind = codec.description.kind
    if kind == "custom":
        context, keys, children = data
        if type(children) is not tuple or type(keys) is range:
            raise TypeError("its keys and children are no tuples")
        return Parts(list(children), keys, context=context)
    if kind == "sequence":
        return Parts(list(data))
    parts = Parts.of({key: item for key, item in data})  # noqa: C416 (dict() would list each item)
    if kind != "mapping":
        fields = tuple(
            key for key, _ in data if kind == "namedtuple" or key in codec.description.fields
        )
        check_fields(codec, Description(kind, fields))
    return parts


def _why_not(value: Any) -> str:
    name = registry.default_name(type(value))
    if framework_for(type(value)):
        return f"a {name} cannot be part of a key, a set or a context"
    if is_function(value):
        return (
            "a function or a class cannot be saved; only within a dataclass "
            "or another known node is it left for like= to supply"
        )
    if hasattr(value, "state_dict"):
        return f"a {name} cannot be saved; save its state_dict(), or treevault.attrs.track(it)"
    base = next(
        (base for base in type(value).__mro__[1:-1] if base in NATIVE or codec_for(base)), None
    )
    cause = (
        f"would come back as a plain {base.__name__}; convert it"
        if base
        else "cannot be saved; make it a dataclass"
    )
    return f"a {name} {cause}, or register it with treevault.tree.register_pytree_node"
