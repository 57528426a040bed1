"""Keeping the log short: a snapshot replaces the entries before it."""

from contextlib import suppress

from treevault_schemas.errors import Forbidden
from treevault_schemas.limits import MiB
from treevault_storage.layout import LOG, SNAPSHOTS, number_in, our_keys
from treevault_storage.log.commit import Log, Need
from treevault_storage.log.entries import read_entry, snapshot_key, spare_key, spare_keys
from treevault_storage.log.records import Records
from treevault_storage.log.snapshots import PieceGone
from treevault_storage.log.state import State

ENTRIES_PER_SNAPSHOT = 64
"""A snapshot follows this many entries, or more in a large repository, where it costs more."""
_TAIL_BYTES, _TAIL_RECORDS = 32 * MiB, 50_000
"""It also follows once the entries have this many bytes or records, which each process keeps."""


def is_due(state: State) -> bool:
    entries = state.number - state.snapshot.number - len(state.snapshot.pieces) // 2
    is_large = state.tail_memory > _TAIL_BYTES or len(state.tail) > _TAIL_RECORDS
    return entries >= ENTRIES_PER_SNAPSHOT or is_large


def snapshot(log: Log) -> None:
    """Write a snapshot, and remove the files that it replaces."""
    base = log.refresh()

    def switch(records: Records) -> None:
        # Snapshots share pieces, so each has to build on the one before. The log orders them.
        if (state := records.state).snapshot.number == base.snapshot.number:
            records.pieces = pieces
            for key, value in state.tail.items() - base.tail.items():
                records.changes.setdefault(key, value)

    try:
        pieces = log.with_reserve(lambda: base.snapshot.write_changed(base.tail), Need.GC)
        log.change(switch, Need.GC)
    except PieceGone:
        if log.refresh().snapshot.number == base.snapshot.number:
            raise
    # Where a bucket denies deletes, a failure here would have every sweep try again.
    with suppress(Forbidden):
        trim(log)


def trim(log: Log) -> None:
    """Remove the entries before the newest snapshot, and the pieces that it no longer has."""
    state, backend = log.refresh(), log.backend
    name, current = state.marker.log, state.snapshot
    if (entry := read_entry(backend, name, current.number)) is None or entry.pieces is None:
        return  # A newer snapshot has replaced this one already.
    log.sync()
    # This file goes first: it tells writers and readers that earlier names no longer count.
    log.with_reserve(lambda: backend.add(snapshot_key(name, entry.number), entry.frame), Need.GC)
    log.sync()
    needed = {key for piece in current.pieces for key in current.files(piece)}
    files = our_keys(backend, f"{LOG}/{name}") + our_keys(backend, f"{SNAPSHOTS}/{name}")
    backend.remove([key for key in files if number_in(key) < entry.number and key not in needed])


def write_spare(log: Log) -> None:
    """Keep copies of the newest entry and the newest snapshot entry apart from the log.

    The first shows when the log has lost its end, and the second outlasts the loss of its folder.
    """
    state, backend = log.state, log.backend
    if state.last is None:
        return
    older, name = spare_keys(backend, state.marker.log), state.marker.log
    if all(number_in(key) < state.number for key in older):
        log.sync()  # A power cut must not leave a spare ahead of the log.
        for number in sorted({state.snapshot.number, state.number} - set(map(number_in, older))):
            entry = read_entry(backend, name, number)
            if entry and entry.hash == state.hash_of_entry(number):
                backend.add(spare_key(name, number, entry.hash), entry.frame)
        # A spare from another history stays, for the next reader to find.
        ours = (key for key in older if state.hash_of_entry(number_in(key)) in (None, key[-16:]))
        backend.remove([key for key in ours if number_in(key) != state.snapshot.number])
