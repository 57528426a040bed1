"""Which stored chunks a save may reuse without reading them, and rewriting a pack.

A disk can rot without changing a file's size or times. So on a directory, a process trusts only the
chunks that it has itself written, loaded or hashed. A bucket checks its own objects, so there a
check by any process counts. Either trust ends after a day, when the file shows a change, and when
someone reports damage in the pack.
"""

import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from treevault_schemas.chunks.chunk import SMALL_LEAF, Buffer, Chunk
from treevault_schemas.errors import TreevaultError, Unreadable
from treevault_storage.backends import Backend, Stat
from treevault_storage.clock import DAY, now
from treevault_storage.layout import is_blob, pack_in
from treevault_storage.log.commit import Log, Need
from treevault_storage.log.records import Records
from treevault_storage.packs import holds
from treevault_storage.packs.ranges import covers, uses_of
from treevault_storage.packs.reader import Packs
from treevault_storage.packs.usage import Pack, get_pack, put_pack

DEAD = "gc/file/"
"""Marks a file that gc may remove. Its name is never used again."""
ABANDONED = "abandoned/"
"""Lists, for an upload that ended without a commit, the files that no commit may name any more."""
TRUSTED_FOR = DAY
_MOST_PACKS = 100_000


@dataclass
class Checked:
    """What this process knows to be sound in one pack."""

    stamp: str | None
    """The file's stamp at the time. A load does not ask for it, and leaves None."""
    report: int = 0
    """The last report of damage before that time."""
    whole: bool = False
    offsets: set[int] = field(default_factory=set)

    def has(self, link: Chunk) -> bool:
        return self.whole or link.offset in self.offsets

    def add(self, link: Chunk) -> None:
        self.offsets.add(link.offset)


class Trust:
    def __init__(self, packs: Packs) -> None:
        self._packs, self._since = packs, now()
        self._checked: dict[str, Checked] = {}

    def wrote(self, id: str, pack: Pack) -> None:
        self._today()[id] = Checked(pack.stamp, whole=True)

    def loaded(self, chunks: Iterable[Chunk]) -> None:
        checked = self._today()
        for chunk in chunks:
            if chunk.size >= SMALL_LEAF:  # Hashing small chunks again costs less than listing them.
                for link in chunk.links():
                    checked.setdefault(link.pack, Checked(None)).add(link)

    def forget(self, ids: Iterable[str]) -> None:
        for known in filter(None, (self._checked.pop(id, None) for id in ids)):
            known.whole, known.offsets = False, set()  # A running upload may be using it.

    def of(self, id: str, pack: Pack) -> Checked:
        """Look at the pack's file, and return what is still known of it."""
        stat, report = file_stat(self._packs, pack), max(0, -pack.checked)
        if stat is None:
            return Checked(None)
        if self._packs.backend.remote and pack.matches(stat) and now() < pack.checked + TRUSTED_FOR:
            return Checked(stat.stamp, whole=True)
        known = self._today().get(id)
        if known and known.stamp is None and pack.matches(stat):
            known.stamp = stat.stamp
        if not (known and known.stamp == stat.stamp and report in (0, known.report)):
            known = self._checked[id] = Checked(stat.stamp, report)
        return known

    def _today(self) -> dict[str, Checked]:
        if abs(now() - self._since) > TRUSTED_FOR or len(self._checked) > _MOST_PACKS:
            self._checked, self._since = {}, now()
        return self._checked


def file_stat(packs: Packs, pack: Pack) -> Stat | None:
    with suppress(Unreadable):
        return packs.backend.stat(pack.file)
    return None


def shows_change(packs: Packs, pack: Pack) -> bool:
    """Tell whether the pack's file has changed, or damage was reported, since its last check."""
    return pack.checked <= 0 or not pack.matches(file_stat(packs, pack))


def suspect(records: Records, ids: Iterable[str]) -> None:
    """Have every process hash what it reuses of these packs."""
    for id in ids:
        if pack := get_pack(records, id):
            pack.checked = -records.next_number
            put_pack(records, id, pack)


def chunks_in(packs: Packs, id: str, pack: Pack, *, fresh: bool = False) -> list[Chunk]:
    """List the chunks that the pack keeps. Without a readable index, it has none."""
    if is_blob(id):
        size = pack.kept[-1]
        return [Chunk(id[: 32 if size < SMALL_LEAF else 64], size, id, 0, size)]
    with suppress(Unreadable):
        if index := packs.index(id, pack.file, fresh=fresh):
            return list(filter(pack.keeps, index.chunks))
    return []


def hash_whole(packs: Packs, id: str, pack: Pack) -> Stat | None:
    """Hash all that the pack keeps. Returns its file's stat if all is sound."""
    stat = file_stat(packs, pack)
    chunks = [chunk for chunk in chunks_in(packs, id, pack, fresh=True) if not chunk.base]
    is_covered = covers(uses_of(chunks).get(id, []), pack.kept)
    return stat if is_covered and not packs.damaged(chunks) else None


def rewrite(log: Log, packs: Packs, id: str, pack: Pack, mends: Mapping[int, Buffer]) -> int | None:
    """Replace the pack's file with one that has only its kept ranges, and these mends.

    Returns the bytes saved, or None if something else changed the pack first.
    """
    backend, hold = log.backend, uuid.uuid4().hex
    old = backend.stat(pack.file)

    def switch(records: Records) -> int | None:
        current = get_pack(records, id)
        if not current or current.file != pack.file or records.get(ABANDONED + hold) is not None:
            return None
        if old:  # A file that seemed absent may come back, with bytes that the new one lacks.
            records.put(DEAD + pack.file, True)
        records.head.stored -= (saved := current.size - stat.size)
        current.file, current.size, current.stamp = key, stat.size, stat.stamp
        if mends or not pack.matches(old):
            current.checked = -records.next_number
        put_pack(records, id, current)
        return saved

    writing = holds.start_writing(backend, hold)
    try:
        key, stat = packs.rewrite(id, pack.file, pack.kept, hold, mends)
        saved = log.change(switch, Need.FREEING)
        # The files that lost go now, and for good, since a reader takes the first that it finds.
        dead = log.read(lambda records: records.keys(DEAD), fresh=False)
        lost = [key] if saved is None else [k for k in dead if pack_in(k) == id.rstrip("z")]
        remove_durably(backend, lost)
    except BaseException:
        with suppress(TreevaultError):  # It expires anyway.
            backend.touch(holds.key_of(hold, "ended"))
        raise
    if saved is not None:
        packs.moved(id, key)
    backend.remove([writing])
    return saved


def remove_durably(backend: Backend, keys: list[str]) -> None:
    """Remove files of packs. One that a power cut brought back would be unexplained."""
    backend.remove(keys)
    for folder in sorted({key.rpartition("/")[0] for key in keys}):
        backend.sync(folder)
