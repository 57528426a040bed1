"""The reserve: deleting writes to the catalog, so on a full disk it needs space kept for it."""

from collections.abc import Callable
from typing import TypeVar

from treevault_schemas.errors import StorageFull
from treevault_schemas.limits import KiB
from treevault_storage.backends import Backend
from treevault_storage.catalog import Catalog, Transaction

T = TypeVar("T")

_STEP = 256 * KiB
_TRIES = 8
_MOST = 1024 * _STEP


def fill_reserve(backend: Backend, catalog: Catalog) -> None:
    """Before anything new is stored. A journal is never larger than its database."""
    backend.reserve(min(_MOST, (catalog.database.size() // _STEP + 2) * _STEP))


def with_reserve(backend: Backend, catalog: Catalog, function: Callable[[Transaction], T]) -> T:
    """Run a transaction that leads to free space."""
    for _ in range(_TRIES):  # A running save may take the freed space first.
        try:
            return catalog.write(function)
        except StorageFull:
            backend.free_reserve()
    return catalog.write(function)
