"""How a parser asks a server for memory, when the size of its input shows only as it is read.

A server estimates most of a request's memory as the request enters, and gives it an Account.
Outside a server there is no Account, and `reserve` does nothing.
"""

from contextvars import ContextVar
from typing import Protocol

from treevault_schemas.limits import MiB

LARGE = 96 * MiB
"""A request that needs this much would hold the GIL for long in a single call to C."""


class Account(Protocol):
    reserved: int

    def reserve(self, nbytes: int) -> None:
        """Wait until the bytes are free. Raises Unavailable, or TooLarge if they never can be."""


ACCOUNT: ContextVar[Account | None] = ContextVar("account", default=None)


def reserve(nbytes: int) -> None:
    """Reserve memory for the current request."""
    if account := ACCOUNT.get():
        account.reserve(nbytes)


def is_large_request() -> bool:
    account = ACCOUNT.get()
    return account is not None and account.reserved >= LARGE


def weigh_json(text: str) -> int:
    """Estimate the bytes of the parsed data, and of a tree made from it, without the text."""
    length, objects, lists = len(text), text.count("{"), text.count("[")
    commas, keys = text.count(","), text.count(":")
    strings = max(0, text.count('"') // 2 - keys)
    # The parser keeps one copy of equal keys, and these are the ones that come in numbers.
    for form in ('"children_spec"', '"$array"'):
        keys -= 3 * text.count(form)
    # Python keeps one copy of each number of one digit.
    numbers = min(max(0, commas - strings - objects), max(0, length - 2 * commas))
    width = 1 if text.isascii() and "\\u" not in text else 4
    containers = 190 * objects + 170 * lists + 20 * commas
    return width * length + containers + 250 * max(0, keys) + 56 * strings + 32 * numbers
