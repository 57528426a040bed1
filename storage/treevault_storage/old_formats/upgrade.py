"""Reading a repository of an old format, and upgrading it when it is first changed.

Reading converts the records in memory and changes nothing. The upgrade moves no pack. Its steps:

1. The records go into a new log, and space is set aside. On a full disk it ends here, and the old
   release goes on working.
2. A fence is added where the old log's next entry belongs, and names the new log. Running processes
   of the old release fail when they meet it. Of several upgrades, only one adds the fence.
3. The marker names the new log, and the files that only the old release needed are removed.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self, cast

from treevault_schemas.errors import StorageFull, TreevaultError
from treevault_schemas.limits import KiB
from treevault_schemas.manifest.content import dumps
from treevault_schemas.tree.scalars import Json
from treevault_storage.backends import Backend
from treevault_storage.backends.parallel import ask_each
from treevault_storage.layout import (
    BLOBS,
    FORMAT,
    LOG,
    MARKER,
    Marker,
    number_in,
    our_keys,
    read_marker,
)
from treevault_storage.log.creation import create_log, discard_log
from treevault_storage.log.entries import Head
from treevault_storage.log.reading import BrokenLog
from treevault_storage.log.records import Records
from treevault_storage.log.state import State
from treevault_storage.maintenance.gc import REWRITE
from treevault_storage.maintenance.log_check import LOST
from treevault_storage.old_formats import format1, format1_catalog, format2, run_records
from treevault_storage.packs import hints
from treevault_storage.packs.integrity import DEAD, chunks_in
from treevault_storage.packs.reader import Packs
from treevault_storage.packs.usage import UNUSED, Counts, Pack, put_pack
from treevault_storage.runs.state import RunState

_FORMAT_1_FENCE = f"{LOG}/upgraded.json"
_LEFTOVERS = ["catalog.sqlite", "catalog.sqlite-journal", "treevault.reserve"]
_RESERVE = 384 * KiB


def guess_format(backend: Backend) -> int | None:
    """Tell by its files which old format a repository without a marker has, if any."""
    return 1 if format1.files(backend) else 2 if format2.files(backend) else None


@dataclass(frozen=True)
class OldVersion:
    """What the old release has stored at one moment. Any change to it gives another version."""

    marker: Marker
    files: dict[str, str]
    facts: Json = None

    @classmethod
    def of(cls, backend: Backend, marker: Marker) -> Self:
        if marker.format == 1:
            return cls(marker, format1.files(backend), format1_catalog.facts(backend))
        return cls(marker, dict.fromkeys(format2.files(backend), ""))


@dataclass
class _WithFiles:
    """A backend that also has some files in memory: the manifests of format 1, as packs."""

    below: Backend
    files: dict[str, bytes] = field(default_factory=dict)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.below, name)

    def read_into(self, key: str, offset: int, into: memoryview) -> int | None:
        if key not in self.files:
            return self.below.read_into(key, offset, into)
        found = self.files[key][offset : offset + len(into)]
        into[: len(found)] = found
        return len(found)


def read(backend: Backend, version: OldVersion, *, accept_damage: bool = False) -> State:
    """Convert the records. The state's backend also has the packs that are only in memory."""
    packs: dict[str, bytes] = {}
    if version.marker.format == 1:
        found, packs = format1.convert(backend, sorted(version.files), version.facts)
    else:
        found, damaged = format2.replay(backend, list(version.files))
        if damaged and not accept_damage:
            raise BrokenLog(
                f"{backend.location}/{damaged} is gone or damaged. If the catalog is sound, "
                "`treevault verify` of the release that wrote it mends that. Otherwise run "
                "`treevault recover` to go on with the entries before it; that removes no pack"
            )
        found |= {LOST + damaged: True} if damaged else {}
    events = (int(key[6:]) for key in found if key.startswith("event/"))
    stored = (pack["size"] for key, pack in found.items() if key.startswith("pack/"))
    head, texts = Head(max(events, default=0), sum(stored)), {k: dumps(v) for k, v in found.items()}
    backend = cast(Backend, _WithFiles(backend, packs))
    records = Records(State.without_entries(backend, version.marker, texts, head))
    run_records.convert(records)
    for name in records.keys("run/") if version.marker.format == 1 else ():
        (run := RunState.load(records, name)).recount()
        run.save()
    return _applied(records)


