"""Removing a whole repository."""

import os
from contextlib import suppress

from treevault_storage.backends.local import RESERVE, SCRATCH, Local
from treevault_storage.catalog import hints
from treevault_storage.catalog.transactions import Transaction
from treevault_storage.layout import BLOBS, CATALOG, DAMAGED, LOG, MARKER, PACKS, REPACKED, listing
from treevault_storage.log.ledger import Ledger
from treevault_storage.log.records import Records

_FOLDERS = (PACKS, REPACKED, BLOBS, DAMAGED, LOG)


def destroy(ledger: Ledger) -> None:
    """Remove the repository's records and files, and leave any other files."""

    def clear(tx: Transaction) -> None:
        Records.clear(tx, None)
        hints.clear(tx)

    backend = ledger.backend
    ledger.catalog.write(clear)  # First, so that no other process can change it any more.
    ledger.catalog.close()
    backend.remove([key for folder in _FOLDERS for key in listing(backend, folder)])
    backend.remove([MARKER])
    if isinstance(backend, Local):
        backend.remove([CATALOG, f"{CATALOG}-journal", RESERVE])
        for folder in (*_FOLDERS, SCRATCH, ""):
            with suppress(OSError):
                os.rmdir(f"{backend.location}/{folder}")
