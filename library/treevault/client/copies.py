"""Copies of the chunks that were last sent, from which the next save makes its patches.

A copy is kept only while it pays: while its chunk changes, and changes little. Of the other chunks
only a sample stays, which tells when a copy would pay again.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np

from treevault_schemas.chunks.chunk import Buffer, Piece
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
    """The copies by slot. One save uses them at a time, and no two of its threads share a slot."""

    def __init__(self) -> None:
        self._last: dict[str, _Last] = {}
        self._now: dict[str, _Last] = {}
        self._on_trust = 0

    def start(self) -> None:
        """Begin a save. What the one before did not use is dropped."""
        self._last, self._now, self._on_trust = self._now, {}, 0

    def patch(self, piece: Piece, base: str) -> bytes | None:
        """Make the piece's patch on the chunk with the hash `base`, if a copy of that is here."""
        last = self._last.get(piece.slot)
        if last and last.data and last.hash == base and _is_near(last, piece):
            return make_patch(last.data, piece.data, piece.width)
        return None

    def keep(self, piece: Piece, hash: str) -> None:
        last = self._last.pop(piece.slot, None)
        if last and last.hash == hash:
            last.idle += 1
            last.data = last.data if last.idle < _IDLE_SAVES else None
            self._now[piece.slot] = last
            return
        if last is None:
            self._on_trust += len(piece.data)
        pays = _is_near(last, piece) if last else self._on_trust <= _ON_TRUST
        data = _copy(piece.data, last.data if last else None) if pays else None
        self._now[piece.slot] = _Last(hash, sample_of(piece.data), data)


class CopiesByRun:
    """Runs that are saved by turns, such as a policy and its critic, each have their own copies."""

    def __init__(self) -> None:
        self._recent: deque[str] = deque(maxlen=_TURNS)
        self._copies: dict[str, Copies] = {}

    def for_save(self, run: str) -> Copies:
        if self._recent and run not in self._recent:
            # It takes over the last run's copies, so that a sweep never holds more than one tree.
            self._copies = {run: self._copies[self._recent[-1]]}
        self._recent.append(run)
        self._copies = {name: own for name, own in self._copies.items() if name in self._recent}
        return self._copies.setdefault(run, Copies())


def _is_near(last: _Last, piece: Piece) -> bool:
    return mostly_equal(last.sample, sample_of(piece.data), piece.width)


def _copy(data: Buffer, spare: memoryview | None) -> memoryview:
    """Copy the data, if possible into `spare`, which costs no page faults."""
    copy = np.frombuffer(spare, np.uint8) if spare else np.empty(len(data), np.uint8)
    copy[:] = np.frombuffer(data, np.uint8)
    return copy.data
