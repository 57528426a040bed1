"""What a repository does without being asked: freeing space, and catching up on its mirror."""

import logging
from collections.abc import Callable
from typing import TypeVar

from treevault_schemas.errors import Forbidden, StorageFull, TreevaultError
from treevault_storage import gc, sweeper
from treevault_storage.backends import Backend
from treevault_storage.catalog import Catalog
from treevault_storage.layout import MARKER
from treevault_storage.mirror import mirror
from treevault_storage.space import fill_reserve

T = TypeVar("T")

_log = logging.getLogger("treevault")


class Housekeeping:
    """A failure here undoes nothing that was asked for: it is logged, and a sweep tries again."""

    def __init__(self, backend: Backend, catalog: Catalog) -> None:
        self._backend, self._catalog = backend, catalog
        self._marker = backend.get(MARKER)
        self._closed = False
        self._complaint = ""
        sweeper.watch(self)

    def with_room(self, store: Callable[[], T]) -> T:
        """On a full disk, collect what the sweeper has not got to yet, and try once more."""
        try:
            fill_reserve(self._backend, self._catalog)
            return store()
        except StorageFull:
            self.sweep()
            fill_reserve(self._backend, self._catalog)
            return store()

    def mirror(self) -> None:
        self._try(lambda: mirror(self._backend, self._catalog))

    def remove_manifests(self, ids: list[str]) -> None:
        self._try(lambda: gc.remove_manifests(self._backend, self._catalog, ids))

    def sweep_soon(self) -> None:
        sweeper.sweep_soon(self)

    def sweep(self) -> None:
        self._try(self._sweep)

    def close(self) -> None:
        if not self._closed:
            sweeper.forget(self)
            self.sweep()
            self._closed = True

    def _sweep(self) -> None:
        if self._backend.get(MARKER) != self._marker:
            return  # The directory was removed while it was open, and may be another's by now.
        garbage, unmirrored, receipts = self._catalog.read(gc.work_to_do)
        if garbage:
            gc.collect(self._backend, self._catalog)
        if unmirrored:
            mirror(self._backend, self._catalog)
        if receipts:
            self._catalog.write(gc.remove_old_receipts)

    def _try(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Forbidden:
            pass  # A reader has nothing to clean up.
        except TreevaultError as error:
            if not self._closed and str(error) != self._complaint:
                _log.warning("treevault will try its housekeeping again later: %s", error)
            self._complaint = str(error)
