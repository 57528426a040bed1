"""Checking every checkpoint against its files, beside whatever else the repository is doing.

The records are gone through a page at a time and in the order of their keys, so that memory stays
small and each piece of the snapshot is read once.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain

from treevault_schemas.chunks.chunk import Chunk
from treevault_schemas.cycle_collector import collector_paused
from treevault_schemas.errors import Damaged, Forbidden, NotFound, StorageFull, Unreadable
from treevault_schemas.runs.refs import Ref
from treevault_schemas.runs.reports import Damage, Verified
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.paths import leaves_with_paths
from treevault_schemas.tree.scalars import Json
from treevault_storage.backends import Stat
from treevault_storage.clock import now
from treevault_storage.layout import is_direct
from treevault_storage.log.commit import Log
from treevault_storage.log.reading import BrokenLog
from treevault_storage.log.records import Records
from treevault_storage.log.snapshots import PieceGone
from treevault_storage.maintenance.log_check import check_log
from treevault_storage.opened import Opened
from treevault_storage.packs import integrity
from treevault_storage.packs.usage import Pack, Stored, get_pack, put_pack
from treevault_storage.runs.listing import every_run

_THREADS = 8
_PAGE = 200

Fault = tuple[tuple[str, ...], str]
"""The paths and the cause of a manifest's damage."""


def verify(opened: Opened, full: bool) -> Verified:
    try:
        problems = check_log(opened.log)
        names = opened.log.read(lambda records: {run.id: run.name for run in every_run(records)})
        refs: dict[str, list[Ref]] = {}
        for key, entry in chain.from_iterable(_pages(opened.log, "step/")):
            if name := names.get(key[:32]):  # The others belong to runs in the trash.
                refs.setdefault(entry["manifest"], []).append(Ref(name, entry["step"]))
        with ThreadPoolExecutor(_THREADS, "treevault-verify") as pool:
            check = _Check(opened, pool, full)
            ids = sorted({id for m in _manifests(opened.log, refs) for id in m.all_uses()})
            for at in range(0, len(ids), _PAGE):
                check.check_packs(ids[at : at + _PAGE])
            faults = ((m, check.fault(m)) for m in _manifests(opened.log, refs))
            damage = [
                (ref, Damage(str(ref), fault[0], fault[1].replace("\0", str(ref))))
                for manifest, fault in faults
                for ref in (refs[manifest.id] if fault else ())
                if fault and _is_still_there(opened, ref, manifest)
            ]
    except (BrokenLog, PieceGone) as error:
        return Verified(0, 0, (), (str(error),))
    found = tuple(item for _, item in sorted(damage, key=lambda pair: pair[0]))
    return Verified(sum(map(len, refs.values())), len(ids), found, tuple(problems))


def damaged(opened: Opened, refs: Sequence[Ref]) -> list[str]:
    """Return the checkpoints that lack bytes. Only packs whose files show a change are read."""
    found = []
    with ThreadPoolExecutor(_THREADS, "treevault-verify") as pool:
        check, seen = _Check(opened, pool, full=False), set[str]()
        for ref in refs:
            with suppress(NotFound):
                checkpoint, manifest = opened.look(ref)
                ids = manifest.all_uses().keys()
                check.check_packs(sorted(ids - seen))
                seen |= ids
                is_faulty = not check.unsound.isdisjoint(ids) and check.fault(manifest)
                if is_faulty and _is_still_there(opened, ref, manifest):
                    found.append(checkpoint.ref)
    return found


def lacks_bytes(opened: Opened, manifest: Stored) -> bool:
    """Like `damaged`, for a checkpoint in the trash, which no ref names."""
    with ThreadPoolExecutor(_THREADS, "treevault-verify") as pool:
        check = _Check(opened, pool, full=False)
        check.check_packs(sorted(manifest.all_uses()))
        return bool(check.unsound and check.fault(manifest))


