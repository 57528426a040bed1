"""Filling a catalog from what the log says."""

from io import BytesIO

from treevault_schemas.chunks.chunk import SMALL_LEAF, Chunk
from treevault_schemas.tree.scalars import Json
from treevault_storage.catalog import hints
from treevault_storage.catalog.transactions import Transaction
from treevault_storage.clock import now
from treevault_storage.layout import REPACKED, is_blob, listing, pack_in
from treevault_storage.log.files import Replayed, sealed, write_snapshot
from treevault_storage.log.ledger import logged_records
from treevault_storage.log.records import Head, Records
from treevault_storage.old_formats import run_records
from treevault_storage.packs.files import Packs
from treevault_storage.packs.holds import STRAYS
from treevault_storage.packs.uses import REWRITING, SPARSE, UNUSED, Pack, Stored, is_sparse
from treevault_storage.runs.state import UNCOUNTED, RunState
from treevault_storage.upkeep.recount import recount


def rebuild(
    tx: Transaction, name: str, head: Head, packs: Packs, state: Replayed, *, count_anew: bool
) -> Records:
    """Fill the catalog with the replayed records. With `count_anew`, all that follows from other
    records is worked out again, and the result is written as a new snapshot."""
    is_old = any("deletions" in v for k, v in state.records.items() if k.startswith("run/"))
    count_anew |= is_old
    if count_anew:
        recount(state.records)
        _find_rewritten(packs, state.records)
    head = Head(head.repository, head.location, head.marker, strays=now())
    head.number = head.flushed = state.number + count_anew
    head.seal, head.snapshot = ("", head.number) if count_anew else (state.seal, state.snapshot)
    Records.clear(tx, head)
    hints.clear(tx)
    records = Records(tx, name)
    for key, value in state.records.items():
        records.put(key, value)
        kind, _, id = key.partition("/")
        if kind == "event":
            records.head.event = max(records.head.event, int(id))
        elif kind == "manifest" and not Stored(**value).count:
            records.put(UNUSED + id, True)
        elif kind == "run" and value.get("stored", 0) is None:
            records.put(UNCOUNTED + id, True)
        elif kind == "pack":
            _add_pack(records, packs, id, Pack(**value))
    records.put(STRAYS, now())
    if is_old:
        run_records.convert(records)
    if count_anew:
        for run_name in records.keys("run/"):
            run = RunState.load(records, run_name)
            run.recount()
            run.save()
        snapshot = BytesIO(sealed(head.number, logged_records(records)))
        write_snapshot(packs.backend, head.number, snapshot)
    records.write()
    return records


def _find_rewritten(packs: Packs, records: dict[str, Json]) -> None:
    """Give a pack its new file if the entry of its rewrite is lost, or gc would remove that."""
    for key in listing(packs.backend, REPACKED):
        pack, stat = records.get(f"pack/{pack_in(key)}"), packs.backend.stat(key)
        if (
            pack
            and stat
            and not packs.backend.stat(pack["file"])
            and packs.index(pack_in(key), key)
        ):
            pack.update(file=key, size=stat.size, checked=0)


def _add_pack(records: Records, packs: Packs, id: str, pack: Pack) -> None:
    records.head.stored += pack.size
    index = packs.index(id, pack.file)
    if is_sparse(id, pack) or (index and index.kept != pack.kept):
        records.put(SPARSE + id, REWRITING)
    if index:
        hints.add(records.tx, hints.Sample().of(filter(pack.keeps, index.chunks)))
    elif is_blob(id) and (size := pack.kept[-1]) >= SMALL_LEAF:
        hints.add(records.tx, [Chunk(id[:64], size, id, 0, size)])
