"""Values that stand in a manifest (scalar leaves, keys, metadata), and their strict JSON.

A class that the reader may not have is held by name, as a `Member` or a `Value`. Tuples occur in
keys and inside a `Value`; as a part of a tree, a tuple is a node.
"""

import base64
import math
import struct
from dataclasses import dataclass
from typing import Any, TypeAlias

from treevault_schemas.errors import InvalidInput

Json: TypeAlias = Any


@dataclass(frozen=True, slots=True, repr=False)
class Member:
    """A member of an enum."""

    type: str
    name: str

    def __repr__(self) -> str:
        return f"{self.type.rpartition('.')[2]}.{self.name}"


@dataclass(frozen=True, slots=True, repr=False)
class Value:
    """A value of a class, without arrays in it: a type name, and the data that rebuilds it."""

    type: str
    data: "Scalar"

    def __repr__(self) -> str:
        inner = show(self.data)
        return self.type.rpartition(".")[2] + (inner if type(self.data) is tuple else f"({inner})")


Scalar: TypeAlias = (
    bool | int | float | complex | str | bytes | Member | Value | tuple["Scalar", ...] | None
)

SCALAR_FORMS = frozenset({"$int", "$float", "$complex", "$str", "$bytes", "$enum", "$value"})
FUNCTION = "treevault.function"
"""The type of the Value that stands where a function was; its data is the function's name."""

_NAMED_FLOATS = {"nan": math.nan, "inf": math.inf, "-inf": -math.inf}
_FLOAT_NAMES = {struct.pack(">d", value): name for name, value in _NAMED_FLOATS.items()}
_MAX_NESTING = 200


def show(value: Scalar) -> str:
    """Print a value as `repr` does, with integers too long for decimal in hex."""
    if type(value) is int and value.bit_length() > 4096:
        return hex(value)
    if type(value) is tuple:
        return "(" + ", ".join(map(show, value)) + "," * (len(value) == 1) + ")"
    return repr(value)


def is_text(value: str) -> bool:
    """Whether UTF-8 can hold the string, which it can unless there are lone surrogates."""
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            return False
    return True


def is_strict_json(data: Json, _depth: int = 0) -> bool:
    """Whether parsed JSON is free of NaN and Infinity, and not too deep to write again."""
    if type(data) in (list, dict):
        items = data.values() if type(data) is dict else data
        return _depth < _MAX_NESTING and all(is_strict_json(item, _depth + 1) for item in items)
    return type(data) is not float or math.isfinite(data)


def encode_scalar(value: Scalar) -> Json:
    """Turn a scalar into data that both strict JSON and msgpack hold exactly.

    >>> encode_scalar((1.5, float("inf"), b"hi", 2**64))
    [1.5, {'$float': 'inf'}, {'$bytes': 'aGk='}, {'$int': '0x10000000000000000'}]
    """
    if value is None or type(value) is bool:
        return value
    if type(value) is str:
        return value if is_text(value) else {"$str": _base64(value.encode(errors="surrogatepass"))}
    if type(value) is int:
        return value if -(2**63) <= value < 2**64 else {"$int": hex(value)}
    if type(value) is float:
        if math.isfinite(value):
            return value
        bits = struct.pack(">d", value)
        return {"$float": _FLOAT_NAMES.get(bits) or f"0x{bits.hex()}"}
    if type(value) is tuple:
        return [encode_scalar(item) for item in value]
    if type(value) is bytes:
        return {"$bytes": _base64(value)}
    if type(value) is complex:
        return {"$complex": [encode_scalar(value.real), encode_scalar(value.imag)]}
    if type(value) is Member:
        return {"$enum": value.type, "name": value.name}
    if type(value) is Value:
        return {"$value": value.type, "data": encode_scalar(value.data)}
    raise InvalidInput(f"a {type(value).__name__} is no scalar")


def decode_scalar(data: Json, _depth: int = 0) -> Scalar:
    """The inverse of `encode_scalar`.

    >>> decode_scalar([1.5, {"$float": "inf"}, {"$bytes": "aGk="}])
    (1.5, inf, b'hi')
    """
    if data is None or type(data) in (bool, int, float, str, bytes):
        return data  # type: ignore[no-any-return]
    if _depth > _MAX_NESTING:
        raise InvalidInput(f"a value nests deeper than {_MAX_NESTING} levels")
    if type(data) is list:
        return tuple([decode_scalar(item, _depth + 1) for item in data])
    try:
        match data:
            case {"$value": str(name), "data": inner} if len(data) == 2 and is_text(name):
                return Value(name, decode_scalar(inner, _depth + 1))
            case {"$enum": str(name), "name": str(key)} if len(data) == 2 and is_text(name + key):
                return Member(name, key)
            case dict() if len(data) == 1:
                return _decode_form(*next(iter(data.items())))
    except InvalidInput:
        raise
    except (ValueError, TypeError, OverflowError, struct.error) as error:
        raise InvalidInput(f"malformed {next(iter(data))} value: {error}") from None
    raise InvalidInput(f"expected a scalar or one of the forms {', '.join(sorted(SCALAR_FORMS))}")


def _decode_form(form: str, data: Json) -> Scalar:
    match form, data:
        case "$int", str():
            return int(data, 0)
        case "$float", str() if data in _NAMED_FLOATS:
            return _NAMED_FLOATS[data]
        case "$float", str():
            return float(struct.unpack(">d", bytes.fromhex(data.removeprefix("0x")))[0])
        case "$bytes", str():
            return base64.b64decode(data, validate=True)
        case "$str", str():
            return base64.b64decode(data, validate=True).decode(errors="surrogatepass")
        case "$complex", [_, _]:
            real, imaginary = (
                decode_scalar(data[0], _MAX_NESTING),
                decode_scalar(data[1], _MAX_NESTING),
            )
            if isinstance(real, int | float) and isinstance(imaginary, int | float):
                return complex(real, imaginary)
    raise ValueError("it does not hold what that form needs")


def encode_meta(value: Any, _depth: int = 0) -> Json:
    """Encode metrics or metadata, which are dicts, lists and scalars, as strict JSON.

    >>> encode_meta({"loss": float("nan"), "gpus": [0, 1]})
    {'loss': {'$float': 'nan'}, 'gpus': [0, 1]}
    """
    if _depth > 32:
        raise InvalidInput("meta nests deeper than 32 levels")
    if isinstance(value, dict):
        if all(type(key) is str and key[:1] != "$" and is_text(key) for key in value):
            return {key: encode_meta(item, _depth + 1) for key, item in value.items()}
        return {
            "$items": [[encode_scalar(k), encode_meta(v, _depth + 1)] for k, v in value.items()]
        }
    if isinstance(value, list | tuple):
        return [encode_meta(item, _depth + 1) for item in value]
    try:
        return encode_scalar(value)
    except InvalidInput:
        raise InvalidInput(
            f"meta holds dicts, lists and Python scalars, not a {type(value).__name__}; "
            "convert it, or put it in the tree"
        ) from None


def decode_meta(data: Json, _depth: int = 0) -> Any:
    """The inverse of `encode_meta`."""
    if _depth > 32:
        raise InvalidInput("meta nests deeper than 32 levels")
    match data:
        case list():
            return [decode_meta(item, _depth + 1) for item in data]
        case {"$items": list(items)} if all(type(i) is list and len(i) == 2 for i in items):
            return {decode_scalar(key): decode_meta(item, _depth + 1) for key, item in items}
        case dict() if SCALAR_FORMS.isdisjoint(data):
            return {key: decode_meta(item, _depth + 1) for key, item in data.items()}
    return decode_scalar(data)


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
