"""Finding the newest state of a log, while others add entries and remove old ones.

Entries below the newest `.snapshot` file may have been removed, and a writer who was stalled may
then create one of their names again. Such a file is no part of the history. So whatever was read or
written counts only once a later listing shows no snapshot above it.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import call
from typing import Any, NamedTuple

from treevault_schemas.errors import RepositoryError, Unreadable
from treevault_storage.backends import Backend
from treevault_storage.backends.parallel import ask_each
from treevault_storage.layout import LOG, Marker, number_in, our_keys, read_marker
from treevault_storage.log.entries import Entry, Head, entry_key, read_entry, spare_keys
from treevault_storage.log.state import State

_SEAL_BYTES = 24
"""This much of a frame's start holds its hash."""


class BrokenLog(RepositoryError):
    """The log lacks entries, or mixes two histories."""


class Listed(NamedTuple):
    numbers: list[int]
    """The numbers that the log's files have, in order."""
    snapshot: int
    """The number of the newest `.snapshot` file, or 0."""

    def continues(self, state: State) -> bool:
        """Tell whether the files after this state's entry are all part of the history."""
        return self.numbers[:1] == [state.number] and self.snapshot <= state.number


def list_log(backend: Backend, log: str, first: int = 0) -> Listed:
    keys = our_keys(backend, f"{LOG}/{log}", f"{LOG}/{log}/{first:012}")
    snapshot = max((number_in(key) for key in keys if key.endswith(".snapshot")), default=0)
    return Listed(sorted(set(map(number_in, keys))), snapshot)


def read_log(backend: Backend, marker: Marker) -> State:
    """Read a log for the first time, and check it against the spare copies of its last entries."""
    spares = spare_keys(backend, marker.log)  # These first: the log has then reached all of them.
    state = catch_up(State.without_entries(backend, marker, {}, Head()))
    for key in spares:
        number, hash = number_in(key), key.rpartition("-")[2]
        if number == state.number + 1:  # Only the last entry's own file is gone.
            state = _applied(state, number, number)
        if number > state.number:
            raise _broken(state, f"ends at entry {state.number}, but had reached entry {number}")
        if state.hash_of_entry(number) not in (None, hash):
            raise _mixed(state, number)
    return state


def catch_up(state: State, meanwhile: Callable[[State], object] | None = None) -> State:
    """Return a state that has every entry which was acknowledged before this call.

    `meanwhile` sees a new state beside the listing that confirms the state, so it may only read.
    """
    backend, log = state.backend, state.marker.log
    listed = list_log(backend, log, state.number)
    if listed.continues(state) and listed.numbers[-1] == state.number:
        return state
    while True:
        failure = None
        try:
            newer = _read_listed(state, listed)
        except BrokenLog as error:
            failure = error
        asks: list[Callable[[], Any]] = [partial(list_log, backend, log, state.number)]
        asks += [partial(meanwhile, newer)] if meanwhile and not failure else []
        before, listed = listed, ask_each(call, asks, backend.remote)[asks[0]]
        if failure is None and listed.snapshot <= before.snapshot:
            return _same_history(state, newer)
        if failure and listed == before:  # Otherwise a snapshot may have removed what was missed.
            raise failure


def read_entries(state: State, first: int, last: int) -> list[Entry | None]:
    read = partial(read_entry, state.backend, state.marker.log)
    return list(ask_each(read, range(first, last + 1), state.backend.remote).values())


def check_last_entry(state: State) -> None:
    """Raise if the state's entry was swapped for another, as when a backup is put back and used."""
    key, start = entry_key(state.marker.log, state.number), memoryview(bytearray(_SEAL_BYTES))
    with suppress(Unreadable):
        is_there = state.backend.read_into(key, 0, start)
        if state.last and is_there and not state.last.frame.startswith(start):
            _same_history(state, read_log(state.backend, state.marker))


def _read_listed(state: State, listed: Listed) -> State:
    if listed.continues(state):
        return _applied(state, state.number + 1, listed.numbers[-1])
    if listed.snapshot <= state.number and state.last:
        # The file of the state's own entry is gone, though no snapshot has replaced it.
        return read_log(state.backend, state.marker)
    if not listed.numbers:
        raise _broken(state, "is gone")
    empty = State.without_entries(state.backend, state.marker, {}, Head())
    return _applied(empty, listed.snapshot or listed.numbers[0], listed.numbers[-1])


def _applied(state: State, first: int, last: int) -> State:
    entries, previous = list[Entry](), state.hash
    for number, entry in enumerate(read_entries(state, first, last), first):
        if entry is None:
            raise _broken(state, f"has no sound copy of entry {number}")
        if previous and entry.previous != previous:
            raise _mixed(state, number)
        entries.append(entry)
        previous = entry.hash
    if not state.last and all(entry.pieces is None for entry in entries):
        raise _broken(state, f"lacks the entries before entry {first}")
    return state.after(entries)


def _same_history(state: State, newer: State) -> State:
    if newer.number < state.number or newer.hash_of_entry(state.number) not in (None, state.hash):
        raise BrokenLog(
            f"{state.backend.location} no longer has entry {state.number} of its log, which this "
            "process has seen. If it was restored from a backup, open it again; otherwise its "
            "newest files are lost, and `treevault recover` says what is left"
        )
    return newer


def _mixed(state: State, number: int) -> BrokenLog:
    return _broken(state, f"mixes two copies of the vault, which differ by entry {number}")


def _broken(state: State, fault: str) -> BrokenLog:
    if (found := read_marker(state.backend)) and found.log and found.log != state.marker.log:
        return BrokenLog(
            f"{state.backend.location} was recovered or replaced since it was opened; open it again"
        )
    return BrokenLog(
        f"the log of {state.backend.location} {fault}. Put the missing files back in {LOG}/, or "
        "run `treevault recover` to go on with what is left; that destroys nothing"
    )
