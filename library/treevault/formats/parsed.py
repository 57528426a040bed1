"""Limits and checks on parsed data. A bad value stays in place as a Fault, to get its path."""

import math

from treevault.formats.body import ARRAY_BYTES
from treevault_schemas.budget import reserve, weigh_json
from treevault_schemas.errors import InvalidInput, TooLarge
from treevault_schemas.json.strict import Fault, parse_with_faults
from treevault_schemas.limits import Limits, MiB
from treevault_schemas.tree.arrays import Form, decode_form
from treevault_schemas.tree.scalars import Json, is_text

MAX_NESTING = 198
"""How deep a context or a scalar may nest within its node or leaf."""

_SCAN = MiB
_forms: dict[str, Form] = {}


def most_values(limits: Limits) -> int:
    """The most values that a parser may hold, counting a value as 1 and a container as 2 more.

    A `$` form spells one node with several values. The exact count follows, on the parsed data.
    """
    return 6 * limits.nodes + 65536


def too_many(limits: Limits) -> TooLarge:
    return TooLarge(f"the tree has more than {limits.nodes} nodes and leaves")


def too_deep(limits: Limits) -> TooLarge:
    return TooLarge(f"the tree nests deeper than {limits.depth} levels")


def check_plain(data: Json, *, strict: bool, depth: int = MAX_NESTING) -> None:
    """Refuse faults and deep nesting and, if `strict`, all that strict JSON cannot hold."""
    level = [data]
    for _ in range(depth + 1):
        below: list[Json] = []
        for item in level:
            if type(item) is list:
                below += item
            elif type(item) is dict:
                if not all(type(key) is str for key in item):
                    raise InvalidInput("the keys of an object in a $ form must be strings")
                below += item.values()
            elif type(item) is Fault:
                raise InvalidInput(item.cause)
            elif not (item is None or type(item) in (str, int, bool)):
                _check_other(item, strict)
        if not (level := below):
            return
    raise TooLarge(f"a value nests deeper than {depth} levels")


def _check_other(item: object, strict: bool) -> None:
    if type(item) not in (float, bytes):
        raise InvalidInput("an array cannot stand in a key, a scalar or a context")
    if strict and not (type(item) is float and math.isfinite(item)):
        raise InvalidInput(f"a context is strict JSON, which cannot hold {item!r:.40}")


def read_form(flags: dict[str, Json]) -> Form:
    """Decode a form, once for the many arrays that share it. A size may be written `2.0`.

    >>> print(read_form({"dtype": "int8", "shape": [2.0, 3]}))
    int8[2, 3]
    """
    text = repr(flags)
    if (form := _forms.get(text)) is None:
        if type(shape := flags.get("shape")) is list:
            sizes = [int(n) if type(n) is float and n.is_integer() else n for n in shape]
            flags = flags | {"shape": sizes}
        form = decode_form(flags)
        if len(_forms) > 1000:
            _forms.clear()
        if len(text) < 1000:
            _forms[text] = form
    return form


def is_portable(data: Json) -> bool:
    """Whether msgpack can hold this JSON value too."""
    if type(data) is list:
        return all(map(is_portable, data))
    if type(data) is dict:
        return all(map(is_text, data)) and all(map(is_portable, data.values()))
    if type(data) is str:
        return is_text(data)
    return type(data) is not int or -(2**63) <= data < 2**64


def parse_within(text: str, limits: Limits, *, tree: bool = False) -> Json:
    """Parse JSON once a count has shown it to be within the limits, leaving Faults in place.

    `tree` says that the text is a document, whose plain values are nodes.
    """
    commas, containers, empty = _count(text)
    plain = tree and '"$' not in text and '"\\u0024' not in text
    if plain and 1 + commas + max(0, containers - empty) > limits.nodes:
        raise too_many(limits)
    if commas + 2 * containers > most_values(limits):
        raise TooLarge(
            f"the JSON has too many values for the limit of {limits.nodes} nodes and leaves; "
            "msgpack needs fewer"
        )
    reserve(weigh_json(text) + ARRAY_BYTES * text.count('"$array"'))
    return parse_with_faults(text)


def _count(text: str) -> tuple[int, int, int]:
    """Count commas, containers and empty containers, except in strings and `$array` numbers."""
    text = text.replace("\\\\", "").replace('\\"', "").replace('"$array"', "\1")
    commas = containers = empty = quotes = 0
    in_array = False
    for start in range(0, len(text), _SCAN):
        parts = text[start : start + _SCAN].split('"')
        outside = '"'.join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1
        containers += outside.count("[") + outside.count("{")
        packed = "".join(outside.split())
        empty += packed.count("[]") + packed.count("{}") + packed.endswith(("[", "{"))
        for number, run in enumerate(outside.split("\1")):
            # The numbers of an array end, at the latest, at the next string or brace.
            in_array = in_array or number > 0
            ends = [at for mark in '"{}' if (at := run.find(mark)) >= 0] if in_array else [0]
            commas += run.count(",", min(ends)) if ends else 0
            in_array = not ends
        in_array = in_array and quotes % 2 == 0
    return commas, containers, empty
