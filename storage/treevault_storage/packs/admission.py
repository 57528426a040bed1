"""Checking that all which a manifest needs is stored, and then entering it in the records."""

from collections.abc import Mapping, Sequence

from treevault_schemas.chunks.chunk import Chunk
from treevault_schemas.errors import InvalidInput, MissingChunks
from treevault_storage.backends import Stat
from treevault_storage.catalog import hints
from treevault_storage.clock import now
from treevault_storage.layout import is_blob, pack_key
from treevault_storage.log.ledger import Ledger
from treevault_storage.log.records import Records
from treevault_storage.packs.files import Packs
from treevault_storage.packs.index import Index
from treevault_storage.packs.ranges import Uses, covers, uses_of
from treevault_storage.packs.reuse import Reuse
from treevault_storage.packs.soundness import DEAD
from treevault_storage.packs.uses import Pack, Stored, add_manifest, get_pack, put_pack
from treevault_storage.threads import ask_each


class Overtaken(Exception):
    """Something changed under a commit, which then starts again."""


class Admission:
    """The checks of one attempt to commit. `strays` is the head's count from before it began.

    A `wary` admission takes no hash on the caller's word: it reads the chunks that no index lists,
    such as the patches that a client made. A false one would spoil other saves of those bytes.
    """

    def __init__(
        self, ledger: Ledger, packs: Packs, reuse: Reuse, upload: str, strays: int, wary: bool
    ) -> None:
        self._ledger, self._packs, self._reuse = ledger, packs, reuse
        self._upload, self._strays, self._wary = upload, strays, wary
        self._uses: Uses = {}
        self._known: dict[str, Pack] = {}
        self._new: dict[str, Pack] = {}
        self._sample = hints.Sample()
        self._hints: dict[str, list[Chunk]] = {}

    def check_chunks(self, chunks: Sequence[Chunk], own: Mapping[str, Stat]) -> Uses:
        """Refuse a chunk that is not what its pack holds there, and one that has rotted.

        This looks at the files, outside any transaction, and keeps little. `own` are the packs
        that this process wrote. Returns what the chunks use.
        """
        uses = uses_of(chunks)
        indexes = self._look_at(uses, own)
        foreign = [chunk for chunk in chunks if chunk.pack not in own]
        for chunk in foreign:
            whole = list(chunk.links())[-1] if chunk.base else chunk
            index = indexes[whole.pack]
            # An index without chunks is what a rewrite makes of one that was damaged.
            if index and index.chunks and not index.has(whole):
                raise InvalidInput(f"the pack {whole.pack} has no chunk {whole.hash} at that place")
        for chunk in self._reuse.unsound(c for c in foreign if c.pack not in self._new):
            raise self._missing(chunk.pack)
        if self._wary:
            unlisted = {c for c in foreign if not ((index := indexes[c.pack]) and index.has(c))}
            for chunk in self._packs.damaged(list(unlisted)):
                raise InvalidInput(f"the bytes named for the chunk {chunk.hash} have another hash")
        return uses

    def check(self, manifest: Stored, chunks: Sequence[Chunk], own: Mapping[str, Stat]) -> None:
        """Check the manifest's own chunks, and those that it lists. Its parts' were checked."""
        self._uses = manifest.all_uses()
        self.check_chunks([*chunks, *manifest.chunks], own)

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
        hints.add(records.tx, (chunk for id in new for chunk in self._hints[id]))
        return frozenset(new)

    def _look_at(self, uses: Uses, own: Mapping[str, Stat]) -> dict[str, Index | None]:
        """Make sure that the packs keep these ranges. Returns their indexes."""

        def records_of(records: Records) -> dict[str, Pack]:
            return {id: pack for id in unseen if (pack := get_pack(records, id))}

        unseen = sorted(
            id for id in uses if not (id in own or id in self._known or id in self._new)
        )
        self._known |= self._ledger.read(records_of) if unseen else {}
        indexes = ask_each(self._index, uses)
        for id, index in indexes.items():
            if not covers((self._known.get(id) or self._new[id]).kept, uses[id]):
                raise self._missing(id)
            if index and id in self._new and id not in self._hints:
                self._hints[id] = self._sample.of(index.chunks)
                if id in own:  # A change since then is noticed before the pack is reused.
                    self._new[id].stamp = own[id].stamp
        return indexes

    def _index(self, id: str) -> Index | None:
        """Read a pack's index, and make the record of a pack that this upload has written."""
        if pack := self._known.get(id):
            self._reuse.note(id, pack)
            return None if is_blob(id) else self._packs.index(id, pack.file)
        key = pack_key(id)
        stat = self._packs.backend.stat(key) if id[:32] == self._upload else None
        index = stat and self._packs.index(id, key)
        if not (stat and index):
            raise self._missing(id)
        self._new.setdefault(id, Pack(key, stat.size, index.kept, stat.stamp, now()))
        return index

    def _missing(self, pack: str) -> Exception:
        if not self._reuse.begun:
            return Overtaken()  # Nothing was held, so gc was free to take it.
        return MissingChunks(
            f"the repository lacks chunks of this checkpoint, in the pack {pack}: they were not "
            "sent, or are damaged, or the upload expired; save again"
        )
