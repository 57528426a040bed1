"""Checking the log's own files, and mending those that have a sound copy."""

from contextlib import suppress

from treevault_schemas.errors import TreevaultError, Unreadable
from treevault_storage.layout import DAMAGED, LOG, is_ours, our_keys
from treevault_storage.log.commit import Log
from treevault_storage.log.entries import entry_key, snapshot_key
from treevault_storage.log.frames import sound_frames
from treevault_storage.log.reading import read_log
from treevault_storage.log.snapshots import Snapshot
from treevault_storage.log.state import State
from treevault_storage.maintenance import compaction
from treevault_storage.maintenance.strays import unexplained

LOST = "lost/"
"""Marks a file of an old format that could not be read when the repository was upgraded."""
_NAMED = 10


def check_log(log: Log) -> list[str]:
    """Return the faults of the repository as a whole."""
    state, backend = log.refresh(), log.backend
    problems = [
        f"{key} was damaged, and what it said is lost; run `treevault recover` to accept that"
        for key in log.read(lambda records: records.keys(LOST))
    ]
    if not state.marker.log:
        return problems
    problems += _mend(log, read_log(backend, state.marker))
    if copies := [key for key in backend.keys(f"{LOG}/{state.marker.log}") if _is_copy(key)]:
        problems.append(
            f"{_some(copies)} came from another copy of the vault, whose changes this one lacks; "
            "open that copy on its own and `copy` its checkpoints here, then remove these files"
        )
    if strays := unexplained(log):
        problems.append(
            f"no entry of the log explains {_some(strays)}. The log may have lost its end, or the "
            f"files of two copies were mixed. gc keeps these packs: put the log's files back, "
            "or remove them to give them up"
        )
    if set_aside := our_keys(backend, DAMAGED):
        problems.append(
            f"a recovery replaced a broken log, and moved {len(set_aside)} files to {DAMAGED}/; "
            "remove that folder once you have accepted the result"
        )
    return problems


def _mend(log: Log, state: State) -> list[str]:
    faulty = _faulty_entries(state)
    try:
        for piece in state.snapshot.pieces:
            _mend_piece(log, state.snapshot, state.snapshot.files(piece), faulty)
        if faulty and log.refresh().snapshot.number == state.snapshot.number:
            compaction.snapshot(log)
    except TreevaultError as error:
        if log.refresh().snapshot.number == state.snapshot.number:
            what = _some(faulty) if faulty else "a file of the log"
            return [f"{what} is gone or damaged, and could not be written again: {error}"]
    return []


def _faulty_entries(state: State) -> list[str]:
    def is_sound(key: str) -> bool:
        with suppress(Unreadable):
            data = state.backend.get(key) or b""
            frames = [frame.data for frame in sound_frames(data)]
            return len(frames) >= 1 + key.endswith(".entry") and b"".join(frames) == data
        return False

    name, first = state.marker.log, state.snapshot.number
    keys = [entry_key(name, number) for number in range(first, state.number + 1)]
    return [key for key in (snapshot_key(name, first), *keys) if not is_sound(key)]


def _mend_piece(log: Log, snapshot: Snapshot, files: list[str], faulty: list[str]) -> None:
    copies = {key: snapshot.read_file(key) for key in files}
    sound = next(filter(None, copies.values()), None)
    for key in (key for key, frame in copies.items() if frame is None):
        faulty.append(key)
        if sound is None:
            raise Unreadable(f"neither copy of {key[:-2]} is sound; restore one from a backup")
        log.backend.remove([key])
        log.backend.add(key, sound.data)


def _is_copy(key: str) -> bool:
    """Tell whether a file in the log's folder is what a sync tool makes of a clash of names."""
    return not is_ours(key) and key.rpartition("/")[2][:12].isdigit()


def _some(keys: list[str]) -> str:
    more = f" and {len(keys) - _NAMED:,} more" if len(keys) > _NAMED else ""
    return ", ".join(keys[:_NAMED]) + more
