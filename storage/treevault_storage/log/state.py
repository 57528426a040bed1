"""The repository's records after one entry: a snapshot, and what has changed since."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from heapq import merge
from operator import itemgetter
from typing import Self

from treevault_storage.backends import Backend
from treevault_storage.layout import Marker
from treevault_storage.log.entries import Changes, Entry, Head
from treevault_storage.log.snapshots import Record, Snapshot

REMEMBERED_COMMITS = 20_000
"""The records hold the hashes of this many entries, so that a writer who was stalled can still
learn whether its entry counted after the entry's file is gone."""
_FEW = 64

Scan = Iterator[tuple[str, bytes | None]]


@dataclass(frozen=True)
class State:
    """A state never changes, so threads share it without a lock.

    A repository that has no log yet, or has one of an old format, has a marker without a `log`.
    """

    backend: Backend
    marker: Marker
    snapshot: Snapshot
    last: Entry | None = None
    head: Head = field(default_factory=Head)
    tail: Changes = field(default_factory=dict)
    """The changes since the snapshot."""
    tail_keys: list[str] = field(default_factory=list)
    """The keys of `tail`, in order."""
    tail_files: int = 0
    """The bytes of the entries' files since the snapshot."""
    tail_memory: int = 0

    @classmethod
    def without_entries(
        cls, backend: Backend, marker: Marker, records: Changes, head: Head
    ) -> Self:
        snapshot = Snapshot(backend, marker.log, 0, [])
        return cls(backend, marker, snapshot, None, head, records, sorted(records))

    @property
    def number(self) -> int:
        return self.last.number if self.last else 0

    @property
    def hash(self) -> str:
        return self.last.hash if self.last else ""

    @property
    def log_bytes(self) -> int:
        return self.snapshot.size + self.tail_files

    def get(self, key: str) -> bytes | None:
        return self.tail[key] if key in self.tail else self.snapshot.get(key)

    def scan(self, start: str, end: str, reverse: bool, newer: Scan) -> Iterator[Record]:
        """Yield the records from `start` up to, but without, `end`, with `newer` ones applied."""
        tail = scan_sorted(self.tail_keys, self.tail, start, end, reverse)
        newest_first: list[Scan] = [newer, tail, self.snapshot.scan(start, end, reverse)]
        last = None
        for key, value in merge(*newest_first, key=itemgetter(0), reverse=reverse):
            if key != last and value:
                yield key, value
            last = key

    def hash_of_entry(self, number: int) -> str | None:
        """Return the hash of the entry with this number, or None if that is not remembered."""
        found = self.get(_commit_key(number))
        return found[1:-1].decode() if found else None

    def after(self, entries: Sequence[Entry]) -> "State":
        """Return the state that these entries lead to."""
        snapshot, tail, keys, last = self.snapshot, dict(self.tail), self.tail_keys, self.last
        files, memory, new = self.tail_files, self.tail_memory, list[str]()
        for entry in entries:
            if entry.pieces is not None:
                snapshot = Snapshot(self.backend, self.marker.log, entry.number, entry.pieces)
                tail, keys, new, files, memory = {}, [], [], 0, 0
            changes = {**entry.changes, _commit_key(entry.number): b'"%s"' % entry.hash.encode()}
            if entry.number > REMEMBERED_COMMITS:
                changes[_commit_key(entry.number - REMEMBERED_COMMITS)] = None
            new += (key for key in changes if key not in tail)
            tail |= changes
            files += 3 * len(entry.frame)
            memory += sum(map(len, filter(None, changes.values())))
            last = entry
        head, keys = last.head if last else self.head, with_keys(keys, new)
        return State(self.backend, self.marker, snapshot, last, head, tail, keys, files, memory)


def with_keys(keys: list[str], new: list[str]) -> list[str]:
    """Return a sorted list of the sorted `keys` and the `new` ones."""
    if len(new) > _FEW:
        return sorted(keys + new)
    keys = keys.copy()
    for key in new:
        insort(keys, key)
    return keys


def scan_sorted(keys: list[str], values: Changes, start: str, end: str, reverse: bool) -> Scan:
    places = range(bisect_left(keys, start), bisect_left(keys, end))
    return ((keys[at], values[keys[at]]) for at in (reversed(places) if reverse else places))


def _commit_key(number: int) -> str:
    return f"commit/{number:012}"
