"""The board: the key-value store that a job was started with, used to pass messages between ranks.

A network of our own would have to be set up on every cluster, and would break with its first
timeout. Every job has the store, and it works beside the training step's collectives.
"""

import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, TypeVar

import zstandard

from treevault_schemas.errors import Unavailable

T = TypeVar("T")

_PIECE_BYTES = 2 << 20
"""The stores limit the size of a value."""


class Board(Protocol):
    """A key-value store whose methods wait for no process, and raise Unavailable if it is gone."""

    def put(self, key: str, value: bytes) -> None: ...

    def put_new(self, key: str, value: bytes) -> bytes:
        """Set the key unless it is set, and return the value that it has then."""

    def get(self, key: str) -> bytes:
        """Return the key's value, which is empty if it has none."""

    def delete(self, key: str) -> None: ...


class Job:
    """This process's place in a group of processes, for as long as their runtime is up."""

    def __init__(self, board: Board, rank: int, size: int) -> None:
        self.board, self.rank, self.size = board, rank, size
        self.turns = {"save": threading.Lock(), "load": threading.Lock()}
        """Each is held from a collective call to its end, so that all ranks keep one order."""
        self.out_of_step = False
        """True if the ranks failed to meet at the last save, so that some may be a save ahead."""
        self.next_claims: Counter[str] = Counter()
        """For each series of claims, the number of the first that this rank has not passed."""
        self.lone_saves: Counter[str] = Counter()
        """For each run, how many checkpoints this rank has committed without the others."""
        self.life = uuid.uuid4().hex
        """Tells this process from the one that had its rank before the job was restarted."""
        with suppress(Unavailable):  # Whatever needs the board will report that it is gone.
            board.put(f"life/{rank}", self.life.encode())

    def send(self, key: str, message: bytes) -> None:
        """Leave a message of any size. It appears whole."""
        message = zstandard.compress(message, 1)
        pieces = [message[at : at + _PIECE_BYTES] for at in range(0, len(message), _PIECE_BYTES)]
        for number, piece in enumerate(pieces[1:], 1):
            self.board.put(f"{key}+{number}", piece)
        self.board.put(key, b"%d " % len(pieces) + message[:_PIECE_BYTES])

    def receive(self, key: str, *, remove: bool = False) -> bytes | None:
        """Return the message under this key, or None if it is not there yet."""
        count, found, first = self.board.get(key).partition(b" ")
        if not found:
            return None
        others = [f"{key}+{number}" for number in range(1, int(count))]
        message = b"".join([first, *map(self.board.get, others)])
        for piece in [key, *others] if remove else []:
            self.board.delete(piece)
        return zstandard.decompress(message)

    def poll(self, look: Callable[[], T | None], deadline: float) -> T | None:
        """Return what `look` gives as soon as that is not None, or None at the deadline.

        Waiting inside the store would hold its connection, which the job itself needs.
        """
        begun = time.monotonic()
        while (found := look()) is None and (now := time.monotonic()) < deadline:
            time.sleep(min(0.5, self.size / 10_000 + (now - begun) / 50))
        return found