class _Check:
    """Reads each sound pack once, however many checkpoints share it."""

    def __init__(self, opened: Opened, pool: ThreadPoolExecutor, full: bool) -> None:
        self._opened, self._packs, self._pool, self._full = opened, opened.packs, pool, full
        self.unsound: set[str] = set()
        self._patched: set[Chunk] = set()

    def check_packs(self, ids: list[str]) -> None:
        results: dict[str, tuple[Pack, Stat | None]] = {}

        def check(id: str, pack: Pack | None) -> None:
            if pack is None:
                self.unsound.add(id)
            elif self._full or integrity.shows_change(self._packs, pack):
                if is_direct(id):  # It has no index, so its chunks are hashed for each manifest.
                    return self.unsound.add(id)
                stat = integrity.hash_whole(self._packs, id, pack)
                if stat is None:
                    self.unsound.add(id)
                    self._opened.trust.forget([id])
                if remote or pack.checked <= 0 or not pack.matches(stat):
                    results[id] = pack, stat

        log = self._opened.log
        remote = log.backend.remote  # Only there does the time of a check matter to others.
        packs = log.read(lambda records: [get_pack(records, id) for id in ids])
        list(self._pool.map(check, ids, packs))
        if results and log.state.marker.log:  # Reading an old format changes nothing.
            with suppress(Forbidden, StorageFull):  # Then they are hashed again next time.
                log.change(partial(_record, results=results))

    @collector_paused()
    def fault(self, manifest: Stored) -> Fault | None:
        """Find the manifest's damage. In the cause, a NUL stands for the checkpoint's ref."""
        try:
            content = self._opened.manifests.content(manifest, "\0")
            listed = chain([content.listed()], content.parts.each() if content.parts else ())
            doubtful = {chunk for chunks in listed for chunk in chunks if self._is_doubtful(chunk)}
        except (Damaged, Unreadable) as error:
            return (), str(error)
        batches = [list(doubtful)[start::_THREADS] for start in range(_THREADS * bool(doubtful))]
        bad = {chunk for found in self._pool.map(self._packs.damaged, batches) for chunk in found}
        self._patched |= {chunk for chunk in doubtful - bad if chunk.base}
        if not bad:
            return None
        places = [*leaves_with_paths(content.tree), *content.files.items()]
        paths = [
            path
            for path, leaf in places
            if type(leaf) is Array and not bad.isdisjoint(leaf.chunks())
        ]
        return tuple(paths), self._packs.why_unread(next(iter(bad)))

    def _is_doubtful(self, chunk: Chunk) -> bool:
        """A sound pack shows that a patch is as it was stored, but not what the patch makes."""
        if self._full and chunk.base and chunk not in self._patched:
            return True
        return bool(self.unsound) and any(link.pack in self.unsound for link in chunk.links())


def _record(records: Records, results: dict[str, tuple[Pack, Stat | None]]) -> None:
    """Log what was found for each pack, unless its record has changed since."""
    for id, (before, stat) in results.items():
        pack = get_pack(records, id)
        if pack and (pack.file, pack.checked) == (before.file, before.checked):
            if stat:
                records.head.stored += stat.size - pack.size
                pack.size, pack.stamp, pack.checked = stat.size, stat.stamp, now()
                put_pack(records, id, pack)
            else:
                integrity.suspect(records, [id])


def _pages(log: Log, prefix: str) -> Iterator[list[tuple[str, Json]]]:
    def read(records: Records) -> list[tuple[str, Json]]:
        return list(records.scan(prefix, after, _PAGE))

    after = ""
    while page := log.read(read, fresh=False):
        yield page
        after = page[-1][0]


def _manifests(log: Log, wanted: dict[str, list[Ref]]) -> Iterator[Stored]:
    records = chain.from_iterable(_pages(log, "manifest/"))
    return (Stored(**record) for id, record in records if id in wanted)


def _is_still_there(opened: Opened, ref: Ref, manifest: Stored) -> bool:
    try:
        return opened.look(ref)[1].id == manifest.id
    except NotFound:
        return False
