"""What a repository does without being asked: freeing space, and keeping its log short.

Only a process that has changed the repository does this. One that only reads never removes a file.
"""

import logging
import os
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import TypeVar

from treevault_schemas.errors import Forbidden, StorageFull, TreevaultError
from treevault_schemas.limits import KiB, MiB
from treevault_schemas.runs.reports import Collected
from treevault_storage.layout import HOLDS, read_marker
from treevault_storage.log import receipts
from treevault_storage.log.commit import Log, Need
from treevault_storage.log.reading import check_last_entry
from treevault_storage.log.records import Records
from treevault_storage.maintenance import compaction, gc, scheduler, strays
from treevault_storage.packs import holds
from treevault_storage.packs.reader import Packs
from treevault_storage.permissions import Caller
from treevault_storage.quota import OverQuota
from treevault_storage.runs import purge
from treevault_storage.runs.change import Change

T = TypeVar("T")

_RESERVE_STEP, _MOST_RESERVE = 384 * KiB, 256 * MiB
_FEW_ENTRIES = 16
_logger = logging.getLogger("treevault")


class Housekeeping:
    """A failure here undoes nothing that was asked for: it is logged, and a sweep tries again."""

    def __init__(self, log: Log, packs: Packs) -> None:
        self._log, self._backend, self._packs = log, log.backend, packs
        self._has_written = False
        self._ended_holds: list[str] = []
        self._complaint = ""
        self._making_room: dict[int, threading.RLock] = {}

    def changed(self) -> None:
        """Note that this process has changed the repository, and so has to look after it."""
        if self._log.state.marker.log:
            self._has_written = True
            scheduler.sweep_soon(self, at_once=compaction.is_due(self._log.state))

    def with_room(self, store: Callable[[], T], caller: Caller, left: Callable[[], int]) -> T:
        """Run a step of a save that has at most `left()` bytes still to store, or 0 if unknown.

        If space is lacking, free the garbage. If the disk is still full, purge the oldest
        deletions one by one, and none unless the trash has room for all the rest of the save.
        """
        with suppress(StorageFull):
            return store()
        # Threads take turns, so that none purges, or gives up, while another is making room.
        with self._making_room.setdefault(os.getpid(), threading.RLock()):
            with suppress(StorageFull):
                return store()
            while True:
                self._try(lambda: self._collect(compact=True))
                try:
                    return store()
                except OverQuota:
                    raise  # Only the commit purges for a quota.
                except StorageFull:
                    if not (left() and self._purge_one(caller, left())):
                        break
            self._try(self._collect)  # Another process may have just purged.
            return store()

    def _purge_one(self, caller: Caller, size: int) -> bool:
        def purge_one(records: Records) -> bool:
            if purge.deletions_to_free(records, needed, held) is None:
                return False
            purge.make_room(change := Change(records, caller), 1, held)
            change.finish()
            return True

        if self._backend.remote:
            return False
        # Under a disk quota the free space says nothing, and all of the rest is needed.
        free = shutil.disk_usage(self._backend.location).free
        needed = size - free * (free < size) + size // 256 + _RESERVE_STEP
        found, now = holds.survey(self._backend).values(), self._log.store_time()
        held = {
            id for h in found if h.is_live(now) for id in h.values("manifest", "writes", "pack")
        }
        return self._log.change(purge_one, Need.GC)

    def fill_reserve(self) -> None:
        """Set space aside for the entries that deleting on a full disk has to write."""
        steps = self._log.state.log_bytes // _RESERVE_STEP + 1
        self._backend.reserve(min(_MOST_RESERVE, steps * _RESERVE_STEP))

    def release(self, id: str) -> None:
        """End a lease, or an upload whose remaining packs gc is to remove."""
        hold = holds.find(self._backend, id)
        if hold.values("writes"):
            ended = holds.key_of(id, "ended")
            self._log.with_reserve(lambda: self._backend.touch(ended), Need.FREEING)
            self.changed()
        else:
            self._backend.remove(hold.keys)

    def forget_hold(self, keys: list[str], *, at_once: bool = False) -> None:
        """Remove the files of a committed upload's hold. On a bucket, that can wait for a sweep."""
        self.changed()
        if at_once or not self._backend.remote:
            self._backend.remove(keys)
        else:
            self._ended_holds += keys

    def gc(self, caller: Caller, expect: str | None) -> Collected:
        def empty_trash(records: Records) -> None:
            purge.empty_trash(change := Change(records, caller), expect)
            change.finish()

        if self._log.refresh().marker.id:
            self._log.start()
        self._log.change(empty_trash, Need.GC)
        if not self._log.state.marker.log:
            return Collected(0, 0)
        self._has_written = True
        return self._collect(thorough=True, compact=True)

    def sweep(self) -> None:
        if self._has_written and not self._log.closed:
            self._try(self._sweep)

    def close(self) -> None:
        scheduler.forget(self)
        self.sweep()
        self._has_written = False

    def _sweep(self) -> None:
        ended, self._ended_holds = self._ended_holds, []
        try:
            self._backend.remove(ended)
            if self._log.read(_may_have_work) or self._backend.keys(HOLDS):
                self._collect()
        finally:
            with suppress(StorageFull):
                compaction.write_spare(self._log)

    def _collect(self, *, thorough: bool = False, compact: bool = False) -> Collected:
        log, now = self._log, cache(self._log.store_time)
        check_last_entry(log.refresh())
        log.change(_expire_trash, Need.GC)
        # A receipt explains the leftovers of its upload, so those are looked for before it goes.
        old_receipts = log.read(receipts.expired)
        over = strays.give_up_strays(log, now, thorough or bool(old_receipts))
        if thorough:
            gc.count_uses(log)
        collected = gc.collect(log, self._packs, now, thorough)
        self._backend.remove(over)
        try:
            with suppress(StorageFull):
                if old_receipts:
                    log.change(lambda records: receipts.remove(records, old_receipts))
                if compaction.is_due(log.state) or (compact and self._is_worth_compacting()):
                    gc.count_uses(log)
                    strays.remove_temporary_files(log, now)
                    compaction.snapshot(log)
        finally:
            self._refill()
        return collected

    def _is_worth_compacting(self) -> bool:
        state = self._log.state
        entries = state.number - state.snapshot.number
        # Out of inodes, the entries of a deletion take more files than its packs give back.
        is_short = entries > 2 and not self._refill()
        return is_short or entries > _FEW_ENTRIES or state.tail_files > 64 * KiB

    def _refill(self) -> bool:
        with suppress(StorageFull):
            self.fill_reserve()
            return True
        return False

    def _try(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Forbidden:
            pass  # A process that may add but not remove leaves the rest to one that may.
        except TreevaultError as error:
            # A temporary directory is often removed while its vault is still open.
            if str(error) != self._complaint and not self._log.closed and self._still_exists():
                _logger.warning("treevault will try its housekeeping again later: %s", error)
            self._complaint = str(error)

    def _still_exists(self) -> bool:
        with suppress(TreevaultError):
            return self._backend.remote or read_marker(self._backend) == self._log.state.marker
        return True


def _may_have_work(records: Records) -> bool:
    marked = records.keys("gc/", 1) or records.keys("trash/", 1) or receipts.expired(records)
    return bool(marked) or compaction.is_due(records.state)


def _expire_trash(records: Records) -> None:
    purge.expire(change := Change(records, Caller()))
    change.finish()
