"""The one parser for JSON that comes from outside. It drops nothing and changes nothing.

Python's own keeps the last of two equal keys, reads 1e999 as infinity, and lets in NaN.
"""

import io
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import NoReturn

from treevault_schemas.budget import is_large_request, reserve, weigh_json
from treevault_schemas.errors import InvalidInput
from treevault_schemas.limits import MiB
from treevault_schemas.tree.scalars import Json

_LEAF_SPEC_TEXT = '{"type":null,"context":null,"children_spec":[]}'
_MARK = "-Infinity"
"""A word for which the parser asks its caller, and which strict JSON does not have."""
_PARSED_AT_ONCE = 8 * MiB
_SLIPS = {
    r"//|/\*|#": "JSON has no comments",
    r"```": "this is a Markdown fence",
    r",?\s*[\]}]": "a value is missing, or there is a trailing comma",
    "['\u2018\u201c]": "strings take plain double quotes",
    r"True|False|None|nan|-?inf": "JSON spells these true, false, null, NaN and Infinity",
}
"""Hints for common mistakes, by a pattern of the text at which the parser stops."""


@dataclass(frozen=True, slots=True)
class Fault:
    """Stands in for a bad value, so that code that walks the tree can name the value's path."""

    cause: str


def parse_json(
    text: str | bytes | bytearray, what: str, *, nan: bool = False, marked: Json = None
) -> Json:
    """Parse `text`, which errors call `what`. `nan` lets in NaN and Infinity as Python writes them.

    If `marked` is given, each `_MARK` in the text stands for that one object.

    >>> parse_json('{"a": 1, "a": 2}', "meta")
    Traceback (most recent call last):
    treevault_schemas.errors.InvalidInput: meta is no valid JSON: the key 'a' occurs twice
    """
    try:
        return _parse(text if isinstance(text, str) else decode_text(text), _refuse, nan, marked)
    except InvalidInput as error:
        raise InvalidInput(f"{what} is no valid JSON: {error}") from None
    except RecursionError:
        raise InvalidInput(f"{what} is no valid JSON: it nests too deeply") from None


def parse_with_faults(text: str) -> Json:
    """Parse `text` with NaN and Infinity let in, and a Fault in the place of each bad value.

    >>> parse_with_faults('[1e999, {"a": 1, "a": 2}]')
    [Fault(cause='1e999 overflows float64'), Fault(cause="the key 'a' occurs twice")]
    """
    return _parse(text, Fault, nan=True)


def parse_manifest(data: bytes | bytearray | memoryview, what: str) -> Json:
    """Parse JSON that holds a treespec, once there is memory for the data and for its tree."""
    text = decode_text(data)
    # Every leaf has the same object in a treespec. Parsing it only once saves time and memory.
    marked = None if _MARK in text else json.loads(_LEAF_SPEC_TEXT)
    text = text.replace(_LEAF_SPEC_TEXT, _MARK) if marked else text
    reserve(weigh_json(text))
    return parse_json(text, what, marked=marked)


def decode_text(data: bytes | bytearray | memoryview) -> str:
    """Decode JSON as editors and shells save it: UTF-8, 16 or 32, with or without a BOM."""
    try:
        return str(data, json.detect_encoding(bytes(data[:4])))
    except UnicodeDecodeError as error:
        raise InvalidInput(
            f"the JSON is not {error.encoding} text at byte {error.start}; save it as UTF-8"
        ) from None


def write_json(encoder: json.JSONEncoder, data: Json) -> bytes:
    """Encode in UTF-8, escaping lone surrogates. In a large request, other threads get turns."""
    if not is_large_request():
        return encoder.encode(data).encode(errors="backslashreplace")
    out, parts = io.BytesIO(), encoder.iterencode(data)
    while text := "".join(islice(parts, 4096)):
        out.write(text.encode(errors="backslashreplace"))
    return out.getvalue()


def _parse(text: str, bad: Callable[[str], Fault], nan: bool, marked: Json = None) -> Json:
    def make_object(pairs: list[tuple[str, Json]]) -> Json:
        data = dict(pairs)
        if len(data) == len(pairs):
            return data
        twice = next(key for key, _ in pairs if data.pop(key, Fault) is Fault)
        return bad(f"the key {twice!r:.200} occurs twice")

    def make_float(digits: str) -> float | Fault:
        value = float(digits)
        return value if value - value == 0 else bad(f"{digits:.40} overflows float64")

    def make_constant(name: str) -> Json:
        if marked and name == _MARK:
            return marked
        return float(name) if nan else bad(f"{name} is no finite float64")

    takes_long = is_large_request() and len(text) > _PARSED_AT_ONCE
    try:
        return json.loads(
            text,
            object_pairs_hook=make_object,
            parse_float=make_float,
            # Each call into Python lets other threads run, such as a health check's.
            parse_int=(lambda digits: int(digits)) if takes_long else None,
            parse_constant=make_constant,
        )
    except InvalidInput:
        raise
    except json.JSONDecodeError as error:
        raise InvalidInput(_explain(error)) from None
    except ValueError:
        raise InvalidInput(
            'an integer has too many digits for JSON; write it as {"$int": "0x…"}'
        ) from None


def _refuse(cause: str) -> NoReturn:
    raise InvalidInput(cause)


def _explain(error: json.JSONDecodeError) -> str:
    if not error.doc.strip():
        return "there is no JSON: the text is empty"
    cause = error.msg.removesuffix(" at").removesuffix(" starting").lower()
    if cause == "extra data":
        cause = "trailing bytes after the end of the tree"
    elif error.pos >= len(error.doc) or cause == "unterminated string":
        cause = f"the text is truncated ({cause})"
    for pattern, slip in _SLIPS.items():
        if re.compile(pattern).match(error.doc, error.pos) and not cause.startswith("trailing"):
            cause += f" ({slip})"
    near = error.doc[max(0, error.pos - 30) : error.pos + 20]
    return f"malformed JSON at line {error.lineno}, column {error.colno}: {cause}, near {near!r}"
