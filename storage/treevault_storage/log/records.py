"""What a call sees of the repository: a sorted map from keys to JSON, with the call's changes."""

import json
from collections.abc import Callable, Iterator
from copy import copy
from itertools import islice

from treevault_schemas.manifest.content import dumps
from treevault_schemas.tree.scalars import Json
from treevault_storage import clock
from treevault_storage.log.entries import SnapshotPiece
from treevault_storage.log.state import State, scan_sorted, with_keys

_END = "\U0010ffff"


class Records:
    """One state of the records. What is put here becomes the next entry of the log."""

    def __init__(self, state: State, now: Callable[[], int] = clock.now) -> None:
        self.state, self.head = state, copy(state.head)
        self.now = now
        """Returns the store's time in microseconds. Every age is measured on this clock."""
        self.changes: dict[str, bytes | None] = {}
        self._sorted: list[str] = []
        """The keys of `changes` as of the last scan."""
        self.pieces: list[SnapshotPiece] | None = None
        """Set to make the entry a snapshot entry."""

    @property
    def next_number(self) -> int:
        """The number of the entry that the changes will be in."""
        return self.state.number + 1

    def branch(self) -> "Records":
        """Return a copy, whose further changes can be dropped."""
        other = copy(self)
        other.head, other.changes = copy(self.head), dict(self.changes)
        return other

    def get(self, key: str) -> Json:
        """Return the value, or None if the key is absent."""
        value = self.get_text(key)
        return value and json.loads(value.decode())

    def get_text(self, key: str) -> bytes | None:
        return self.changes[key] if key in self.changes else self.state.get(key)

    def put(self, key: str, value: Json) -> None:
        """Set the key's value. None removes the key."""
        self.changes[key] = None if value is None else dumps(value)

    def scan(
        self, prefix: str, after: str = "", limit: int | None = None, *, reverse: bool = False
    ) -> Iterator[tuple[str, Json]]:
        """Yield the rest of each key that has the prefix, with its value.

        The scan starts beyond the key `prefix + after`, in its own direction.
        """
        found = self.scan_text(prefix, after, limit, reverse=reverse)
        return ((key, json.loads(value.decode())) for key, value in found)

    def scan_text(
        self, prefix: str, after: str = "", limit: int | None = None, *, reverse: bool = False
    ) -> Iterator[tuple[str, bytes]]:
        start = prefix + after + "\0" if after and not reverse else prefix
        end = prefix + (after if after and reverse else _END)
        if count := len(self.changes) - len(self._sorted):
            self._sorted = with_keys(self._sorted, list(islice(reversed(self.changes), count)))
        newer = scan_sorted(self._sorted, self.changes, start, end, reverse)
        found = islice(self.state.scan(start, end, reverse, newer), limit)
        return ((key[len(prefix) :], value) for key, value in found)

    def keys(self, prefix: str, limit: int | None = None) -> list[str]:
        return [key for key, _ in self.scan_text(prefix, limit=limit)]
