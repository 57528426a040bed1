"""Snapshots: all records in key order, cut into pieces that are read only when they are needed.

A new snapshot shares the pieces in which nothing has changed. Each piece is stored twice.
"""

import uuid
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import attrgetter

from treevault_schemas.errors import RepositoryError, TreevaultError, Unreadable
from treevault_schemas.limits import KiB, MiB
from treevault_storage.backends import Backend
from treevault_storage.backends.parallel import ask_each
from treevault_storage.cache import Cache
from treevault_storage.layout import SNAPSHOTS
from treevault_storage.log.entries import Changes, SnapshotPiece
from treevault_storage.log.frames import Frame, encode_frame, sound_frames

PIECE_BYTES = 512 * KiB
_READ_AHEAD = 16
_RECORD_OVERHEAD = 100
_pieces: Cache[Frame] = Cache(
    128 * MiB, lambda frame: sum(map(len, frame.values)) + 2 * _RECORD_OVERHEAD * len(frame.keys)
)

Record = tuple[str, bytes]


class PieceGone(RepositoryError):
    """Neither copy of a piece can be read. Usually a newer snapshot has replaced it."""


class Snapshot:
    def __init__(
        self, backend: Backend, log: str, number: int, pieces: list[SnapshotPiece]
    ) -> None:
        self._backend, self._log = backend, log
        self.number, self.pieces = number, pieces
        self.size = 2 * sum(piece.size for piece in pieces)

    def get(self, key: str) -> bytes | None:
        if not self.pieces:
            return None
        _, keys, values, _ = self._read(self._place(key))
        at = bisect_left(keys, key)
        return values[at] if at < len(keys) and keys[at] == key else None

    def scan(self, start: str, end: str, reverse: bool) -> Iterator[Record]:
        """Yield the records from the key `start` up to, but without, the key `end`."""
        step = -1 if reverse else 1
        places = range(self._place(start), self._place(end) + 1)[::step] if self.pieces else ()
        for count, place in enumerate(places):
            if self._backend.remote and count % _READ_AHEAD == 2:  # This is a long scan.
                ask_each(self._read, places[count : count + _READ_AHEAD], remote=True)
            _, keys, values, _ = self._read(place)
            for at in range(bisect_left(keys, start), bisect_left(keys, end))[::step]:
                yield keys[at], values[at]

    def files(self, piece: SnapshotPiece) -> list[str]:
        return [f"{SNAPSHOTS}/{self._log}/{piece.name}.{copy}" for copy in "ab"]

    def read_file(self, key: str) -> Frame | None:
        """Read one copy of a piece. Returns None if it is gone, damaged or unreadable."""
        with suppress(Unreadable):
            for frame in sound_frames(self._backend.get(key) or b""):
                if frame.header["name"] in key:
                    return frame
        return None

    def gone(self, piece: SnapshotPiece) -> PieceGone:
        return PieceGone(
            f"both copies of {self._backend.location}/{self.files(piece)[0][:-2]} are gone, "
            "damaged or unreadable; restore one of them from a backup"
        )

    def write_changed(self, changes: Changes) -> list[SnapshotPiece]:
        """Write the pieces that these changes touch anew. Returns all pieces of the result."""
        pieces, files = [], dict[str, bytes]()
        for records in self._merged(changes):
            if isinstance(records, SnapshotPiece):
                pieces.append(records)
                continue
            # The number tells gc that no snapshot after the next one can come to name this piece.
            name, (keys, values) = (
                f"{self.number:012}-{uuid.uuid4().hex}",
                zip(*records, strict=True),
            )
            frame = encode_frame({"name": name}, keys, values)
            pieces.append(SnapshotPiece(keys[0], name, len(frame)))
            files |= dict.fromkeys(self.files(pieces[-1]), frame)
        try:
            ask_each(lambda key: self.write_file(key, files[key]), files, self._backend.remote)
        except BaseException:
            with suppress(TreevaultError):  # On a full disk, they would take the last free bytes.
                self._backend.remove(list(files))
            raise
        return pieces

    def write_file(self, key: str, frame: bytes) -> None:
        file = self._backend.create(key)
        try:
            file.write(frame)
            file.finish()
        except BaseException:
            file.abort()
            raise

    def _merged(self, changes: Changes) -> Iterator[SnapshotPiece | list[Record]]:
        """Yield in order each piece that stays as it is, and the records of each new one."""
        touched: dict[int, dict[str, bytes | None]] = {}
        for key, value in changes.items():
            touched.setdefault(self._place(key), {})[key] = value
        records: list[Record] = []
        for place in range(len(self.pieces) or 1):
            if self.pieces and not records and place not in touched:
                yield self.pieces[place]
                continue
            _, keys, values, _ = self._read(place) if self.pieces else Frame({}, [], [], b"")
            merged = dict(zip(keys, values, strict=True)) | touched.get(place, {})
            records += ((key, value) for key, value in sorted(merged.items()) if value)
            if _size(records) > PIECE_BYTES // 8:  # A smaller rest joins the next piece.
                yield from _cut(records)
                records = []
        yield from _cut(records)

    def _place(self, key: str) -> int:
        return max(0, bisect_right(self.pieces, key, key=attrgetter("first")) - 1)

    def _read(self, place: int) -> Frame:
        piece = self.pieces[place]
        if frame := _pieces.get(piece.name):
            return frame
        for key in self.files(piece):
            if frame := self.read_file(key):
                return _pieces.put(piece.name, frame._replace(data=b""))
        raise self.gone(piece)


def _size(records: Sequence[Record]) -> int:
    return sum(len(value) for _, value in records) + _RECORD_OVERHEAD * len(records)


def _cut(records: list[Record]) -> Iterator[list[Record]]:
    """Halve the records until each part fits a piece."""
    if len(records) > 1 and _size(records) > PIECE_BYTES:
        yield from _cut(records[: len(records) // 2])
        yield from _cut(records[len(records) // 2 :])
    elif records:
        yield records
