"""Making a repository usable again after its log or its marker was damaged beyond their copies."""

import os
import uuid
from dataclasses import astuple, dataclass
from functools import partial

from treevault_schemas.errors import RepositoryError
from treevault_storage.backends import Backend, open_backend
from treevault_storage.backends.parallel import ask_each
from treevault_storage.layout import (
    DAMAGED,
    FORMAT,
    LOG,
    MARKER,
    PACK_FOLDERS,
    SNAPSHOTS,
    SPARES,
    Marker,
    number_in,
    our_keys,
    read_marker,
)
from treevault_storage.log.commit import Log
from treevault_storage.log.entries import Entry, Head, entry_key, read_entry
from treevault_storage.log.reading import BrokenLog, read_log
from treevault_storage.log.records import Records
from treevault_storage.log.snapshots import PieceGone, Snapshot
from treevault_storage.log.state import State
from treevault_storage.maintenance import compaction
from treevault_storage.maintenance.log_check import LOST, check_log
from treevault_storage.maintenance.strays import unexplained
from treevault_storage.old_formats import upgrade
from treevault_storage.opening import Opener, checked_marker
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
    """The entries of the log that could not be used. Their changes are lost."""
    unexplained: int = 0
    """The packs that no entry explains. They are kept, and `verify` names them."""


def recover(location: str | os.PathLike[str]) -> Recovered:
    """Go on from the last state that the log's files prove. This removes no pack.

    A server's projects are recovered too, and the result has the totals.
    """
    backend = open_backend(location, _TIMEOUT)
    marker = checked_marker(backend) if read_marker(backend) else None
    marker = marker or _write_marker(backend)
    while not marker.log:
        upgrade.upgrade(backend, marker, accept_damage=True)
        marker = read_marker(backend) or marker
    damaged = 0
    try:
        snapshot = read_log(backend, marker).snapshot
        for piece in snapshot.pieces:
            snapshot.get(piece.first)
    except (BrokenLog, PieceGone):
        damaged = _restart_log(backend, marker)
    log = Log(backend, Opener(Packs(backend)), _TIMEOUT)
    damaged += log.change(_accept_losses)
    compaction.trim(log)
    check_log(log)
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
    keys, id = our_keys(backend, LOG) or our_keys(backend, SPARES), uuid.uuid4().hex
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


def _restart_log(backend: Backend, old: Marker) -> int:
    """Start a new log from what the old one proves. Returns the number of entries that are lost.

    Nothing of the old log is destroyed. Its files and its marker move to `damaged/<its name>/`.
    """
    files = [key for f in (LOG, SNAPSHOTS, SPARES) for key in our_keys(backend, f"{f}/{old.log}")]
    numbers = {number_in(key) for key in files if not key.startswith(SNAPSHOTS)}
    state, last = _proven_state(backend, old, numbers, set(files)), max(numbers, default=1)
    new = old._replace(log=uuid.uuid4().hex)
    pieces = state.snapshot.pieces
    copies = Snapshot(backend, new.log, 0, pieces)
    for piece in pieces:
        frame = next(filter(None, map(state.snapshot.read_file, state.snapshot.files(piece))), None)
        if frame is None:
            raise state.snapshot.gone(piece)
        for key in copies.files(piece):
            copies.write_file(key, frame.data)
    entry = Entry.make(last + 1, "", state.head, state.tail, pieces)
    backend.add(entry_key(new.log, entry.number), 2 * entry.frame)
    for key in (MARKER, *files):
        backend.add(f"{DAMAGED}/{old.log}/{key}", backend.get(key) or b"")
    backend.replace(MARKER, new.encode())
    backend.remove(files)
    return last - state.number


def _proven_state(backend: Backend, marker: Marker, numbers: set[int], files: set[str]) -> State:
    """Find the newest snapshot whose pieces exist, and apply the entries that follow from it."""
    empty = State.without_entries(backend, marker, {}, Head())
    wanted = sorted(numbers | {number - 1 for number in numbers})  # A file has two entries.
    entries = ask_each(partial(read_entry, backend, marker.log), wanted, backend.remote)
    snapshots = [entry for entry in entries.values() if entry and entry.pieces is not None]
    whole = [
        entry
        for entry in snapshots
        if all(files.intersection(empty.snapshot.files(piece)) for piece in entry.pieces or ())
    ]
    sound = (whole or snapshots)[-1:]
    while sound and (later := entries.get(sound[-1].number + 1)):
        if later.previous != sound[-1].hash:
            break
        sound.append(later)
    return empty.after(sound)


def _accept_losses(records: Records) -> int:
    lost = records.keys(LOST)
    for key in lost:
        records.put(LOST + key, None)
    return len(lost)
