"""Finding stored chunks that an upload can use, keeping them from gc, and making sure of them."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from treevault_schemas.chunks.chunk import Buffer, Chunk
from treevault_schemas.chunks.encodings import WIDTHS, compress
from treevault_schemas.errors import Forbidden, StorageFull
from treevault_schemas.store import HOLD_SECONDS
from treevault_storage.catalog import hints
from treevault_storage.clock import SECOND, now
from treevault_storage.log.ledger import Ledger
from treevault_storage.log.records import Records
from treevault_storage.packs import holds, soundness
from treevault_storage.packs.files import Packs
from treevault_storage.packs.holds import Hold
from treevault_storage.packs.manifests import Manifests
from treevault_storage.packs.ranges import contains
from treevault_storage.packs.uses import Pack, Stored, get_manifest, get_pack
from treevault_storage.runs.state import RunState

Wanted = tuple[str, int, str]
"""A chunk's hash, size and slot."""


class Reuse:
    """Finds stored chunks for one upload, from any thread. gc spares them only after `begin`."""

    def __init__(
        self,
        ledger: Ledger,
        packs: Packs,
        manifests: Manifests,
        upload: str,
        run: str | None,
        part: int | None,
    ) -> None:
        self._ledger, self._packs, self._manifests = ledger, packs, manifests
        self._upload, self._run, self._part = upload, run, part
        self._lock = threading.Lock()
        self.begun = False
        self.latest: Stored | None = None
        """The manifest of the run's latest checkpoint, which the upload holds."""
        self._slots: dict[str, Chunk] | None = None
        self._pinned: set[str] = set()
        self._records: dict[str, Pack | None] = {}
        self._trusted: dict[str, bool] = {}
        self._neighbours: dict[str, Chunk] = {}
        self._indexed: set[str] = set()

    def begin(self) -> None:
        """Start the upload, or join it if it has started. It holds the run's latest manifest."""

        def state(records: Records) -> tuple[Hold | None, Stored | None]:
            hold = holds.get(records, self._upload)
            return hold, get_manifest(records, hold.previous) if hold and hold.previous else None

        def start(records: Records) -> tuple[Hold | None, Stored | None]:
            hold = holds.get(records, self._upload) or Hold()
            latest = self._run and RunState.load(records, self._run).latest
            if latest and not hold.previous:
                hold.previous = latest["manifest"]
                hold.manifests.append(latest["manifest"])
            hold.writes = True
            holds.keep(records, self._upload, hold)
            return state(records)

        with self._lock:
            if not self.begun:
                hold, self.latest = self._ledger.read(state)
                soon = now() + HOLD_SECONDS * SECOND * 9 // 10
                if not (hold and hold.writes and hold.expires > soon):
                    hold, self.latest = self._ledger.change(start)
                self._pinned = set(hold.packs if hold else ())
                self.begun = True

    def previous(self, slot: str, size: int) -> Chunk | None:
        """Give the chunk in this slot of the run's latest checkpoint."""
        if not (slot and self.latest):
            return None
        with self._lock:
            if self._slots is None:
                self._slots = self._manifests.slots(self.latest, self._part)
        chunk = self._slots.get(slot)
        return chunk if chunk and chunk.size == size else None

    def look_up(self, wanted: Sequence[Wanted]) -> list[Chunk | None]:
        """Find a stored chunk for each hash. It may be damaged: see `unsound`."""
        found: dict[str, Chunk] = {}
        for hash, size, slot in wanted:
            if (chunk := self.previous(slot, size)) and chunk.hash == hash:
                found[hash] = chunk
        if asked := [(h, size) for h, size, _ in wanted if h not in found]:
            unknown = [item for item in asked if item[0] not in self._neighbours]
            hinted = self._ledger.catalog.read(partial(hints.look_up, wanted=unknown))
            known = {chunk.hash: chunk for chunk in hinted}
            self._read_neighbours({chunk.pack for chunk in hinted})
            candidates = [known.get(hash) or self._neighbours.get(hash) for hash, _ in asked]
            found |= {chunk.hash: chunk for chunk in self._pin(list(filter(None, candidates)))}
        chunks = [found.get(hash) for hash, _, _ in wanted]
        return [c if c and c.size == w[1] else None for c, w in zip(chunks, wanted, strict=True)]

    def unsound(self, chunks: Iterable[Chunk]) -> list[Chunk]:
        """Return the chunks that are damaged. Only a pack that is no longer trusted is read."""
        doubtful = [c for c in chunks if not all(self.trusts(link.pack) for link in c.links())]
        return self._packs.damaged(doubtful)

    def trusts(self, id: str) -> bool:
        if id not in self._trusted:
            with self._lock:
                if id not in self._trusted:
                    pack = self._record(id)
                    self._trusted[id] = pack is not None and self._is_sound(id, pack)
        return self._trusted[id]

    def note(self, id: str, pack: Pack) -> None:
        """Look at the file of a pack whose record is at hand, without holding up other threads."""
        if id not in self._trusted and soundness.is_trusted(self._packs, pack):
            self._trusted[id] = True

    def mend(self, good: Mapping[Chunk, Buffer]) -> None:
        """Put the right bytes over damaged chunks, which heals every checkpoint that has them."""
        by_pack: dict[str, dict[int, Buffer]] = {}
        for chunk, data in good.items():
            if stored := _as_stored(chunk, data):
                by_pack.setdefault(chunk.pack, {})[chunk.offset] = stored
        with self._lock, suppress(Forbidden, StorageFull):  # The save itself needs only a new copy.
            for id, mends in by_pack.items():
                if pack := self._ledger.read(partial(get_pack, id=id)):
                    soundness.rewrite(self._ledger, self._packs, id, pack, mends)
                    self._records.pop(id, None)

    def _is_sound(self, id: str, pack: Pack) -> bool:
        if soundness.is_trusted(self._packs, pack):
            return True
        stat = soundness.recheck(self._packs, id, pack)
        soundness.record_checks(self._ledger, {id: (pack, stat)})
        return stat is not None

    def _record(self, id: str) -> Pack | None:
        if id not in self._records:
            self._records[id] = self._ledger.read(partial(get_pack, id=id))
        return self._records.get(id)

    def _read_neighbours(self, ids: set[str]) -> None:
        for id in ids - self._indexed:
            if (pack := self._record(id)) and (index := self._packs.index(id, pack.file)):
                self._neighbours |= index.by_hash
            self._indexed.add(id)

    def _pin(self, chunks: list[Chunk]) -> list[Chunk]:
        """Keep the chunks' packs from gc. Returns the chunks that it had not given up already."""

        def pin(records: Records) -> dict[str, Pack | None]:
            hold = holds.get(records, self._upload) or Hold(writes=True)
            hold.packs = sorted({*hold.packs, *ids})
            holds.keep(records, self._upload, hold)
            return {id: get_pack(records, id) for id in ids}

        def is_kept(link: Chunk) -> bool:
            return self._is_in_latest(link) or bool(
                (p := self._record(link.pack)) and p.keeps(link)
            )

        links = (link for chunk in chunks for link in chunk.links())
        ids = {link.pack for link in links if not self._is_in_latest(link)} - self._pinned
        if ids and self.begun:
            self._records |= self._ledger.change(pin)
            self._pinned |= ids
        return [chunk for chunk in chunks if all(map(is_kept, chunk.links()))]

    def _is_in_latest(self, link: Chunk) -> bool:
        """Tell whether the manifest that the upload holds keeps this range already."""
        ranges = self.latest.uses.get(link.pack, []) if self.latest else []
        return contains(ranges, link.offset, link.offset + link.stored)


def _as_stored(chunk: Chunk, data: Buffer) -> Buffer | None:
    """Give the bytes that the chunk's range should have, if they follow from the chunk's own."""
    if chunk.stored >= chunk.size:
        return data
    tries = () if chunk.base else (compress(data, width) for width in WIDTHS)
    return next((stored for stored in tries if len(stored) == chunk.stored), None)
