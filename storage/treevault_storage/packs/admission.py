"""Checking that all which a manifest needs is stored, and then entering it in the records."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from treevault_schemas.chunks import Chunk
from treevault_schemas.errors import InvalidInput, MissingChunks
from treevault_schemas.ranges import Uses, covers
from treevault_storage.backends import Stat
from treevault_storage.catalog import hints
from treevault_storage.catalog.records import Records
from treevault_storage.clock import now
from treevault_storage.layout import is_blob, pack_key
from treevault_storage.log.ledger import Ledger
from treevault_storage.packs.files import Packs
from treevault_storage.packs.index import Index
from treevault_storage.packs.reuse import Reuse
from treevault_storage.packs.soundness import DEAD
from treevault_storage.packs.uses import Pack, Stored, add_manifest, get_pack, put_pack

_THREADS = 16


class Overtaken(Exception):
    """Something changed under a commit, which then starts again."""


class Admission:
    """`strays` is the head's count from before any pack of this attempt was looked at."""

    def __init__(
        self, ledger: Ledger, packs: Packs, reuse: Reuse, upload: str, strays: int
    ) -> None:
        self._ledger, self._packs, self._reuse = ledger, packs, reuse
        self._upload, self._strays = upload, strays
        self._uses: Uses = {}
        self._new: dict[str, Pack] = {}
        self._indexes: dict[str, Index | None] = {}

    def check(self, manifest: Stored, chunks: Sequence[Chunk], own: Mapping[str, Stat]) -> None:
        """Look at the files, outside any transaction. `own` are this process's packs."""
        self._uses = manifest.all_uses()
        others = sorted(self._uses.keys() - own.keys())
        known = (
            self._ledger.read(lambda records: {id: get_pack(records, id) for id in others})
            if others
            else {}
        )
        new = [id for id in self._uses if not known.get(id)]
        if len(new) > _THREADS:
            with ThreadPoolExecutor(_THREADS, "treevault-commit") as pool:
                self._new = dict(zip(new, pool.map(self._written, new), strict=True))
        else:
            self._new = {id: self._written(id) for id in new}
        for id, stat in own.items():
            if id in self._new:  # A change since then is noticed before the pack is reused.
                self._new[id].stamp = stat.stamp
        for id, pack in known.items():
            if pack and not is_blob(id):
                self._indexes[id] = self._packs.index(id, pack.file)
        for id, ranges in self._uses.items():
            if not covers((known.get(id) or self._new[id]).kept, ranges):
                raise self._missing(id)
        self._check_chunks([chunk for chunk in chunks if chunk.pack not in own])

    def record(self, records: Records, manifest: Stored) -> frozenset[str]:
        """Enter the new packs and the manifest. Returns the new packs."""
        if records.head.strays != self._strays:
            raise Overtaken
        new = []
        for id, ranges in sorted(self._uses.items()):
            if pack := get_pack(records, id):
                if not covers(pack.kept, ranges):
                    raise Overtaken
            elif id not in self._new:
                raise Overtaken
            else:
                new.append(id)
        if any(records.get(DEAD + pack_key(id)) for id in new):
            raise Overtaken
        for id in new:
            put_pack(records, id, self._new[id])
            records.head.stored += self._new[id].size
        add_manifest(records, manifest)
        indexes = filter(None, (self._indexes[id] for id in new))
        hints.add(records.tx, hints.sample(chunk for index in indexes for chunk in index.chunks))
        return frozenset(new)

    def _written(self, id: str) -> Pack:
        """The record for a pack that this upload has written."""
        key = pack_key(id)
        stat = self._packs.backend.stat(key) if id[:32] == self._upload else None
        index = self._indexes[id] = stat and self._packs.index(id, key)
        if not (stat and index):
            raise self._missing(id)
        return Pack(key, stat.size, index.kept, stat.stamp, now())

    def _check_chunks(self, chunks: Sequence[Chunk]) -> None:
        """Refuse a chunk that is not what its pack holds there, and one that has rotted."""
        for chunk in chunks:
            *_, whole = chunk.links()
            index = self._indexes.get(whole.pack)
            # An index without chunks is what a rewrite makes of one that was damaged.
            if index and index.chunks and not index.has(whole):
                raise InvalidInput(f"the pack {whole.pack} has no chunk {whole.hash} at that place")
        reused = [chunk for chunk in chunks if chunk.pack not in self._new]
        for chunk in self._reuse.unsound(reused):
            raise self._missing(chunk.pack)

    def _missing(self, pack: str) -> Exception:
        if not self._reuse.begun:
            return Overtaken()  # Nothing was held, so gc was free to take it.
        return MissingChunks(
            f"the repository lacks chunks of this checkpoint, in the pack {pack}: they were not "
            "sent, or are damaged, or the upload expired; save again"
        )
