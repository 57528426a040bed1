"""How code that is about to build something large asks for the memory first.

A server gives each request an Account. Anywhere else there is none, and these calls do nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

from treevault_schemas.limits import KiB, MiB

LARGE = 96 * MiB
"""Work that needs this much would hold the GIL for long, if it were done in single calls to C."""


class Account(Protocol):
    reserved: int

    def reserve(self, nbytes: int, wait: bool = True) -> None:
        """Wait until the bytes are free. Raises Unavailable, or TooLarge if they never can be."""

    def release(self, nbytes: int) -> None: ...


ACCOUNT: ContextVar[Account | None] = ContextVar("account", default=None)


def reserve(nbytes: int, wait: bool = True) -> None:
    """Reserve memory until the request ends, or until the enclosing `temporarily` block does."""
    if account := ACCOUNT.get():
        account.reserve(nbytes, wait)


def resize(nbytes: int) -> None:
    """Have just this much reserved in all, once the data of the steps before is gone."""
    if account := ACCOUNT.get():
        if nbytes > account.reserved:
            account.reserve(nbytes - account.reserved)
        else:
            account.release(account.reserved - nbytes)


class Meter:
    """Reserves in a few growing steps for something that is built bit by bit."""

    def __init__(self) -> None:
        self.used = self._reserved = 0

    def add(self, nbytes: int) -> None:
        self.used += nbytes
        if self.used > self._reserved:
            step = self.used - self._reserved + min(self.used // 4 + 16 * KiB, 32 * MiB)
            reserve(step)
            self._reserved += step


@contextmanager
def temporarily() -> Iterator[None]:
    """Release what is reserved within the block at its end, by when it must have been freed."""
    account = ACCOUNT.get()
    before = account.reserved if account else 0
    try:
        yield
    finally:
        if account:
            account.release(account.reserved - before)


def is_large_request() -> bool:
    account = ACCOUNT.get()
    return account is not None and account.reserved >= LARGE
