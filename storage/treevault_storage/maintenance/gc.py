"""Freeing what no checkpoint, deletion, upload or lease needs.

Each step is a commit, so any number of collectors may run beside saves and loads. A manifest or a
range is first marked in the log, and given up only if a later listing shows no hold on it. A file
is removed only after the entry that gave it up, and from that entry on no commit can name it.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from treevault_schemas.errors import Damaged, StorageFull, Unreadable
from treevault_schemas.runs.reports import Collected
from treevault_storage.backends.parallel import ask_each
from treevault_storage.log.commit import Log, Need
from treevault_storage.log.records import Records
from treevault_storage.packs import hints, holds, integrity
from treevault_storage.packs.integrity import DEAD
from treevault_storage.packs.reader import Packs
from treevault_storage.packs.usage import (
    SPARSE,
    UNCOUNTED_MANIFEST,
    UNUSED,
    Counts,
    get_manifest,
    get_pack,
    put_pack,
)
from treevault_storage.permissions import Caller
from treevault_storage.runs.change import Change
from treevault_storage.runs.state import UNCOUNTED

REWRITE = "gc/rewrite/"
"""Marks a pack whose file still has ranges that were given up."""
UNREAD = "unread/"
"""Takes the place of that mark if the file could not be read. Only `gc()` tries it again."""
_AT_ONCE = 2000
"""The most manifests in one entry."""


def collect(log: Log, packs: Packs, now: Callable[[], int], thorough: bool = False) -> Collected:
    """Remove and rewrite packs. `now` gives the store's time."""
    count_uses(log, leave=_AT_ONCE)
    phases: list[tuple[str, list[holds.Kind], Callable[..., None]]] = [
        (UNUSED, ["manifest", "writes"], _drop_manifests),
        (SPARSE, ["pack"], _shrink_packs),
    ]
    for marks, kinds, give_up in phases:
        number, marked = log.read(partial(_marked, prefix=marks))
        if marked:
            # Listed after that state was read, so that every hold on what it marks is among them.
            found = holds.survey(log.backend).values()
            live = (hold for hold in found if hold.is_live(now()))
            held = {value for hold in live for value in hold.values(*kinds)}
            free = [id for id in marked if id not in held]
            for at in range(0, len(free), _AT_ONCE):
                log.change(partial(give_up, ids=free[at : at + _AT_ONCE], since=number), Need.GC)
    count, nbytes = _remove_dead(log)
    for marks in (REWRITE, UNREAD) if thorough else (REWRITE,):
        for id in log.read(partial(Records.keys, prefix=marks)):
            with suppress(StorageFull):  # The mark stays, for when there is room.
                if (saved := _rewrite(log, packs, id)) is not None:
                    count, nbytes = count + 1, nbytes + saved
    _remove_dead(log)
    with suppress(StorageFull):
        log.change(_count_runs)
    return Collected(count, nbytes)


def count_uses(log: Log, leave: int = 0) -> None:
    """Add new manifests to their packs' counts, until no more than `leave` are left."""
    while len(log.read(partial(Records.keys, prefix=UNCOUNTED_MANIFEST, limit=leave + 1))) > leave:
        log.change(lambda records: Counts(records, _AT_ONCE).write(), Need.GC)
        leave = max(leave, _AT_ONCE)  # Saves that keep coming must not keep this going.


def _marked(records: Records, prefix: str) -> tuple[int, list[str]]:
    return records.state.number, records.keys(prefix)


def _drop_manifests(records: Records, ids: list[str], since: int) -> None:
    """Remove the manifests that have been unused ever since the entry `since`."""
    counts = Counts(records)
    for id in ids:
        if (marked := records.get(UNUSED + id)) is not None and marked <= since:
            counts.count(get_manifest(records, id).all_uses(), -1)
            records.put(f"manifest/{id}", None)
            records.put(UNUSED + id, None)
    counts.write()


def _shrink_packs(records: Records, ids: list[str], since: int) -> None:
    """Give up the ranges that have been marked ever since the entry `since`."""
    Counts(records).write()  # A save since then may use them, which changes or removes the mark.
    for id in ids:
        mark, pack = records.get(SPARSE + id), get_pack(records, id)
        if not (mark and pack) or mark[0] > since:
            continue
        records.put(SPARSE + id, None)
        pack.kept = mark[1]
        records.put(REWRITE + id, True if pack.kept else None)
        if pack.kept:
            put_pack(records, id, pack)
        else:
            records.put(f"pack/{id}", None)
            records.put(UNREAD + id, None)
            records.put(DEAD + pack.file, True)
            records.head.stored -= pack.size
            hints.remove(records, id, pack.hints)


def _rewrite(log: Log, packs: Packs, id: str) -> int | None:
    """Write the pack anew without the ranges that were given up. Returns the bytes saved."""

    def unmark(records: Records) -> None:
        current = get_pack(records, id)
        if not (pack and current) or current.kept == pack.kept:
            records.put(REWRITE + id, None)
            records.put(UNREAD + id, True if current and not is_read else None)

    pack, saved, is_read = log.read(partial(get_pack, id=id)), None, True
    try:
        if pack and (saved := integrity.rewrite(log, packs, id, pack, {})) is None:
            return None
    except StorageFull:
        if pack:
            log.sync()  # The entry that gave the ranges up has to be durable first.
            packs.discard_dead(id, pack.file, pack.kept)
        raise
    except (Damaged, Unreadable):  # The file is left as it is.
        if (current := log.read(partial(get_pack, id=id))) and pack and current.file != pack.file:
            return None
        is_read = False
    log.change(unmark, Need.FREEING)
    return saved


def _remove_dead(log: Log) -> tuple[int, int]:
    """Remove the files that were given up. Returns their number and their bytes."""

    def forget(records: Records) -> None:
        for key in dead:
            records.put(DEAD + key, None)

    dead, backend = log.read(lambda records: records.keys(DEAD)), log.backend
    if not dead:
        return 0, 0
    log.sync()
    stats = list(filter(None, ask_each(backend.stat, dead, backend.remote).values()))
    integrity.remove_durably(backend, dead)
    log.change(forget, Need.GC)
    return len(stats), sum(stat.size for stat in stats)


def _count_runs(records: Records) -> None:
    change = Change(records, Caller())
    for name in records.keys(UNCOUNTED):
        records.put(UNCOUNTED + name, None)
        if (run := change.run(name)).count:
            run.stored = run.count_stored()
            change.touch(run)
    change.finish()
