"""What a location holds before it has a log of today's format: nothing, or an old format.

Either can be read, and that changes no file. The first change makes or upgrades the repository.
"""

import uuid
from typing import TYPE_CHECKING

from treevault_schemas.errors import RepositoryError, StorageFull, Unavailable
from treevault_storage.backends import Backend
from treevault_storage.layout import (
    FORMAT,
    LOG,
    MARKER,
    PACK_FOLDERS,
    Marker,
    number_in,
    our_keys,
    read_marker,
)
from treevault_storage.log.creation import create_log, discard_log
from treevault_storage.log.entries import Head
from treevault_storage.log.reading import BrokenLog, read_log
from treevault_storage.log.records import Records
from treevault_storage.log.state import State
from treevault_storage.maintenance.log_check import LOST
from treevault_storage.packs.reader import Packs

if TYPE_CHECKING:
    from treevault_storage.old_formats.upgrade import OldVersion

_ATTEMPTS = 10


class Opener:
    """See `Origin`."""

    def __init__(self, packs: Packs) -> None:
        self._packs, self._backend = packs, packs.backend
        self._old: tuple[OldVersion, State] | None = None

    def find(self) -> State:
        backend = self._backend
        for _ in range(_ATTEMPTS):
            marker = checked_marker(backend)
            if marker is None:
                return State.without_entries(backend, Marker(FORMAT, ""), {}, Head())
            if marker.log:
                self._old = None
                return read_log(backend, marker)
            if state := self._read_old(marker):
                return state
        raise _keeps_changing(backend)

    def _read_old(self, marker: Marker) -> State | None:
        """Read an old format. Returns None if files that were listed went while they were read."""
        from treevault_storage.old_formats import upgrade

        backend = self._backend
        version = upgrade.OldVersion.of(backend, marker)
        if self._old and self._old[0] == version:
            return self._old[1]
        try:
            state = upgrade.read(backend, version)
        except BrokenLog:
            if upgrade.OldVersion.of(backend, marker) == version and read_marker(backend) == marker:
                raise
            return None
        lacks_files = bool(Records(state).keys(LOST, 1))
        if read_marker(backend) != marker or (
            lacks_files and upgrade.OldVersion.of(backend, marker) != version
        ):
            return None
        self._old, self._packs.backend = (version, state), state.backend
        return state

    def start_log(self) -> State:
        backend = self._backend
        for _ in range(_ATTEMPTS):
            marker = checked_marker(backend)
            if marker is None:
                create_repository(backend)
            elif marker.log:
                backend.sync("")  # The process that wrote the marker may have died too soon.
                return read_log(backend, marker)
            else:
                from treevault_storage.old_formats import upgrade

                try:
                    upgrade.upgrade(backend, marker)
                except StorageFull as error:
                    raise StorageFull(
                        f"{backend.location} has format {marker.format}, and its first change "
                        f"needs room for the upgrade ({error.__cause__}); free a few MB, or "
                        "delete checkpoints with the release that wrote it"
                    ) from error
                except BrokenLog:
                    if read_marker(backend) == marker:
                        raise
        raise _keeps_changing(backend)


def _keeps_changing(backend: Backend) -> Unavailable:
    return Unavailable(
        f"{backend.location} has an old format and keeps changing; stop the processes that use it "
        "with an earlier release"
    )


def create_repository(backend: Backend) -> None:
    """Make an empty repository, unless another process is quicker."""
    backend.make_root()
    marker = Marker(FORMAT, uuid.uuid4().hex, create_log(backend, {}, Head()))
    if not backend.add(MARKER, marker.encode()) and read_marker(backend) not in (marker, None):
        discard_log(backend, marker.log)


def checked_marker(backend: Backend) -> Marker | None:
    """Read the marker, and raise if the other files say that it is missing or out of date."""
    marker = read_marker(backend) or _check_free(backend)
    if marker and not marker.log and _has_used_log(backend) and read_marker(backend) == marker:
        raise RepositoryError(
            f"{backend.location} was upgraded and changed, and then an older copy was put over it; "
            f"move its {MARKER} away and run `treevault recover` to go on with the newer one"
        )
    return marker


def _has_used_log(backend: Backend) -> bool:
    """A log's first entry is written before the marker, so it does not count."""
    return any(number_in(key) > 1 for key in our_keys(backend, LOG))


def _check_free(backend: Backend) -> Marker | None:
    """Raise unless a repository may be made here. Returns the marker of one that just was."""
    from treevault_storage.old_formats.upgrade import guess_format

    has_packs = any(our_keys(backend, folder) for folder in PACK_FOLDERS)
    if not (has_packs or _has_used_log(backend) or guess_format(backend)):
        return None
    if marker := read_marker(backend):
        return marker
    raise RepositoryError(
        f"{backend.location} holds files named like a repository's, but no {MARKER}; "
        "if it is one, run `treevault recover`, and otherwise choose another place"
    )
