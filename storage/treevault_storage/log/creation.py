"""Starting a log. It counts only once the marker names it."""

import uuid
from contextlib import suppress

from treevault_schemas.errors import RepositoryError, TreevaultError
from treevault_storage.backends import Backend
from treevault_storage.backends.parallel import ask_each
from treevault_storage.layout import LOG, SNAPSHOTS
from treevault_storage.log.entries import Changes, Entry, Head, entry_key, snapshot_key
from treevault_storage.log.snapshots import Snapshot

_RACERS = 8


def create_log(backend: Backend, records: Changes, head: Head) -> str:
    """Write a log whose first entry has these records, and return its name."""
    log = uuid.uuid4().hex
    try:
        pieces = Snapshot(backend, log, 0, []).write_changed(records)
        frame = Entry.make(1, "", head, {}, pieces).frame
        backend.add(entry_key(log, 1), 2 * frame)
        racers = range(_RACERS if backend.remote else 2)
        won = ask_each(lambda _: backend.add(snapshot_key(log, 1), frame), racers, backend.remote)
        if sum(won.values()) > 1:
            raise RepositoryError(
                f"{backend.location} ignores conditional writes: it let two writers create one "
                "file, so they could overwrite each other's saves. Use a store that honours "
                "If-None-Match, or upgrade this one"
            )
    except BaseException:
        discard_log(backend, log)
        raise
    return log


def discard_log(backend: Backend, log: str) -> None:
    """Remove a log that the marker never named."""
    with suppress(TreevaultError):
        backend.remove([*backend.keys(f"{LOG}/{log}"), *backend.keys(f"{SNAPSHOTS}/{log}")])
