"""Whether stored chunks can be trusted without being read, and mending those that are damaged."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

from treevault_schemas.chunks.chunk import SMALL_LEAF, Buffer, Chunk
from treevault_schemas.errors import Forbidden, StorageFull
from treevault_storage.backends import Stat
from treevault_storage.clock import DAY, now
from treevault_storage.layout import is_blob
from treevault_storage.log.ledger import Ledger
from treevault_storage.log.records import Records
from treevault_storage.packs import holds
from treevault_storage.packs.files import Packs
from treevault_storage.packs.ranges import covers, uses_of
from treevault_storage.packs.uses import Pack, get_pack, put_pack

DEAD = "gc/file/"
"""Marks a file that gc is about to remove."""
TRUSTED_FOR = DAY
"""For this long after its bytes were checked, a file that shows no change is reused unread."""


def is_trusted(packs: Packs, pack: Pack) -> bool:
    stat = packs.backend.stat(pack.file)
    return (stat or ())[:2] == (pack.size, pack.stamp) and now() < pack.checked + TRUSTED_FOR


def recheck(packs: Packs, id: str, pack: Pack) -> Stat | None:
    """Hash all of the pack. Returns its file's stat if it is sound."""
    stat, chunks = packs.backend.stat(pack.file), _own_chunks(packs, id, pack)
    return stat if stat and chunks and not packs.damaged(chunks) else None


def is_lost(packs: Packs, id: str, pack: Pack | None) -> bool:
    """Tell whether the pack is gone or damaged. It is hashed only if there is cause to doubt it."""
    if pack is None:
        return True
    stat = packs.backend.stat(pack.file)
    unchanged = pack.checked and stat and (stat.size, stat.stamp) == (pack.size, pack.stamp)
    return not (unchanged or recheck(packs, id, pack))


def record_checks(ledger: Ledger, results: Mapping[str, tuple[Pack, Stat | None]]) -> None:
    """Take what `recheck` found for each pack, unless its file has been replaced since."""

    def record(records: Records) -> None:
        for id, (checked, stat) in results.items():
            if (pack := get_pack(records, id)) and pack.file == checked.file:
                if stat:
                    records.head.stored += stat.size - pack.size
                    pack.size, pack.stamp, pack.checked = *stat[:2], now()
                    put_pack(records, id, pack)
                else:
                    suspect(records, [id])

    with suppress(Forbidden, StorageFull):  # Then they are hashed again next time.
        ledger.change(record)


def _own_chunks(packs: Packs, id: str, pack: Pack) -> list[Chunk] | None:
    """List whole chunks that cover all that the pack keeps. Returns None without its index."""
    if is_blob(id):
        size = pack.kept[-1]
        return [Chunk(id[: 32 if size < SMALL_LEAF else 64], size, id, 0, size)]
    index = packs.index(id, pack.file, fresh=True)
    chunks = [c for c in index.chunks if not c.base and pack.keeps(c)] if index else []
    return chunks if covers(uses_of(chunks).get(id, []), pack.kept) else None


def suspect(records: Records, ids: Iterable[str]) -> None:
    """Have the next save that reuses these packs hash them first."""
    for id in ids:
        if (pack := get_pack(records, id)) and pack.checked:
            pack.checked = 0
            put_pack(records, id, pack)


def rewrite(
    ledger: Ledger, packs: Packs, id: str, pack: Pack, mends: Mapping[int, Buffer]
) -> int | None:
    """Replace the pack's file with one that has only its kept ranges, and these mends.

    Returns the bytes saved, or None if something else changed the pack first.
    """
    unchanged = not mends and (packs.backend.stat(pack.file) or ())[:2] == (pack.size, pack.stamp)

    def switch(records: Records) -> int | None:
        current = get_pack(records, id)
        if not (current and current.file == pack.file and holds.get(records, hold)):
            records.put(DEAD + key, True)
            return None
        records.put(DEAD + pack.file, True)
        records.head.stored -= (saved := current.size - stat.size)
        current.file, current.size, current.stamp = key, stat.size, stat.stamp
        current.checked *= unchanged
        put_pack(records, id, current)
        return saved

    with holds.writing(ledger) as hold:
        key, stat = packs.rewrite(id, pack.file, pack.kept, hold, mends)
        saved = ledger.change(switch, freeing=True)
    # The file that lost goes now, since a reader takes the first one that it finds.
    ledger.backend.remove([key if saved is None else pack.file])
    if saved is not None:
        packs.moved(id, key)
    return saved
