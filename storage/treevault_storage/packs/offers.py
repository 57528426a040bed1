"""What rank 0 finds in the catalog for the other ranks of a save, which do not open it.

Each of those is offered its own part of two manifests, with the records of the packs that it names:
the run's latest, and one of another run that has much the same data.
"""

import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from treevault_schemas.chunks.chunk import Buffer, Chunk, chunk_hash
from treevault_schemas.chunks.slots import chunks_by_slot, shards_in
from treevault_schemas.errors import Damaged
from treevault_schemas.manifest.parts import packs_in
from treevault_schemas.tree.scalars import Json
from treevault_storage.backends import Stat
from treevault_storage.catalog import hints
from treevault_storage.log.ledger import Ledger
from treevault_storage.log.records import Records
from treevault_storage.packs import holds, soundness
from treevault_storage.packs.files import Packs
from treevault_storage.packs.holds import Hold
from treevault_storage.packs.manifests import Manifests
from treevault_storage.packs.ranges import uses_of
from treevault_storage.packs.uses import Pack, Stored, get_manifest, get_pack, has_manifest

_COMMON_RECORDS = 100_000
"""The packs of arrays that are in no part go to every rank, unless that makes more than this."""


def hold_similar(
    ledger: Ledger, upload: str, probes: Iterable[Buffer], previous: Stored | None
) -> Stored | None:
    """Find and hold the manifest with most of the probes that `previous` lacks, if any has one."""
    wanted = [(chunk_hash(probe), len(probe)) for probe in probes]

    def find(records: Records) -> str | None:
        hinted = {chunk.pack for chunk in hints.look_up(records.tx, wanted)}
        packs = [id.encode() for id in hinted - set(previous.uses if previous else ())]
        best, most = None, 0
        for id, text in records.scan_text("manifest/") if packs else ():
            if (count := sum(pack in text for pack in packs)) > most:
                best, most = id, count
            if most == len(packs):
                break
        return best

    def hold(records: Records) -> Stored | None:
        if not (found and has_manifest(records, found)):
            return None
        held = holds.get(records, upload) or Hold(writes=True)
        held.manifests = sorted({*held.manifests, found})
        holds.keep(records, upload, held)
        return get_manifest(records, found)

    found = ledger.read(find)
    return ledger.change(hold) if found else None


def make_offers(
    ledger: Ledger, manifests: Manifests, held: Sequence[Stored], ranks: int
) -> list[Json]:
    """Make each rank's offer, which `Offered` reads. Patches build on the first manifest."""
    readable, packs = [], [set[str]() for _ in range(ranks)]
    for manifest in held:
        with suppress(Damaged):  # Then its chunks are stored anew.
            content = manifests.content(manifest, "")
            common = uses_of(content.listed()).keys()
            for rank, ids in enumerate(packs):
                ids.update(common if len(common) * ranks <= _COMMON_RECORDS else ())
                if content.parts and rank < len(content.parts.parts):
                    ids.update(packs_in(*content.parts.texts([rank])))
            readable.append(manifest.rows)

    def read(records: Records) -> dict[str, Json]:
        found = ((id, get_pack(records, id)) for id in sorted(set().union(*packs)))
        return {id: vars(replace(pack, uses=[])) for id, pack in found if pack}

    known = ledger.read(read) if any(packs) else {}
    return [
        {"manifests": readable, "packs": {id: known[id] for id in ids if id in known}}
        for ids in packs
    ]


def record_findings(ledger: Ledger, findings: Iterable[Json]) -> None:
    """Take note of the packs that ranks have hashed, so that rank 0 need not hash them again."""
    results = {
        id: (Pack(file, 0, []), Stat(*stat) if stat else None)
        for found in findings
        for id, (file, stat) in found.items()
    }
    if results:
        soundness.record_checks(ledger, results)


class Offered:
    """Tells any thread of one rank what is known to be stored. See `Known`."""

    def __init__(self, packs: Packs, manifests: Manifests, part: int, offer: Json) -> None:
        self._packs = packs
        self._records = {id: Pack(**pack) for id, pack in offer.get("packs", {}).items()}
        self._slots: dict[str, Chunk] = {}
        self._by_hash: dict[str, Chunk] = {}
        self._trusted: dict[str, bool] = {}
        self._lock = threading.Lock()
        self.findings: dict[str, Json] = {}
        """The file of each pack that had to be hashed, and its stat if it was sound."""
        for rows in reversed(offer.get("manifests", [])):
            with suppress(Damaged):
                content = manifests.content(Stored(rows, {}, "", True), "")
                shards = [s for array in content.stored for s in shards_in(array, part)]
                self._slots = chunks_by_slot(content.stored, part)
                chunks = (chunk for shard in shards for chunk in shard.data)
                self._by_hash |= {chunk.hash: chunk for chunk in chunks if self._is_offered(chunk)}

    def previous(self, slot: str, size: int) -> Chunk | None:
        chunk = self._slots.get(slot)
        return chunk if chunk and chunk.size == size and self._is_offered(chunk) else None

    def look_up(self, wanted: Sequence[tuple[str, int, str]]) -> list[Chunk | None]:
        found = ((self._by_hash.get(hash), size) for hash, size, _ in wanted)
        return [chunk if chunk and chunk.size == size else None for chunk, size in found]

    def unsound(self, chunks: Iterable[Chunk]) -> list[Chunk]:
        doubtful = [c for c in chunks if not all(self._trusts(link.pack) for link in c.links())]
        return self._packs.damaged(doubtful)

    def mend(self, good: Mapping[Chunk, Buffer]) -> None:
        """Mending needs the catalog, so this rank stores a new copy instead."""

    def _is_offered(self, chunk: Chunk) -> bool:
        return all(link.pack in self._records for link in chunk.links())

    def _trusts(self, id: str) -> bool:
        with self._lock:
            if id not in self._trusted:
                pack = self._records[id]
                self._trusted[id] = soundness.is_trusted(self._packs, pack)
                if not self._trusted[id]:
                    stat = soundness.recheck(self._packs, id, pack)
                    self._trusted[id], self.findings[id] = stat is not None, [pack.file, stat]
        return self._trusted[id]
