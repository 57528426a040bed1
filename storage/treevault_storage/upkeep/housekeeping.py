"""What a repository does without being asked: freeing space, and keeping its log short."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from treevault_schemas.errors import Forbidden, StorageFull, TreevaultError
from treevault_schemas.runs.reports import Collected
from treevault_storage.caller import Caller
from treevault_storage.clock import now
from treevault_storage.layout import MARKER
from treevault_storage.log.ledger import Ledger
from treevault_storage.log.records import Head, Records
from treevault_storage.packs.files import Packs
from treevault_storage.packs.holds import STRAYS
from treevault_storage.packs.uses import Freeable
from treevault_storage.runs import purge
from treevault_storage.runs.change import Change
from treevault_storage.upkeep import gc, sweeper

T = TypeVar("T")

ENTRIES_PER_SNAPSHOT = 128
"""A snapshot follows this many entries, or more in a large repository, where it costs more."""
_AUDIT_SECONDS = 600
_log = logging.getLogger("treevault")


class Housekeeping:
    """A failure here undoes nothing that was asked for: it is logged, and a sweep tries again."""

    def __init__(self, ledger: Ledger, packs: Packs) -> None:
        self._ledger, self._packs = ledger, packs
        self._marker = ledger.backend.get(MARKER)
        self._audited = time.monotonic()
        self._closed = False
        self._may_expire = False  # A process that only reads purges nothing.
        self._complaint = ""
        sweeper.watch(self)

    def with_room(self, store: Callable[[], T]) -> T:
        """Run `store`. If space is lacking, free what there is, and then the oldest deletions."""
        with suppress(StorageFull):
            return store()
        while True:
            self._try(self._collect)
            try:
                return store()
            except StorageFull as error:
                # A commit makes room within a quota by itself.
                if error.option == "quota" or not self._ledger.change(_purge_more, freeing=True):
                    raise

    def gc(self) -> Collected:
        self._audit()
        collected = self._collect(strays=True)
        if self._entries(self._ledger.read(lambda records: records.head)) > 16:
            with suppress(StorageFull):
                self._ledger.snapshot()
        return collected

    def look_for_strays(self) -> None:
        """Have the next sweep look for packs that a failed commit has left."""
        self._try(lambda: self._ledger.change(lambda r: r.put(STRAYS, now()), freeing=True))
        self.sweep_soon()

    def sweep_soon(self, *, changed: bool = False) -> None:
        self._may_expire |= changed
        sweeper.sweep_soon(self)

    def sweep(self) -> None:
        self._try(self._sweep)

    def close(self, *, sweep: bool = True) -> None:
        if not self._closed:
            sweeper.forget(self)
            if sweep:
                self.sweep()
            self._closed = True

    def _sweep(self) -> None:
        if self._ledger.backend.get(MARKER) != self._marker:
            return  # The directory was removed while it was open, and may be another's by now.
        expire = self._may_expire
        work, head = self._ledger.read(lambda r: (gc.has_work(r, expire), r.head))
        if not self._ledger.is_flushed(head):
            self._ledger.flush()
        # A process that dies in a small save leaves a pack and no word of it.
        due = self._entries(head) >= ENTRIES_PER_SNAPSHOT
        if due:
            with suppress(StorageFull):  # The rest of the sweep may make room for it.
                self._ledger.snapshot()
        if work or due:
            self._collect(strays=due)

    def _entries(self, head: Head) -> int:
        """Give the entries since the last snapshot, less an allowance for the size of the next."""
        return head.number - head.snapshot - head.rows // 32

    def _collect(self, *, strays: bool = False) -> Collected:
        if time.monotonic() > self._audited + _AUDIT_SECONDS:
            self._audit()
        return gc.collect(self._ledger, self._packs, expire=self._may_expire, strays=strays)

    def _audit(self) -> None:
        self._ledger.check(thorough=True)
        self._ledger.read(Records.audit)
        self._audited = time.monotonic()

    def _try(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Forbidden:
            pass  # A reader has nothing to clean up.
        except TreevaultError as error:
            if not self._closed and str(error) != self._complaint:
                _log.warning("treevault will try its housekeeping again later: %s", error)
            self._complaint = str(error)


def _purge_more(records: Records) -> bool:
    found = purge.make_room(change := Change(records, Caller()), Freeable(records).nbytes + 1)
    change.finish()
    return found
