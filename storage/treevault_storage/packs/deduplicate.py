"""Finding stored chunks that an upload can use, keeping them from gc, and making sure of them."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from treevault_schemas.chunks.chunk import Buffer, Chunk
from treevault_schemas.chunks.encodings import WIDTHS, compress
from treevault_schemas.errors import Forbidden, StorageFull, Unreadable
from treevault_storage.backends.parallel import ask_each
from treevault_storage.layout import is_direct
from treevault_storage.log.commit import Log
from treevault_storage.log.records import Records
from treevault_storage.packs import hints, holds, integrity
from treevault_storage.packs.integrity import Checked, Trust
from treevault_storage.packs.manifests import Manifests, PreviousChunks
from treevault_storage.packs.ranges import contains
from treevault_storage.packs.reader import Packs
from treevault_storage.packs.usage import SPARSE, Pack, Stored, get_pack

Wanted = tuple[str, int, str]
"""A chunk's hash, size and slot."""


class Reuse:
    """Finds stored chunks for one upload, from any thread.

    It looks in the run's latest checkpoint, and then in the packs that hints lead to.
    """

    def __init__(
        self, log: Log, packs: Packs, manifests: Manifests, trust: Trust, part: int | None
    ) -> None:
        self._log, self._packs, self._manifests = log, packs, manifests
        self._trust, self._part = trust, part
        self.hold: str | None = None
        """The upload's id, once it has begun. Until then nothing is kept from gc."""
        self.latest: Stored | None = None
        """The manifest of the run's latest checkpoint, which the upload holds."""
        self.actor: str | None = None
        """The caller of a server whose upload this is."""
        self.sound: set[Chunk] = set()
        """The chunks that were found here, and found sound."""
        self._found: set[Chunk] = set()
        self._lock = threading.Lock()
        self._previous: PreviousChunks | None = None
        self._checked: dict[str, Checked] = {}
        self._indexed: set[str] = set()
        self._neighbours: dict[str, Chunk] = {}
        self._held: dict[str, Pack | None] = {}

    def previous(self, slot: str, size: int) -> Chunk | None:
        """Return the chunk in this slot of the run's latest checkpoint."""
        chunk = self._of_latest().by_slot.get(slot) if slot else None
        return chunk if chunk and chunk.size == size else None

    def look_up(self, wanted: Sequence[Wanted]) -> list[Chunk | None]:
        """Find a stored chunk for each hash. It may be damaged: see `unsound`."""
        latest, hinted = self._of_latest().by_hash, {}
        if asked := [(hash, size) for hash, size, _ in wanted if hash not in latest]:
            self._read_indexes([item for item in asked if item[0] not in self._neighbours])
            candidates = filter(None, (self._neighbours.get(hash) for hash, _ in asked))
            hinted = {chunk.hash: chunk for chunk in self._keep(list(candidates))}
        found = ((latest.get(hash) or hinted.get(hash), size) for hash, size, _ in wanted)
        chunks = [chunk if chunk and chunk.size == size else None for chunk, size in found]
        self._found.update(filter(None, chunks))
        return chunks

    def unsound(self, chunks: Iterable[Chunk]) -> list[Chunk]:
        """Return the chunks that are damaged or unreadable. Only untrusted ones are read."""
        given = list(chunks)
        ids = {link.pack for chunk in given for link in _links(chunk)} - self._checked.keys()
        self._checked |= ask_each(self._check_file, sorted(ids), self._log.backend.remote)
        checked = self._checked
        doubtful = [
            chunk
            for chunk in given
            if self._is_anothers_claim(chunk)
            or (
                (chunk.base or not checked[chunk.pack].whole)
                and not all(checked[link.pack].has(link) for link in chunk.links())
            )
        ]
        damaged = set(self._packs.damaged(doubtful))
        for link in (link for chunk in doubtful if chunk not in damaged for link in chunk.links()):
            checked[link.pack].add(link)
        self.sound.update(self._found.intersection(given) - damaged)
        return list(damaged)

    def mend(self, good: Mapping[Chunk, Buffer]) -> None:
        """Put the right bytes over damaged chunks, which heals every checkpoint that has them."""
        by_pack: dict[str, dict[int, Buffer]] = {}
        for chunk, data in good.items():
            # In a direct pack, a false chunk may lie over a true one.
            if not is_direct(chunk.pack) and (stored := _as_stored(chunk, data)):
                by_pack.setdefault(chunk.pack, {})[chunk.offset] = stored
        for id, mends in by_pack.items():
            # The save itself needs only a new copy.
            with self._lock, suppress(Forbidden, StorageFull, Unreadable):
                if pack := self._log.read(partial(get_pack, id=id)):
                    integrity.rewrite(self._log, self._packs, id, pack, mends)

    def _is_anothers_claim(self, chunk: Chunk) -> bool:
        """Tell whether only another caller's word says that the chunk has its hash.

        A client's patch and the chunks of a direct pack are in no index, so only the run's latest
        checkpoint leads to them.
        """
        return (
            self.latest is not None
            and self.latest.by != self.actor
            and (chunk.base is not None or is_direct(chunk.pack))
            and chunk not in self.sound
            and self._neighbours.get(chunk.hash) != chunk
        )

    def _of_latest(self) -> PreviousChunks:
        if self.latest is None:
            return PreviousChunks({}, {})
        if self._previous is None:
            with self._lock:
                self._previous = self._previous or self._manifests.chunks(self.latest, self._part)
        return self._previous

    def _record(self, id: str) -> Pack | None:
        return self._log.read(partial(get_pack, id=id), fresh=False)

    def _check_file(self, id: str) -> Checked:
        pack = self._record(id)
        return self._trust.of(id, pack) if pack else Checked(None)

    def _read_indexes(self, wanted: list[tuple[str, int]]) -> None:
        def read(id: str) -> list[Chunk]:
            pack = self._record(id)
            return integrity.chunks_in(self._packs, id, pack) if pack else []

        ids = self._log.read(partial(hints.hinted_packs, wanted=wanted), fresh=False)
        unread = sorted(ids - self._indexed)
        for id, chunks in ask_each(read, unread, self._log.backend.remote).items():
            self._neighbours |= {chunk.hash: chunk for chunk in chunks}
            self._indexed.add(id)

    def _keep(self, chunks: list[Chunk]) -> list[Chunk]:
        """Hold the chunks' packs. Returns the chunks that gc was not already about to free."""
        links = [link for chunk in chunks for link in _links(chunk) if not self._in_latest(link)]
        if ids := sorted({link.pack for link in links} - self._held.keys()):
            backend = self._log.backend
            keys = [holds.key_of(self.hold, "pack", id) for id in ids] if self.hold else []
            ask_each(backend.touch, keys, backend.remote)
            read = partial(_staying, ids=ids)
            self._held |= self._log.read(read, fresh=bool(self.hold))
        lost = {link for link in links if not ((p := self._held[link.pack]) and p.keeps(link))}
        return [chunk for chunk in chunks if lost.isdisjoint(_links(chunk))] if lost else chunks

    def _in_latest(self, link: Chunk) -> bool:
        """Tell whether the manifest that the upload holds keeps this range already."""
        ranges = self.latest.uses.get(link.pack, []) if self.latest else []
        return contains(ranges, link.offset, link.offset + link.stored)


def _links(chunk: Chunk) -> Iterable[Chunk]:
    return chunk.links() if chunk.base else (chunk,)


def _staying(records: Records, ids: Iterable[str]) -> dict[str, Pack | None]:
    """Read the packs' records as they will be once gc has freed what it has marked."""
    packs = {id: get_pack(records, id) for id in ids}
    for id, pack in packs.items():
        if pack and (mark := records.get(SPARSE + id)):
            pack.kept = mark[1]
    return packs


def _as_stored(chunk: Chunk, data: Buffer) -> Buffer | None:
    """Return the bytes that the chunk's range should have, if they follow from the chunk's own."""
    if chunk.stored >= chunk.size:
        return data
    tries = () if chunk.base else (compress(data, width) for width in WIDTHS)
    return next((stored for stored in tries if len(stored) == chunk.stored), None)
