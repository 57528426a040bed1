"""The fields of a posted form."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Annotated, TypeVar
from urllib.parse import parse_qsl

from fastapi import Depends, Request

from treevault_schemas.errors import InvalidInput

N = TypeVar("N", int, float)


async def _fields(request: Request) -> defaultdict[str, str]:
    try:
        pairs = parse_qsl((await request.body()).decode(), errors="strict", max_num_fields=100)
    except ValueError:
        raise InvalidInput("a form has up to 100 fields of URL-encoded UTF-8") from None
    return defaultdict(str, pairs)


Form = Annotated[defaultdict[str, str], Depends(_fields)]
"""A field that was left empty, and a box that was not ticked, read as ""."""


def number_in(fields: Mapping[str, str], name: str, kind: type[N]) -> N | None:
    """Read a field as an int or a float. An empty field gives None."""
    text = fields.get(name, "").strip()
    try:
        return kind(text) if text else None
    except ValueError:
        wanted = "a whole number" if kind is int else "a number such as 0.31"
        raise InvalidInput(f"{name} is {wanted}, not {text!r:.80}") from None
