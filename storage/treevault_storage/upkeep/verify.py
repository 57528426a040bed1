"""Checking every checkpoint against its files, beside whatever else the repository is doing."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain

from treevault_schemas.chunks.chunk import Chunk
from treevault_schemas.errors import Damaged, NotFound, TreevaultError
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.refs import Ref
from treevault_schemas.runs.reports import Damage, Verified
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.paths import leaves_with_paths
from treevault_schemas.tree.scalars import Json
from treevault_storage.backends import Stat
from treevault_storage.catalog.unsound import UnsoundCatalog
from treevault_storage.layout import DAMAGED, listing
from treevault_storage.log.files import entry_key, replay
from treevault_storage.log.ledger import Ledger, logged_records
from treevault_storage.log.records import Records
from treevault_storage.opened import Opened
from treevault_storage.packs import soundness
from treevault_storage.packs.uses import Pack, Stored, get_pack
from treevault_storage.runs.listing import every_run

_THREADS = 8
_RECORDED_AT_ONCE = 500


def verify(opened: Opened, full: bool) -> Verified:
    count, damage, problems = 0, [], []
    with ThreadPoolExecutor(_THREADS, "treevault-verify") as pool:
        check = _Check(opened, pool, full)
        try:
            problems += _check_log(opened.ledger)
            for checkpoint, manifest in _every_checkpoint(opened):
                found = check.damage(checkpoint, manifest)
                if not found or _is_still_there(opened, checkpoint, manifest):
                    count += 1
                    damage += [found] if found else []
            check.record()
        except UnsoundCatalog as error:
            problems.append(str(error))
    if set_aside := listing(opened.ledger.backend, DAMAGED):
        problems.append(
            f"a recovery could not read {len(set_aside)} of the repository's files and moved them "
            f"to {DAMAGED}/; remove that folder once you have given them up"
        )
    return Verified(count, len(check.sound), tuple(damage), tuple(problems))


class _Check:
    """Reads each sound pack once, however many checkpoints share it."""

    def __init__(self, opened: Opened, pool: ThreadPoolExecutor, full: bool) -> None:
        self._opened, self._packs, self._pool, self._full = opened, opened.packs, pool, full
        self.sound: dict[str, bool] = {}
        self._results: dict[str, tuple[Pack, Stat | None]] = {}
        self._patched: set[Chunk] = set()

    def damage(self, checkpoint: Checkpoint, manifest: Stored) -> Damage | None:
        self._check_packs([id for id in manifest.all_uses() if id not in self.sound])
        try:
            content = self._opened.manifests.content(manifest, checkpoint.ref)
            listed = chain([content.listed()], content.parts.each() if content.parts else ())
            doubtful = {chunk for chunks in listed for chunk in chunks if self._is_doubtful(chunk)}
        except Damaged as error:
            return Damage(checkpoint.ref, (), str(error))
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
        return Damage(checkpoint.ref, tuple(paths), "stored bytes are gone or fail their hash")

    def record(self) -> None:
        results, self._results = self._results, {}
        soundness.record_checks(self._opened.ledger, results)

    def _is_doubtful(self, chunk: Chunk) -> bool:
        """A sound pack shows that a patch is as it was stored, but not what it makes."""
        if self._full and chunk.base and chunk not in self._patched:
            return True
        return not all(self.sound[link.pack] for link in chunk.links())

    def _check_packs(self, ids: list[str]) -> None:
        def is_sound(id: str, pack: Pack | None) -> bool:
            if pack is None:
                return False
            unchanged = (self._packs.backend.stat(pack.file) or ())[:2] == (pack.size, pack.stamp)
            if unchanged and pack.checked and not self._full:
                return True
            self._results[id] = pack, (stat := soundness.recheck(self._packs, id, pack))
            return stat is not None

        packs = self._opened.ledger.read(lambda records: [get_pack(records, id) for id in ids])
        self.sound.update(zip(ids, self._pool.map(is_sound, ids, packs), strict=True))
        if len(self._results) >= _RECORDED_AT_ONCE:
            self.record()


def _every_checkpoint(opened: Opened) -> Iterator[tuple[Checkpoint, Stored]]:
    def steps(records: Records, name: str, id: str) -> list[Ref]:
        return [Ref(name, int(key)) for key in records.keys(f"step/{id}/")]

    for name, id in opened.ledger.read(lambda r: [(run.name, run.id) for run in every_run(r)]):
        for ref in opened.ledger.read(partial(steps, name=name, id=id)):
            try:
                yield opened.look(ref)
            except NotFound:
                continue


def _is_still_there(opened: Opened, checkpoint: Checkpoint, manifest: Stored) -> bool:
    try:
        return opened.look(Ref(checkpoint.run, checkpoint.step))[1].id == manifest.id
    except NotFound:
        return False


def _check_log(ledger: Ledger) -> list[str]:
    """Compare the catalog with the log, and write a damaged log anew from a sound catalog."""

    def everything(records: Records) -> tuple[int, bool, dict[str, Json]]:
        records.audit()
        found = {key.decode(): json.loads(value) for key, value in logged_records(records)}
        return records.head.number, ledger.is_flushed(records.head), found

    ledger.check(thorough=True)
    number, flushed, known = ledger.read(everything)
    state = replay(ledger.backend, number)
    if state.damaged or state.spare:
        try:
            ledger.snapshot()
        except TreevaultError as error:
            faulty = [*state.damaged, *state.spare][0]
            if flushed or faulty != entry_key(number):
                return [f"{faulty} is gone or damaged, and could not be written again: {error}"]
    elif state.records != known:
        raise UnsoundCatalog.because(ledger.catalog.database.name, "does not say what the log says")
    return []
