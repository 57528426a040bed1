"""Entries: what one commit changed, and the files that hold copies of it.

No single file is needed. An entry's file has the entry twice, and then the entry before it. The
newest entry has no successor yet, so a spare copy of it is kept in another folder.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Self

from treevault_schemas.errors import Unreadable
from treevault_storage.backends import Backend
from treevault_storage.layout import LOG, SPARES, number_in, our_keys
from treevault_storage.log.frames import Frame, encode_frame, short_hash, sound_frames

Changes = Mapping[str, bytes | None]
"""The JSON text that each key gets, or None for a key that is removed."""


@dataclass
class Head:
    """The counters that every entry carries."""

    event: int = 0
    """The id of the newest event."""
    stored: int = 0
    """The bytes of all packs."""


class SnapshotPiece(NamedTuple):
    """One file of a snapshot, which holds the records from the key `first` to the next piece's."""

    first: str
    name: str
    size: int


@dataclass(frozen=True)
class Entry:
    number: int
    previous: str
    """The hash of the entry before."""
    head: Head
    changes: Changes
    pieces: list[SnapshotPiece] | None
    """Set in a snapshot entry, whose changes apply to these pieces and not to the entry before."""
    frame: bytes

    @classmethod
    def make(
        cls,
        number: int,
        previous: str,
        head: Head,
        changes: Changes,
        pieces: list[SnapshotPiece] | None,
    ) -> Self:
        # The nonce tells a writer's own entry from another writer's equal one.
        header = {"number": number, "previous": previous, "nonce": os.urandom(8).hex()}
        keys = sorted(changes)
        values = [changes[key] or b"null" for key in keys]
        frame = encode_frame(header | {"head": vars(head), "pieces": pieces}, keys, values)
        return cls(number, previous, head, changes, pieces, frame)

    @classmethod
    def decode(cls, frame: Frame) -> Self:
        header = frame.header
        values = (None if value == b"null" else value for value in frame.values)
        changes = dict(zip(frame.keys, values, strict=True))
        pieces = header["pieces"] and [SnapshotPiece(*piece) for piece in header["pieces"]]
        head = Head(**header["head"])
        return cls(header["number"], header["previous"], head, changes, pieces, frame.data)

    @property
    def hash(self) -> str:
        return short_hash(self.frame)


def entry_key(log: str, number: int) -> str:
    return f"{LOG}/{log}/{number:012}.entry"


def snapshot_key(log: str, number: int) -> str:
    """Name the copy of a snapshot entry which declares that earlier entries may be gone."""
    return f"{LOG}/{log}/{number:012}.snapshot"


def spare_key(log: str, number: int, hash: str) -> str:
    return f"{SPARES}/{log}/{number:012}-{hash}"


def spare_keys(backend: Backend, log: str) -> list[str]:
    return our_keys(backend, f"{SPARES}/{log}")


def read_entry(backend: Backend, log: str, number: int) -> Entry | None:
    """Read the entry from the first file that has a sound copy. Returns None if none has."""

    def keys() -> Iterator[str]:
        yield from (entry_key(log, number), entry_key(log, number + 1), snapshot_key(log, number))
        yield from (key for key in spare_keys(backend, log) if number_in(key) == number)

    for key in keys():
        with suppress(Unreadable):
            for frame in sound_frames(backend.get(key) or b""):
                if frame.header["number"] == number:
                    return Entry.decode(frame)
    return None
