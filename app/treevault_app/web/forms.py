"""The fields of a posted form."""

from collections import defaultdict
from typing import Annotated
from urllib.parse import parse_qsl

from fastapi import Depends, Request

from treevault_schemas.errors import InvalidInput


async def _fields(request: Request) -> defaultdict[str, str]:
    try:
        pairs = parse_qsl((await request.body()).decode(), errors="strict", max_num_fields=100)
    except ValueError:
        raise InvalidInput("a form has up to 100 fields of URL-encoded UTF-8") from None
    return defaultdict(str, pairs)


Form = Annotated[defaultdict[str, str], Depends(_fields)]
"""A field that was left empty, and a box that was not ticked, read as ""."""
