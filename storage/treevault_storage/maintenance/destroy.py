"""Removing a whole repository."""

import os
from contextlib import suppress

from treevault_storage.backends import Backend
from treevault_storage.backends.directory import SCRATCH
from treevault_storage.layout import FOLDERS, LOG, MARKER, our_keys


def destroy(backend: Backend) -> None:
    """Remove the repository's files, and leave any others. It can be repeated."""
    # The log goes first, so that no other process can change the repository any more.
    for folder in (LOG, *FOLDERS):
        backend.remove(our_keys(backend, folder))
    backend.remove([*backend.keys(SCRATCH), MARKER])
    if not backend.remote:
        for top in (*FOLDERS, SCRATCH):
            for folder, _, _ in os.walk(f"{backend.location}/{top}", topdown=False):
                with suppress(OSError):
                    os.rmdir(folder)
        with suppress(OSError):
            os.rmdir(backend.location)
