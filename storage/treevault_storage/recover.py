"""Making a repository usable again after its log or its marker was damaged beyond their copies."""

import os
import uuid
from contextlib import suppress
from dataclasses import astuple, dataclass

from treevault_schemas.errors import RepositoryError
from treevault_storage.backends import Backend, open_backend
from treevault_storage.layout import (
    DAMAGED,
    FORMAT,
    LOG,
    MARKER,
    PACK_FOLDERS,
    Marker,
    number_in,
    our_keys,
    read_marker,
)
from treevault_storage.log.commit import Log
from treevault_storage.log.entries import Entry, Head, entry_key, snapshot_key, spare_keys
from treevault_storage.log.reading import BrokenLog, list_log, read_entries, read_log
from treevault_storage.log.records import Records
from treevault_storage.log.state import State
from treevault_storage.maintenance import compaction
from treevault_storage.maintenance.log_check import LOST, check_log
from treevault_storage.maintenance.strays import unexplained
from treevault_storage.old_formats import upgrade
from treevault_storage.opening import Opener
from treevault_storage.packs.reader import Packs
from treevault_storage.runs.listing import every_run

_TIMEOUT = 120
_PROJECTS = "setting/project/"
"""A server lists its projects in its root's settings."""


@dataclass(frozen=True, slots=True)
class Recovered:
    runs: int
    checkpoints: int
    tags: int
    types: int
    damaged: int
    """The files of the log that could not be used. Their changes are lost."""
    unexplained: int = 0
    """The packs that no entry explains. They are kept, and `verify` names them."""


def recover(location: str | os.PathLike[str]) -> Recovered:
    """Go on from the last state that the log's files prove. This removes no pack.

    A server's projects are recovered too, and the result has the totals.
    """
    backend = open_backend(location, _TIMEOUT)
    marker = read_marker(backend) or _write_marker(backend)
    while not marker.log:
        upgrade.upgrade(backend, marker, accept_damage=True)
        marker = read_marker(backend) or marker
    damaged = 0
    try:
        read_log(backend, marker)
    except BrokenLog:
        damaged = _restart_log(backend, marker)
    log = Log(backend, Opener(Packs(backend)), _TIMEOUT)
    damaged += log.change(_accept_losses)
    check_log(log)
    compaction.trim(log)
    compaction.write_spare(log)

    def count(records: Records) -> tuple[int, int, int, int]:
        runs = [(run.count, len(run.tags)) for run in every_run(records)]
        checkpoints, tags = sum(count for count, _ in runs), sum(tags for _, tags in runs)
        return len(runs), checkpoints, tags, len(records.keys("type/"))

    totals = [(*log.read(count), damaged, len(unexplained(log)))]
    for project in log.read(lambda records: [found for _, found in records.scan(_PROJECTS)]):
        if not project["removed"]:
            folder = project["name"] + f".{project['generation']}" * (project["generation"] > 1)
            totals.append(astuple(recover(f"{backend.location}/projects/{folder}")))
    return Recovered(*map(sum, zip(*totals, strict=True)))


def _write_marker(backend: Backend) -> Marker:
    keys, id = our_keys(backend, LOG), uuid.uuid4().hex
    used = {key.split("/")[1] for key in keys if number_in(key) > 1}
    if len(used) > 1:
        raise RepositoryError(
            f"{backend.location}/{LOG} has the logs of several vaults: {', '.join(sorted(used))}; "
            "move all but one of them away"
        )
    if not used and (old := upgrade.guess_format(backend)):
        marker = Marker(old, id)
    elif keys or any(our_keys(backend, folder) for folder in PACK_FOLDERS):
        logs = used or [key.split("/")[1] for key in keys] or [uuid.uuid4().hex]
        marker = Marker(FORMAT, id, min(logs))
    else:
        raise RepositoryError(f"there is no repository at {backend.location}")
    backend.add(MARKER, marker.encode())
    return read_marker(backend) or marker


def _restart_log(backend: Backend, marker: Marker) -> int:
    """Put a snapshot of the log's sound beginning after its end. Returns the files set aside."""
    state = State.without_entries(backend, marker, {}, Head())
    listed, spares = list_log(backend, marker.log), spare_keys(backend, marker.log)
    first = listed.snapshot or min(listed.numbers, default=1)
    last = max([first, *listed.numbers, *map(number_in, spares)])
    sound: list[Entry] = []
    for entry in read_entries(state, first, last):
        if entry is None or (entry.previous != sound[-1].hash if sound else entry.pieces is None):
            break
        sound.append(entry)
    state = state.after(sound)
    unused = [k for k in our_keys(backend, f"{LOG}/{marker.log}") if number_in(k) > state.number]
    unused += [key for key in spares if state.hash_of_entry(number_in(key)) != key[-16:]]
    for key in unused:
        with suppress(RepositoryError):
            name = f"{number_in(key):012}-{uuid.uuid4().hex[:8]}.entry"
            backend.add(f"{DAMAGED}/{name}", backend.get(key) or b"")
    entry = Entry.make(last + 1, "", state.head, {}, state.snapshot.write_changed(state.tail))
    backend.add(entry_key(marker.log, entry.number), 2 * entry.frame)
    backend.add(snapshot_key(marker.log, entry.number), entry.frame)
    backend.remove(spares)
    return len(unused) or int(not sound)


def _accept_losses(records: Records) -> int:
    lost = records.keys(LOST)
    for key in lost:
        records.put(LOST + key, None)
    return len(lost)
