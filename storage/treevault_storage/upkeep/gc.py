"""Freeing what no checkpoint, deletion, upload or lease needs.

A file is given up in a transaction, whose entry is durable before the file is removed. From that
transaction on no commit can come to need it, and its name is never used again.
"""

from contextlib import suppress
from functools import partial

from treevault_schemas.errors import Damaged, StorageFull
from treevault_schemas.runs.reports import Collected
from treevault_storage.caller import Caller
from treevault_storage.catalog import hints
from treevault_storage.clock import now
from treevault_storage.layout import BLOBS, DAMAGED, PACKS, REPACKED, listing, pack_in, writer_of
from treevault_storage.log.ledger import Ledger
from treevault_storage.log.records import Records
from treevault_storage.packs import holds, soundness
from treevault_storage.packs.files import Packs
from treevault_storage.packs.holds import STRAYS
from treevault_storage.packs.soundness import DEAD
from treevault_storage.packs.uses import (
    REWRITING,
    SPARSE,
    UNUSED,
    Pack,
    drop_manifest,
    get_pack,
    is_sparse,
    put_pack,
)
from treevault_storage.runs import purge, receipts
from treevault_storage.runs.change import Change
from treevault_storage.runs.state import UNCOUNTED
from treevault_storage.threads import ask_each

_STRAY = "stray"


def has_work(records: Records, expire: bool) -> bool:
    return bool(
        any(records.scan_text("gc/", limit=1))
        or (expire and purge.expired(records))
        or receipts.expired(records, limit=1)
        or any(hold.expires < now() for hold in holds.every(records).values())
    )


def collect(ledger: Ledger, packs: Packs, *, expire: bool, strays: bool = False) -> Collected:
    """Remove and rewrite packs. With `strays`, also look for files that no record names."""
    sparse, asked = ledger.change(partial(_give_up, expire=expire), freeing=True)
    if strays or asked:
        _give_up_strays(ledger, asked)
    count, nbytes = _remove_dead(ledger, packs)
    for id, pack in sparse.items():
        with suppress(StorageFull):  # Its mark stays, for when there is room.
            with suppress(Damaged):  # A file that cannot be read is left as it is.
                saved = soundness.rewrite(ledger, packs, id, pack, {})
                if saved is None:
                    continue
                count, nbytes = count + 1, nbytes + saved
            ledger.change(partial(_unmark, id=id, kept=pack.kept), freeing=True)
            _remove_dead(ledger, packs)
    return Collected(count, nbytes)


def _give_up(records: Records, expire: bool) -> tuple[dict[str, Pack], int | None]:
    """Give up what nothing uses. Returns the packs to rewrite, and the STRAYS mark if it is set."""
    change = Change(records, Caller())
    if expire:
        purge.expire(change)
    for name in records.keys(UNCOUNTED):
        records.put(UNCOUNTED + name, None)
        if (run := change.run(name)).count:
            run.stored = run.count_stored()
            change.touch(run)
    change.finish()
    for key in receipts.expired(records):
        records.put(key, None)

    manifests, pinned = set(), set()
    for id, hold in holds.every(records).items():
        if hold.expires < now():
            holds.end(records, id)
        else:
            manifests.update(hold.manifests)
            pinned.update(hold.packs)
    for id in set(records.keys(UNUSED)) - manifests:
        drop_manifest(records, id)

    sparse = {}
    for id in sorted(set(records.keys(SPARSE)) - pinned):
        pack = get_pack(records, id)
        if pack and not pack.live():
            records.put(f"pack/{id}", None)
            records.put(DEAD + pack.file, True)
            records.head.stored -= pack.size
        elif pack and (is_sparse(id, pack) or records.get(SPARSE + id) == REWRITING):
            if pack.kept != pack.live():  # A rewrite that has to wait must not grow the log.
                pack.kept = pack.live()
                put_pack(records, id, pack)
            records.put(SPARSE + id, REWRITING)
            sparse[id] = pack
            continue
        records.put(SPARSE + id, None)
    return sparse, records.get(STRAYS)


def _unmark(records: Records, id: str, kept: list[int]) -> None:
    pack = get_pack(records, id)
    if pack and pack.kept == kept and not is_sparse(id, pack):
        records.put(SPARSE + id, None)


def _give_up_strays(ledger: Ledger, asked: int | None) -> None:
    """Give up the files that no record names and that no running upload may be writing."""

    def unknown(records: Records) -> set[str]:
        return files - {pack["file"] for _, pack in records.scan("pack/")}

    def give_up(records: Records) -> None:
        running = holds.every(records)
        for key in candidates:
            known = [get_pack(records, pack_in(key) + suffix) for suffix in ("", "z")]
            if writer_of(key) not in running and not any(p and p.file == key for p in known):
                records.put(DEAD + key, _STRAY)
        if records.get(STRAYS) == asked:
            records.put(STRAYS, None)

    # A file that a recovery could not read may have named any of them.
    folders = () if listing(ledger.backend, DAMAGED) else (PACKS, REPACKED, BLOBS)
    files = {key for folder in folders for key in listing(ledger.backend, folder)}
    candidates = sorted(ledger.read(unknown))
    ledger.change(give_up, freeing=True)


def _remove_dead(ledger: Ledger, packs: Packs) -> tuple[int, int]:
    """Remove the files that were given up. Returns their number and their bytes."""
    dead = ledger.read(lambda records: dict(records.scan(DEAD)))
    if not dead:
        return 0, 0
    ledger.flush()  # Another process may have given them up just now.
    stats = list(filter(None, ask_each(ledger.backend.stat, dead).values()))
    indexes = ask_each(lambda key: packs.index(pack_in(key), key), dead)
    ledger.backend.remove(list(dead))

    def forget(records: Records) -> None:
        for key, index in indexes.items():
            records.put(DEAD + key, None)
            pack = get_pack(records, pack_in(key))
            chunks = index.chunks if index else ()
            hints.remove(records.tx, (c for c in chunks if not (pack and pack.keeps(c))))
        # A commit that saw one of them a moment ago has to look again.
        records.head.strays += _STRAY in dead.values()

    ledger.change(forget, freeing=True)
    return len(stats), sum(stat.size for stat in stats)
