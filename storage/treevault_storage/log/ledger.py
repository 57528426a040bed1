"""Reading and changing a repository's records, with the catalog and the log kept in step.

A change is one transaction in the catalog, which also numbers and holds the change's entry. The
entry's file is written after the transaction, and before the change is acknowledged. So no
transaction waits for the files, and the files hold all that was ever acknowledged.

Every call first looks for the entry after the last one that it knows. A file there that the catalog
does not know means that the catalog is an old copy, and then nothing is read or written.
"""

import os
import threading
from collections.abc import Callable, Iterator
from typing import IO, TypeVar

from treevault_schemas.errors import StorageFull
from treevault_schemas.limits import KiB
from treevault_storage.backends import Backend
from treevault_storage.catalog.transactions import Catalog, Transaction
from treevault_storage.catalog.unsound import UnsoundCatalog
from treevault_storage.layout import LOG, listing
from treevault_storage.log.files import (
    entry_key,
    number_of,
    seal_of,
    sealed,
    spooled,
    write_snapshot,
)
from treevault_storage.log.records import Head, Records

T = TypeVar("T")

UNLOGGED = (b"hold/", b"receipt/", b"entry/", b"gc/", b"upgrade")
"""The records that only the catalog has. Losing them loses no checkpoint."""
_RESERVE_STEP, _MOST_RESERVE = 256 * KiB, 256 * 1024 * KiB
_FREEING_TRIES = 8


def logged_records(records: Records) -> Iterator[tuple[bytes, bytes]]:
    """Give every record that the log has too."""
    items = ((key.encode(), value) for key, value in records.scan_text(""))
    return (item for item in items if not item[0].startswith(UNLOGGED))


class Ledger:
    def __init__(self, backend: Backend, catalog: Catalog) -> None:
        self.backend, self.catalog = backend, catalog
        self._seen = -1
        """The last entry that was seen both in the catalog and as a file."""
        self._flushed = 0
        self._flushing: dict[int, threading.RLock] = {}

    def read(self, function: Callable[[Records], T]) -> T:
        """Give what `function` finds in one state of the records."""
        self._look_ahead()
        seen = self._seen
        return self.catalog.read(lambda tx: function(self._records(tx, seen)))

    def change(self, function: Callable[[Records], T], *, freeing: bool = False) -> T:
        """Do all that `function` does, durably, or none of it.

        A change that is `freeing` leads to free space, and so may use up the reserve.
        """
        self._look_ahead()
        seen = self._seen

        def write(tx: Transaction) -> tuple[T, dict[int, bytes]]:
            records = self._records(tx, seen)
            return function(records), self._write(records)

        result, entries = self._with_reserve(lambda: self.catalog.write(write), freeing)
        # The change has happened by now, so its entry may use the reserve in any case.
        self._with_reserve(lambda: self._flush(entries), True)
        return result

    def fill_reserve(self) -> None:
        """Set space aside for deleting on a full disk. A journal never outgrows its database."""
        steps = self.catalog.database.size() // _RESERVE_STEP + 2
        self.backend.reserve(min(_MOST_RESERVE, steps * _RESERVE_STEP))

    def flush(self) -> None:
        """Write the files of any entries whose writers have not got to that, or have died."""
        self._with_reserve(lambda: self._flush(self.read(self._unflushed)), True)

    def is_flushed(self, head: Head) -> bool:
        return max(head.flushed, self._flushed) >= head.number

    def snapshot(self) -> None:
        """Replace the log's entries with a snapshot."""

        def everything(records: Records) -> tuple[int, IO[bytes]]:
            records.audit()
            number = records.head.number
            return number, spooled(number, logged_records(records), scratch)

        def note(records: Records) -> None:
            records.head.snapshot = max(records.head.snapshot, number)

        scratch = self.backend.scratch
        number, data = self.read(everything)
        with data:
            self.flush()  # No snapshot may be ahead of the entries' files.
            write_snapshot(self.backend, number, data)
        self.change(note)

    def check(self, *, thorough: bool = False) -> None:
        """Raise unless the catalog's last entry is the log's."""
        head = self._head()
        seal = seal_of(self.backend.get(entry_key(head.number)))
        if seal and head.seal and seal != head.seal:
            raise self._stale()
        last = head.number + bool(self.backend.stat(entry_key(head.number + 1)))
        if thorough or not seal:
            last = self._last_file()
            # A listing may miss both a new snapshot and the entries that it replaces.
            if last < head.flushed:
                last = self._last_file()
        if last > head.number and last > self._head().number:
            raise self._stale()
        if last < head.flushed:
            raise UnsoundCatalog.because(
                self.catalog.database.name,
                f"is ahead of the files in {self.backend.location}, which lack "
                f"{entry_key(head.flushed)}",
            )
        self._seen = max(self._seen, min(last, head.number))

    def _look_ahead(self) -> None:
        seen, stat = self._seen, self.backend.stat
        # The next entry is also absent once a snapshot has replaced it, but then so is this one.
        if seen < 0 or stat(entry_key(seen + 1)) or not stat(entry_key(seen)):
            self.check(thorough=seen < 0)

    def _last_file(self) -> int:
        return max(map(number_of, listing(self.backend, LOG)), default=0)

    def _head(self) -> Head:
        return self.catalog.read(lambda tx: Records(tx, self.catalog.database.name).head)

    def _records(self, tx: Transaction, seen: int) -> Records:
        records = Records(tx, self.catalog.database.name)
        if records.head.number < seen:
            raise self._stale()
        return records

    def _write(self, records: Records) -> dict[int, bytes]:
        """Write the changes with their entry. Returns the entries that may still lack a file."""
        head = records.head
        logged = sorted(
            item for item in records.changes.items() if not item[0].startswith(UNLOGGED)
        )
        if logged:
            for number in range(head.flushed + 1, min(self._flushed, head.number) + 1):
                records.put(f"entry/{number:012}", None)
                head.flushed = number
        entries = self._unflushed(records)
        if logged:
            head.number += 1
            entries[head.number] = entry = sealed(head.number, logged)
            head.seal = seal_of(entry) or ""
            records.put_text(f"entry/{head.number:012}", entry)
        records.write()
        return entries

    def _unflushed(self, records: Records) -> dict[int, bytes]:
        numbers = range(max(records.head.flushed, self._flushed) + 1, records.head.number + 1)
        return {number: records.get_text(f"entry/{number:012}") or b"" for number in numbers}

    def _flush(self, entries: dict[int, bytes]) -> None:
        """Write the entries' files in order, so that the log never has a gap."""
        # A forked child would inherit the lock of a thread that it does not have, and a signal
        # handler that saves may interrupt the thread that has it.
        with self._flushing.setdefault(os.getpid(), threading.RLock()):
            for number, entry in entries.items():
                if number > self._flushed:
                    found = self.backend.get(key := entry_key(number))
                    if found == entry:
                        self.backend.sync(key)
                    elif seal_of(found):
                        raise self._stale()
                    else:
                        self.backend.put(key, entry)
                    self._flushed = max(self._flushed, number)
                    self._seen = max(self._seen, number)

    def _with_reserve(self, attempt: Callable[[], T], allowed: bool) -> T:
        for _ in range(_FREEING_TRIES * allowed):  # A running save may take the freed space first.
            try:
                return attempt()
            except StorageFull:
                self.backend.free_reserve()
        return attempt()

    def _stale(self) -> UnsoundCatalog:
        return UnsoundCatalog.because(
            self.catalog.database.name,
            f"is stale: {self.backend.location} has changes that it does not know",
        )
