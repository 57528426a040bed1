"""Reading and changing a repository's records, from any number of processes and without locks.

To commit, a writer runs its change on the newest state that it knows, and creates the next entry's
file if that is absent. The store lets only one writer do so. The others read the winner's entry and
run their changes again, so a change must depend on nothing but the records that it is given.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, partial
from operator import call
from typing import Any, Protocol, TypeVar

from treevault_schemas.errors import Forbidden, RepositoryError, StorageFull, Unavailable
from treevault_storage import clock
from treevault_storage.backends import Backend
from treevault_storage.backends.parallel import ask_each
from treevault_storage.layout import LOG
from treevault_storage.log.entries import Entry, entry_key
from treevault_storage.log.reading import (
    catch_up,
    check_last_entry,
    list_log,
    read_entries,
)
from treevault_storage.log.records import Records
from treevault_storage.log.snapshots import PieceGone
from treevault_storage.log.state import State

T = TypeVar("T")

_BATCH = 64
"""The most changes of one process that share an entry."""


class Need(IntEnum):
    """How much of the reserve a change may use on a full disk."""

    NONE = 0
    FREEING = 1
    """The change leads to free space, as a deletion does."""
    GC = 2


class InitialState(Protocol):
    """What a place holds until it has a log."""

    def find(self) -> State:
        """Return the present state, which may have a log by now. This changes nothing."""

    def start_log(self) -> State:
        """Make or upgrade the repository, unless another process has, and return its state."""


@dataclass
class _Job:
    function: Callable[[Records], Any]
    need: Need
    outcome: "_Outcome | None" = None


_Outcome = tuple[Any, BaseException | None]
_Attempt = tuple[Entry, list[_Outcome]]


class Log:
    """One process's view of a log. Safe from any thread, after a fork and in a signal handler."""

    def __init__(self, backend: Backend, origin: InitialState, timeout: float) -> None:
        self.backend, self._origin, self._timeout = backend, origin, timeout
        self.closed, self._clock = False, clock.StoreClock(backend)
        self.state = origin.find()
        """The newest state that is known to be part of the history."""
        self._queues: dict[int, tuple[threading.RLock, deque[_Job]]] = {}

    def refresh(self, meanwhile: Callable[[State], object] | None = None) -> State:
        """Return a state that has every change which was acknowledged before this call."""
        state = self._open_state()
        if not state.marker.log:
            return self._adopt(self._origin.find())
        if not self.backend.remote:  # On a bucket this costs a request, so only gc does it.
            check_last_entry(state)
        return self._adopt(catch_up(state, meanwhile))

    def start(self) -> State:
        """Make sure that the repository exists in the present format, before any file is added."""
        state = self._open_state()
        return state if state.marker.log else self._adopt(self._origin.start_log())

    def read(self, function: Callable[[Records], T], *, fresh: bool = True) -> T:
        """Return what `function` finds in the newest records or, if not `fresh`, in recent ones."""
        state = self.refresh() if fresh else self._open_state()
        while True:
            try:
                return function(Records(state))
            except PieceGone:
                before, state = state, self.refresh()
                if state.snapshot.number == before.snapshot.number:
                    raise

    def change(self, function: Callable[[Records], T], need: Need = Need.NONE) -> T:
        """Do all that `function` does, durably, or none of it. It may be run several times."""
        # A forked child must not use its parent's lock, which another thread may have held.
        turn, queue = self._queues.setdefault(os.getpid(), (threading.RLock(), deque()))
        queue.append(job := _Job(function, need))
        try:
            with turn:
                while job.outcome is None:
                    self._commit_next(queue)
        finally:
            job.function = lambda records: None  # An interrupted call must not take effect later.
        result, error = job.outcome
        if error:
            raise error
        return result  # type: ignore[no-any-return]

    def with_reserve(self, write: Callable[[], T], need: Need) -> T:
        """Run `write`, giving up parts of the reserve while the disk is too full for it."""
        while True:
            try:
                return write()
            except StorageFull:
                if not (need and self.backend.free_reserve(need == Need.GC)):
                    raise

    def store_time(self) -> int:
        return self.with_reserve(self._clock.now, Need.FREEING)

    def sync(self) -> None:
        """Make durable the entries that were read, since their writer may have died too soon."""
        if log := self.state.marker.log:
            self.backend.sync(f"{LOG}/{log}")

    def _commit_next(self, queue: deque[_Job]) -> None:
        """Commit the changes that wait in this process as one entry."""
        jobs = [queue.popleft()]
        while queue and queue[0].need == jobs[0].need and len(jobs) < _BATCH:
            jobs.append(queue.popleft())
        attempts: list[_Attempt] = []
        try:
            outcomes = self._commit(jobs, attempts)
        except Exception as error:
            outcomes = [(None, error)] * len(jobs)
        except BaseException:  # Ctrl-C concerns this thread alone.
            for job in jobs if attempts else ():
                job.outcome = None, Unavailable("the commit of this change was interrupted")
            queue.extendleft(() if attempts else reversed(jobs))
            raise
        for job, outcome in zip(jobs, outcomes, strict=True):
            job.outcome = outcome

    def _commit(self, jobs: list[_Job], attempts: list[_Attempt]) -> list[_Outcome]:
        # On a bucket, a stale state costs less than asking first: its entry just finds its number
        # taken. `known` is part of the history; `state` may go on with entries not yet confirmed.
        is_fresh = not self.backend.remote
        state = known = self.refresh() if is_fresh else self._open_state()
        now, deadline = cache(self.store_time), time.monotonic() + self._timeout
        while time.monotonic() < deadline or not attempts:
            records, outcomes = _run(jobs, Records(state, now if state.marker.log else clock.now))
            if gone := [error for _, error in outcomes if type(error) is PieceGone]:
                if (known := self.refresh()).snapshot.number == state.snapshot.number:
                    raise gone[0]
            elif not records.changes and records.pieces is None:
                if is_fresh and state is known:
                    with suppress(Forbidden):  # The result may rest on an entry of a dead writer.
                        self.sync()
                    return outcomes
                known = self.refresh()
            elif not state.marker.log:
                known = self.start()
            else:
                entry = Entry.make(
                    records.next_number, state.hash, records.head, records.changes, records.pieces
                )
                attempts.append((entry, outcomes))
                added = self._add(state, entry, jobs[0].need)
                if not added and (theirs := self._read_winners(state, attempts)):
                    state = theirs
                    continue
                if added and list_log(self.backend, known.marker.log, known.number).continues(
                    known
                ):
                    self._adopt(state.after([entry]))
                    return outcomes
                known = self.refresh()
            state, is_fresh = known, True
            if (done := self._counted(known, attempts)) is not None:
                return done
        if (done := self._counted(self.refresh(), attempts)) is not None:
            return done
        raise Unavailable(f"other writers kept this change out for {self._timeout:g} s; try again")

    def _add(self, state: State, entry: Entry, need: Need) -> bool:
        data = 2 * entry.frame + (state.last.frame if state.last else b"")
        key = entry_key(state.marker.log, entry.number)
        return self.with_reserve(lambda: self.backend.add(key, data), need)

    def _read_winners(self, state: State, attempts: list[_Attempt]) -> State | None:
        """Read the entries that others wrote first. Returns None if anything else happened."""
        lost, ours = state.number + 1, {entry.hash for entry, _ in attempts}
        asks: list[Callable[[], Any]] = [
            partial(read_entries, state, lost, lost),
            partial(list_log, self.backend, state.marker.log, state.number),
        ]
        # In a burst of writers, a round trip that is saved here is saved once for every writer.
        entries, listed = ask_each(call, asks, self.backend.remote).values()
        if not listed.continues(state):
            return None
        entries += read_entries(state, lost + 1, listed.numbers[-1])
        previous = state.hash
        for entry in entries:
            if entry is None or entry.previous != previous or entry.hash in ours:
                return None
            previous = entry.hash
        return state.after(entries)

    def _counted(self, known: State, attempts: list[_Attempt]) -> list[_Outcome] | None:
        """Return the outcomes of the attempt that is part of the history, if one is."""
        for entry, outcomes in attempts:
            if entry.number <= known.number:
                found = self.read(lambda r: r.state.hash_of_entry(entry.number), fresh=False)  # noqa: B023
                if found == entry.hash:
                    self.sync()
                    return outcomes
                if found is None:
                    raise Unavailable(
                        "this process was paused for so long that the log no longer says whether "
                        "its change was made; look before you repeat it"
                    )
        return None

    def _open_state(self) -> State:
        if self.closed:
            raise RepositoryError("the vault is closed")
        return self.state

    def _adopt(self, state: State) -> State:
        if state.number >= self.state.number:  # Another thread may have got further.
            self.state = state
        return state


def _run(jobs: list[_Job], records: Records) -> tuple[Records, list[_Outcome]]:
    """Run each change on the result of those before it. One that raises changes nothing."""
    outcomes: list[_Outcome] = []
    for job in jobs:
        branch = records.branch()
        try:
            outcomes.append((job.function(branch), None))
            records = branch
        except Exception as error:
            outcomes.append((None, error))
    return records, outcomes