def upgrade(backend: Backend, marker: Marker, *, accept_damage: bool = False) -> None:
    """Take one attempt at the upgrade. The caller reads the marker to see whether it is done."""
    version = OldVersion.of(backend, marker)
    last = max(map(number_in, version.files), default=0) if marker.format == 2 else 0
    fence = format2.entry_key(last) if marker.format == 2 else _FORMAT_1_FENCE
    data = backend.get(fence)
    if not (log := (format2.unsealed(data) or {}).get("log")):
        fence = format2.entry_key(last + 1) if marker.format == 2 else fence
        log = _write_log(backend, version, accept_damage)
        try:
            if marker.format == 1:
                format1_catalog.retire(backend)
            # To the old release this is an entry that its catalog does not know.
            data = format2.sealed({"number": last + 1, "log": log, "records": {}})
            if OldVersion.of(backend, marker) == version:
                _with_reserve(backend, lambda: backend.add(fence, data))
        finally:
            if backend.get(fence) != data:
                discard_log(backend, log)
        return
    backend.sync(LOG)
    if read_marker(backend) == marker:
        _with_reserve(
            backend, lambda: backend.replace(MARKER, Marker(FORMAT, marker.id, log).encode())
        )
    with suppress(TreevaultError):  # They only take space.
        sound = (key for key in version.files if format2.unsealed(backend.get(key)))
        backend.remove([*(key for key in sound if key != fence), *_LEFTOVERS])


def _write_log(backend: Backend, version: OldVersion, accept_damage: bool) -> str:
    state = read(backend, version, accept_damage=accept_damage)
    in_memory = cast(_WithFiles, state.backend).files
    ask_each(lambda key: backend.add(key, in_memory[key]), in_memory, backend.remote)
    records = Records(state)
    _add_what_the_catalog_had(records, Packs(backend))
    state = _applied(records)
    log = create_log(backend, state.tail, state.head)
    try:
        backend.reserve(_RESERVE)
    except StorageFull:
        while backend.free_reserve(for_gc=True):
            pass
        discard_log(backend, log)
        raise
    return log


def _add_what_the_catalog_had(records: Records, packs: Packs) -> None:
    """Add the hints and gc's marks, which follow from the records and the packs' indexes."""

    def look_into(id: str) -> tuple[str, bool]:
        pack = counts.pack(id)
        chosen = " ".join(hints.Sample().of(chunks_in(packs, id, pack)))
        index = chosen and packs.index(id, pack.file)
        return chosen, bool(index and index.kept != pack.kept)

    counts = Counts(records)
    ids = records.keys("pack/")
    for id, (chosen, is_due) in ask_each(look_into, ids, packs.backend.remote).items():
        pack: Pack = counts.pack(id)
        pack.hints = chosen
        put_pack(records, id, pack)
        hints.add(records, id, chosen)
        records.put(REWRITE + id, is_due or None)
    counts.write()
    for id, manifest in list(records.scan("manifest/")):
        records.put(UNUSED + id, None if manifest["count"] else 0)
    # Format 1 had no log that could lose its end, so a blob that no manifest names is garbage.
    if records.state.marker.format == 1 and not records.keys(LOST):
        named = {pack.file for pack in counts.packs.values()}
        for key in set(our_keys(packs.backend, BLOBS)) - named:
            records.put(DEAD + key, True)


def _applied(records: Records) -> State:
    state = records.state
    texts = {key: text for key, text in {**state.tail, **records.changes}.items() if text}
    return State.without_entries(state.backend, state.marker, texts, records.head)


def _with_reserve(backend: Backend, write: Callable[[], object]) -> None:
    while True:
        try:
            write()
            return
        except StorageFull:
            if not backend.free_reserve(for_gc=True):
                raise
