"""Copies of the chunks that were last sent, from which the next save makes its patches.

A copy is kept only while it pays: while its chunk changes, and changes little. Of the other chunks
only a sample stays, which tells when a copy would pay again.
"""

import threading
from collections import deque
from dataclasses import dataclass

import numpy as np

from treevault_schemas.chunks.chunk import Piece, chunk_hash
from treevault_schemas.chunks.encodings import make_patch, mostly_equal, sample_of
from treevault_schemas.limits import GiB

_ON_TRUST = 2 * GiB
"""The most bytes that are copied at a first save, before anything says that this will pay."""
_IDLE_SAVES = 3
"""A chunk that stays the same for this many saves is taken to be frozen."""
_TURNS = 4
"""A run's copies are dropped once it has had none of this many last saves."""


@dataclass(slots=True)
class _Last:
    hash: str
    sample: bytes
    data: memoryview | None
    idle: int = 0


class Copies:
    """One save's copies, by slot. It takes those of the run's last save, and leaves its own.

    No two threads of a save share a slot, and a save never again touches a copy that it has left.
    """

    def __init__(self, runs: "CopiesByRun", run: str) -> None:
        self._runs, self._run = runs, run
        self._now: dict[str, _Last] = {}
        self._taken: dict[str, _Last] | None = None
        self._on_trust = 0

    @property
    def _last(self) -> dict[str, _Last]:
        """The last save's copies. They are taken late, so that a small save leaves them alone."""
        with self._runs.lock:
            if self._taken is None:
                self._taken = self._runs.hand_over(self._run, self)
            return self._taken

    def is_near(self, piece: Piece) -> bool:
        """Tell whether the piece is much like the last save's chunk in its slot."""
        last = self._last.get(piece.slot) if piece.slot else None
        return last is not None and _is_near(last, piece)

    def patch(self, piece: Piece, base: str) -> bytes | None:
        """Make the piece's patch on the chunk with the hash `base`, if a copy of that is here."""
        last = self._last.get(piece.slot)
        if not (last and last.data and last.hash == base and _is_near(last, piece)):
            return None
        data = _copy(piece, None) if piece.volatile else piece.data
        return make_patch(last.data, data, piece.width) if data else None

    def keep(self, piece: Piece) -> None:
        last = self._last.pop(piece.slot, None)
        if last and last.hash == piece.hash:
            last.idle += 1
            last.data = last.data if last.idle < _IDLE_SAVES else None
            self._now[piece.slot] = last
            return
        if last:
            pays = _is_near(last, piece)
        else:
            # A save straight from the program's arrays uses no memory until a copy is seen to pay.
            self._on_trust += len(piece.data)
            pays = self._on_trust <= _ON_TRUST and not piece.volatile
        data = _copy(piece, last.data if last else None) if pays else None
        self._now[piece.slot] = _Last(piece.hash, sample_of(piece.data), data)


class CopiesByRun:
    """Runs that are saved by turns, such as a policy and its critic, each have their own copies."""

    def __init__(self) -> None:
        self._recent: deque[str] = deque(maxlen=_TURNS)
        self._copies: dict[str, Copies] = {}
        self.lock = threading.Lock()

    def for_save(self, run: str) -> Copies:
        return Copies(self, run)

    def hand_over(self, run: str, new: Copies) -> dict[str, _Last]:
        """Give the run's copies, and keep `new` in their place."""
        if self._recent and run not in self._recent:
            # A new run takes the last run's copies, so a sweep never holds more than one tree.
            self._copies = {run: self._copies[self._recent[-1]]}
        self._recent.append(run)
        self._copies = {name: own for name, own in self._copies.items() if name in self._recent}
        last, self._copies[run] = self._copies.get(run), new
        return last._now if last else {}


def _is_near(last: _Last, piece: Piece) -> bool:
    return mostly_equal(last.sample, sample_of(piece.data), piece.width)


def _copy(piece: Piece, spare: memoryview | None) -> memoryview | None:
    """Copy the piece, if possible into `spare`, which costs no page faults.

    Returns None if the program has changed the piece since it was hashed. The server cannot check a
    patch, so a patch made from other bytes would spoil the checkpoint.
    """
    copy = np.frombuffer(spare, np.uint8) if spare else np.empty(len(piece.data), np.uint8)
    copy[:] = np.frombuffer(piece.data, np.uint8)
    return None if piece.volatile and chunk_hash(copy.data) != piece.hash else copy.data
