"""Checking that all which a manifest needs is stored, and then entering it in the records."""

from collections.abc import Mapping, Sequence
from functools import partial

from treevault_schemas.chunks.chunk import Chunk
from treevault_schemas.errors import InvalidInput, MissingChunks
from treevault_schemas.manifest.content import Content
from treevault_schemas.store import HOLD_SECONDS
from treevault_schemas.tree.arrays import Sharded
from treevault_schemas.tree.paths import leaves_with_paths
from treevault_schemas.tree.shards import check_cover
from treevault_storage.backends.parallel import ask_each
from treevault_storage.clock import SECOND, now
from treevault_storage.layout import is_blob, is_direct, pack_key
from treevault_storage.log.commit import Log
from treevault_storage.log.records import Records
from treevault_storage.packs import hints
from treevault_storage.packs.deduplicate import Reuse
from treevault_storage.packs.index import Index
from treevault_storage.packs.integrity import ABANDONED, DEAD, shows_change
from treevault_storage.packs.ranges import covers, uses_of
from treevault_storage.packs.reader import Packs
from treevault_storage.packs.usage import Pack, Stored, add_manifest, get_pack, put_pack
from treevault_storage.packs.writer import PackWriter


class Overtaken(Exception):
    """Something changed under a commit, which then starts again."""


def check_covers(content: Content) -> None:
    """Refuse an array whose shards do not cover it, since no load could read the checkpoint."""
    seen = set()
    for array in content.arrays:
        if type(array.data) is not Sharded:
            continue
        parted = content.parted.get(array)
        if parted is not None and (parted.layout, array.form.shape) in seen:
            continue
        boxes = [shard[:2] for shard in array.shards] if parted is None else parted.layout.boxes
        try:
            check_cover(array.form.shape, boxes)
        except InvalidInput as error:
            path = next(path for path, leaf in leaves_with_paths(content.tree) if leaf is array)
            raise InvalidInput(
                f"{path or 'the tree'} is only a part of a sharded array ({error}); "
                "every rank that holds a shard has to take part in the save",
                path=path,
            ) from None
        if parted is not None:
            seen.add((parted.layout, array.form.shape))


class CommitChecks:
    """The checks of one attempt to commit.

    `wary` checks take no hash on the caller's word: they read the chunks that no index lists, such
    as the patches that a client made. A false hash would spoil other saves of those bytes.
    """

    def __init__(
        self, log: Log, packs: Packs, reuse: Reuse, writer: PackWriter, upload: str, wary: bool
    ) -> None:
        self._log, self._packs, self._reuse, self._writer = log, packs, reuse, writer
        self._upload, self._wary, self._started = upload, wary, now()
        self.new: dict[str, Pack] = {}
        """The packs that other processes wrote for this upload."""

    def check(self, chunks: Sequence[Chunk]) -> None:
        """Refuse a chunk that is not what its pack holds there, and one that has rotted."""
        own, sound = self._writer.finished, self._reuse.sound
        foreign = [chunk for chunk in chunks if chunk.pack not in own and chunk not in sound]
        if not foreign:
            return
        uses = uses_of(foreign)
        known = self._log.read(lambda records: {id: get_pack(records, id) for id in uses})
        remote = self._log.backend.remote
        indexes = ask_each(lambda id: self._index(id, known[id]), uses, remote)
        for id, ranges in uses.items():
            if not covers((known[id] or self.new[id]).kept, ranges):
                raise self._missing(id)
        for chunk in foreign:
            whole = list(chunk.links())[-1] if chunk.base else chunk
            index = indexes[whole.pack]
            # An index without chunks is what a rewrite makes of an index that was damaged.
            if index and index.chunks and not index.has(whole):
                raise InvalidInput(f"the pack {whole.pack} has no chunk {whole.hash} at that place")
        # These were checked when they were looked up, or come from a checkpoint that was not read.
        # So, as for a fork, they are hashed only if their files show a change.
        looks = partial(_shows_change, self._packs, known)
        changed = {id for id, is_so in ask_each(looks, uses, remote).items() if is_so}
        doubtful = (c for c in foreign if any(link.pack in changed for link in c.links()))
        for chunk in self._reuse.unsound(doubtful) if changed else ():
            raise self._missing(chunk.pack)
        if self._wary:
            # Of a direct pack nothing is listed, and others hash whatever they reuse.
            claims = (c for c in foreign if c.base or not is_direct(c.pack))
            unlisted = {c for c in claims if not ((index := indexes[c.pack]) and index.has(c))}
            for chunk in self._packs.damaged(list(unlisted)):
                raise InvalidInput(f"the bytes named for the chunk {chunk.hash} have another hash")

    def record(self, records: Records, manifest: Stored) -> frozenset[str]:
        """Enter the manifest and its new packs, and return those.

        This is what makes gc safe: whatever gc has logged as given up is refused here.
        """
        if now() > self._started + HOLD_SECONDS * SECOND:
            raise Overtaken  # What the checks saw of the files is too old.
        written, new = self.new | self._writer.finished, set()
        abandoned = set(records.get(ABANDONED + self._upload) or ())
        for id, ranges in manifest.all_uses().items():
            if pack := get_pack(records, id):
                if not covers(pack.kept, ranges):
                    raise self._missing(id)
                continue
            pack = written.get(id)
            if pack is None or pack.file in abandoned or records.get_text(DEAD + pack.file):
                raise self._missing(id)
            put_pack(records, id, pack)
            hints.add(records, id, pack.hints)
            records.head.stored += pack.size
            new.add(id)
        add_manifest(records, manifest)
        return frozenset(new)

    def _index(self, id: str, pack: Pack | None) -> Index | None:
        """Read a pack's index, and make the record of a pack that this upload has written."""
        if pack:
            return None if is_blob(id) else self._packs.index(id, pack.file)
        key = pack_key(id)
        stat = self._packs.backend.stat(key) if id[:32] == self._upload else None
        index = stat and self._packs.index(id, key)
        if stat and is_direct(id):
            self.new[id] = Pack.new(id, stat, [0, stat.size], ())
            return None
        if not (stat and index):
            raise self._missing(id)
        if id not in self.new:
            self.new[id] = Pack.new(id, stat, index.kept, self._writer.sample.of(index.chunks))
        return index

    def _missing(self, pack: str) -> Exception:
        if not self._reuse.hold:
            return Overtaken()  # Nothing was held, so gc was free to take the pack.
        return MissingChunks(
            f"the repository lacks chunks of this checkpoint, in the pack {pack}: they were not "
            "sent, or are damaged, or the upload expired; save again"
        )


def _shows_change(packs: Packs, known: Mapping[str, Pack | None], id: str) -> bool:
    return (pack := known[id]) is not None and shows_change(packs, pack)
