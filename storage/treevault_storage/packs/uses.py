"""Counting what is in use: checkpoints use manifests, and manifests use ranges of packs.

A count that falls leaves a mark under `gc/`, so that gc never has to look at anything else.
"""

from collections import Counter
from dataclasses import dataclass, field

from treevault_schemas.chunks.chunk import Chunk, decode_sized, encode_sized, hash_of
from treevault_schemas.limits import KiB
from treevault_schemas.manifest.content import dumps
from treevault_schemas.tree.scalars import Json
from treevault_storage.layout import is_blob
from treevault_storage.log.records import Records
from treevault_storage.packs.ranges import Ranges, Uses, contains, length, pairs, union, uses_of

UNUSED, SPARSE = "gc/manifest/", "gc/pack/"
REWRITING = "rewriting"
"""As a SPARSE mark: ranges were given up, and the file still has them."""
_LEAST_GAIN = 4 * KiB


@dataclass
class Pack:
    """A pack's record."""

    file: str
    size: int
    """The size of its file."""
    kept: Ranges
    """The ranges that gc has not given up. Only these may be used."""
    stamp: str = ""
    """The file's stamp when its bytes were last known to be right, at the time `checked`."""
    checked: int = 0
    uses: list[int] = field(default_factory=list)
    """Offsets in order, each followed by how much the number of manifests changes there."""

    def keeps(self, chunk: Chunk) -> bool:
        return contains(self.kept, chunk.offset, chunk.offset + chunk.stored)

    def count(self, ranges: Ranges, by: int) -> None:
        changes = Counter(dict(pairs(self.uses)))
        for start, end in pairs(ranges):
            changes[start] += by
            changes[end] -= by
        self.uses = [number for item in sorted(changes.items()) if item[1] for number in item]

    def live(self) -> Ranges:
        """Give the ranges that some manifest uses.

        >>> pack = Pack("", 9, [0, 9])
        >>> pack.count([0, 4], 1), pack.count([2, 6, 8, 9], 1), pack.count([0, 4], -1), pack.live()
        (None, None, None, [2, 6, 8, 9])
        """
        ranges, users = [], 0
        for offset, change in pairs(self.uses):
            if not (users and users + change):
                ranges.append(offset)
            users += change
        return ranges


def is_sparse(id: str, pack: Pack) -> bool:
    """Tell whether gc should remove the pack, or rewrite it without its dead ranges."""
    live = length(pack.live())
    dead = length(pack.kept) - live
    return not live or (not is_blob(id) and dead > max(_LEAST_GAIN, live // 5))


def get_pack(records: Records, id: str) -> Pack | None:
    found = records.get(f"pack/{id}")
    return Pack(**found) if found else None


def put_pack(records: Records, id: str, pack: Pack) -> None:
    records.put(f"pack/{id}", vars(pack))


@dataclass
class Stored:
    """A manifest's record."""

    rows: list[Json]
    """The chunks of its text."""
    uses: Uses
    """Its arrays and files need these ranges."""
    digest: str
    patchable: bool
    """This is true if it has a chunk that is large enough to be patched."""
    count: int = 0
    """The checkpoints that have it, in a run or in the trash."""
    parts: Uses = field(default_factory=dict)
    """The texts of its parts are in these ranges."""

    @classmethod
    def of(cls, chunks: list[Chunk], uses: Uses, digest: str, patchable: bool) -> "Stored":
        return cls(list(map(encode_sized, chunks)), uses, digest, patchable)

    @property
    def id(self) -> str:
        return hash_of(dumps(self.rows))[:32]

    @property
    def chunks(self) -> list[Chunk]:
        return list(map(decode_sized, self.rows))

    def record(self) -> Json:
        return {name: value for name, value in vars(self).items() if value or name != "parts"}

    def all_uses(self) -> Uses:
        return union([self.uses, self.parts, uses_of(self.chunks)])


def get_manifest(records: Records, id: str) -> Stored:
    return Stored(**records.get(f"manifest/{id}"))


def has_manifest(records: Records, id: str) -> bool:
    return records.get_text(f"manifest/{id}") is not None


def add_manifest(records: Records, manifest: Stored) -> None:
    """Record a manifest that no checkpoint has yet. All its packs have records."""
    if not has_manifest(records, manifest.id):
        records.put(f"manifest/{manifest.id}", manifest.record())
        _count_uses(records, manifest, 1)


def count_manifest(records: Records, id: str, by: int) -> None:
    manifest = get_manifest(records, id)
    manifest.count += by
    records.put(f"manifest/{id}", manifest.record())
    if not manifest.count:
        records.put(UNUSED + id, True)


def drop_manifest(records: Records, id: str) -> None:
    """Remove the record of a manifest that no hold needs, unless a checkpoint has it again."""
    records.put(UNUSED + id, None)
    if not (manifest := get_manifest(records, id)).count:
        records.put(f"manifest/{id}", None)
        _count_uses(records, manifest, -1)


class Freeable:
    """Works out how many bytes gc could free if some checkpoints went. It changes no record."""

    def __init__(self, records: Records) -> None:
        self._records, self.nbytes = records, 0
        self._released: Counter[str] = Counter()
        self._packs: dict[str, tuple[Pack, int]] = {}
        for id in records.keys(SPARSE):
            self._give_up(id, [])
        for id in records.keys(UNUSED):
            self.release(id, 0)

    def release(self, manifest_id: str, checkpoints: int = 1) -> None:
        manifest = get_manifest(self._records, manifest_id)
        self._released[manifest_id] += checkpoints
        if self._released[manifest_id] == manifest.count:
            for id, ranges in manifest.all_uses().items():
                self._give_up(id, ranges)

    def _give_up(self, id: str, ranges: Ranges) -> None:
        pack, before = self._packs.get(id) or (get_pack(self._records, id), 0)
        if pack:
            pack.count(ranges, -1)
            live = length(pack.live())
            gain = (length(pack.kept) - live) * is_sparse(id, pack) if live else pack.size
            self._packs[id] = pack, gain
            self.nbytes += gain - before


def _count_uses(records: Records, manifest: Stored, by: int) -> None:
    for id, ranges in manifest.all_uses().items():
        pack = get_pack(records, id)
        assert pack is not None, "a pack outlives the manifests that use it"
        pack.count(ranges, by)
        put_pack(records, id, pack)
        if is_sparse(id, pack):
            records.put(SPARSE + id, True)
