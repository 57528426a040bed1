"""Counting what is in use: checkpoints use manifests, and manifests use ranges of packs.

A save logs only its manifest. Later, gc adds many manifests to their packs' counts at once, so a
fine-tune does not rewrite the record of every pack of its base model. A count that falls leaves a
mark under `gc/`, so that gc never has to look at anything else.
"""

from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from treevault_schemas.chunks.chunk import Chunk, decode_sized, encode_sized, hash_of
from treevault_schemas.limits import KiB
from treevault_schemas.manifest.content import dumps
from treevault_schemas.tree.scalars import Json
from treevault_storage.backends import Stat
from treevault_storage.clock import now
from treevault_storage.layout import is_blob, pack_key
from treevault_storage.log.records import Records
from treevault_storage.packs.ranges import Ranges, Uses, contains, length, pairs, union, uses_of

UNCOUNTED_MANIFEST = "uncounted/"
"""Marks a manifest that its packs' counts lack."""
UNUSED = "gc/manifest/"
"""Marks a manifest that no checkpoint has, with the number of the entry since which that is so."""
SPARSE = "gc/pack/"
"""Marks a pack that gc will shrink, with an entry's number and the ranges that are to stay."""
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
    """The file's stamp when its bytes were last known to be right."""
    checked: int = 0
    """The time of that check. After a report of damage, it is minus the report's entry number."""
    uses: list[int] = field(default_factory=list)
    """Offsets in order, each followed by how much the number of manifests changes there."""
    hints: str = ""
    """The hints that lead to this pack, joined by spaces."""

    @classmethod
    def new(cls, id: str, stat: Stat, kept: Ranges, hints: Iterable[str]) -> "Pack":
        return cls(pack_key(id), stat.size, kept, stat.stamp, now(), [], " ".join(hints))

    def matches(self, stat: Stat | None) -> bool:
        """Tell whether the file shows no change since it was checked."""
        return stat is not None and (stat.size, stat.stamp) == (self.size, self.stamp)

    def keeps(self, chunk: Chunk) -> bool:
        return contains(self.kept, chunk.offset, chunk.offset + chunk.stored)

    def count(self, ranges: Ranges, by: int) -> None:
        changes = Counter(dict(pairs(self.uses)))
        for start, end in pairs(ranges):
            changes[start] += by
            changes[end] -= by
        self.uses = [number for item in sorted(changes.items()) if item[1] for number in item]

    def live(self) -> Ranges:
        """Return the ranges that some manifest uses.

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
    by: str | None = None
    """The caller of a server who saved it. Only that caller's word is taken for its hashes."""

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
        return {
            name: value
            for name, value in vars(self).items()
            if value or name not in ("parts", "by")
        }

    def all_uses(self) -> Uses:
        return union([self.uses, self.parts, uses_of(self.chunks)])


def get_manifest(records: Records, id: str) -> Stored:
    return Stored(**records.get(f"manifest/{id}"))


def is_in_use(records: Records, id: str) -> bool:
    """Tell whether a checkpoint, in a run or in the trash, has this manifest."""
    found = records.get(f"manifest/{id}")
    return bool(found and found["count"])


def add_manifest(records: Records, manifest: Stored) -> None:
    """Record a manifest that no checkpoint has yet. All its packs have records."""
    if records.get_text(f"manifest/{manifest.id}") is None:
        records.put(f"manifest/{manifest.id}", manifest.record())
        records.put(UNCOUNTED_MANIFEST + manifest.id, True)


def count_manifest(records: Records, id: str, by: int) -> None:
    manifest = get_manifest(records, id)
    manifest.count += by
    records.put(f"manifest/{id}", manifest.record())
    if not manifest.count:
        records.put(UNUSED + id, records.next_number)
    elif manifest.count == by and records.get_text(UNUSED + id):
        records.put(UNUSED + id, None)


class Counts:
    """The packs' counts, brought up to date in memory. `write` logs those that have changed."""

    def __init__(self, records: Records, limit: int | None = None) -> None:
        self._records = records
        self.packs: dict[str, Pack] = {}
        self._counted = records.keys(UNCOUNTED_MANIFEST, limit)
        for id in self._counted:
            self.count(get_manifest(records, id).all_uses(), 1)

    def pack(self, id: str) -> Pack:
        if id not in self.packs:
            self.packs[id] = Pack(**self._records.get(f"pack/{id}"))
        return self.packs[id]

    def count(self, uses: Uses, by: int) -> None:
        for id, ranges in uses.items():
            self.pack(id).count(ranges, by)

    def write(self) -> None:
        records = self._records
        for id in self._counted:
            records.put(UNCOUNTED_MANIFEST + id, None)
        for id, pack in self.packs.items():
            if vars(pack) != records.get(f"pack/{id}"):
                put_pack(records, id, pack)
            live, mark = pack.live() if is_sparse(id, pack) else None, records.get(SPARSE + id)
            if live != (mark and mark[1]):
                records.put(SPARSE + id, None if live is None else [records.next_number, live])


class Freeable:
    """Adds up the bytes that gc would free if certain checkpoints were gone. It changes nothing.

    The manifests and packs that are `held` by running saves and loads stay.
    """

    def __init__(self, records: Records, held: Container[str]) -> None:
        self._records, self._counts, self._held = records, Counts(records), held
        self._released: Counter[str] = Counter()
        self._freed: dict[str, int] = {}

    @property
    def nbytes(self) -> int:
        return sum(self._freed.values())

    def release(self, id: str) -> None:
        """Suppose that one more checkpoint with this manifest is gone."""
        self._released[id] += 1
        manifest = get_manifest(self._records, id)
        if manifest.count == self._released[id] and id not in self._held:
            self._counts.count(uses := manifest.all_uses(), -1)
            for name in uses:
                if name not in self._held and is_sparse(name, pack := self._counts.pack(name)):
                    live = length(pack.live())
                    self._freed[name] = length(pack.kept) - live if live else pack.size
