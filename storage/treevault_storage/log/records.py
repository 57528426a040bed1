"""A sorted map from keys to JSON in which damage cannot go unseen.

A row's `seal` is the checksum of its key and value, so a wrong value is noticed. Its `link` is the
checksum of its key and the `next` key, so a missing row is noticed too: a key is absent only if a
sound row skips it, and a scan has to follow the links without a gap. The first row, the head, holds
the sum of all checksums, which an audit compares, so that a mix of old and new pages is noticed.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple
from zlib import crc32

from sqlalchemy import BigInteger, LargeBinary, bindparam, case, func, select

from treevault_schemas.manifest.content import dumps
from treevault_schemas.tree.scalars import Json
from treevault_storage.catalog.tables import records as _table
from treevault_storage.catalog.transactions import Transaction
from treevault_storage.catalog.unsound import UnsoundCatalog
from treevault_storage.clock import now

_HEAD, _END = b"", b"\xff"
_PAGE = 1000
_LARGE = 16_384
"""A scan fetches a value above this size by itself, so that a page takes little memory."""
_C = _table.c
_SPACE = _C.space == bindparam("_space", "")
_KEY = bindparam("_key", b"", LargeBinary)
_SELECT = select(_C.key, _C.next, _C.link, _C.seal).where(_SPACE)
_BEFORE = _SELECT.where(_C.key < _KEY).order_by(_C.key.desc()).limit(1)
_AT_OR_BEFORE = (
    _SELECT.add_columns(case((_C.key == _KEY, _C.value)))
    .where(_C.key <= _KEY)
    .order_by(_C.key.desc())
    .limit(1)
)
_FROM = (
    _SELECT.add_columns(case((func.length(_C.value) <= _LARGE, _C.value)))
    .where(_C.key >= _KEY, _C.key < bindparam("_end", b""))
    .order_by(_C.key)
    .limit(bindparam("_limit", 0))
)
_INSERT = _table.insert().values(
    space=bindparam("_space", ""),
    key=_KEY,
    **{name: bindparam(f"_{name}", None) for name in ("next", "link", "seal", "value")},
)
_UPDATE = _table.update().where(_SPACE, _C.key == _KEY)
_SET_VALUE = _UPDATE.values(seal=bindparam("_seal", 0, BigInteger), value=bindparam("_value", b""))
_SET_NEXT = _UPDATE.values(link=bindparam("_link", 0, BigInteger), next=bindparam("_next", b""))
_DELETE = _table.delete().where(_SPACE, _C.key == _KEY)
_CLEAR = _table.delete().where(_SPACE)
_SUM = select(func.sum(_C.link + _C.seal)).where(_SPACE, _C.key > _KEY)
_ANY = select(_C.key).where(_SPACE).limit(1)


@dataclass
class Head:
    """The catalog's first row."""

    repository: str
    location: str
    marker: str
    """Tells the marker's file from a copy of it."""
    total: int = 0
    """The sum of the other rows' checksums."""
    rows: int = 0
    number: int = 0
    """The log's last entry, which has the hash `seal`."""
    seal: str = ""
    flushed: int = 0
    """The last entry that is known to be in a file."""
    snapshot: int = 0
    event: int = 0
    stored: int = 0
    """The bytes of all packs."""
    strays: int = 0
    """Rises whenever gc has removed files that the catalog did not know."""


class _Row(NamedTuple):
    key: bytes
    next: bytes
    link: int
    seal: int
    value: bytes | None = None


class Records:
    """One transaction's view. Changes reach the database at `write`, or before a scan."""

    def __init__(self, tx: Transaction, name: str) -> None:
        self.tx, self._name = tx, name
        self._rows: dict[bytes, _Row] = {}
        self._gaps: dict[bytes, _Row] = {}
        """This maps each key that was found absent to the row before it."""
        self._last_gap = _Row(_END, _END, 0, 0)
        self._pending: dict[bytes, bytes | None] = {}
        self.changes: dict[bytes, bytes | None] = {}
        """This has every key that was put or removed, with its last value."""
        self.head = Head(**json.loads(self._raw(_HEAD) or b""))

    @staticmethod
    def exist(tx: Transaction) -> bool:
        return bool(tx.rows(_ANY))

    @staticmethod
    def clear(tx: Transaction, head: Head | None) -> None:
        """Remove every row, and start again with this head, if one is given."""
        tx.run(_CLEAR)
        if head:
            tx.run(_INSERT, [_new_row(_HEAD, _END, dumps(vars(head)))])

    def now(self) -> int:
        """Return the store's time in microseconds. Every age is measured on this clock."""
        return now()

    def get(self, key: str) -> Json:
        """Give the value, or None if the key is absent."""
        value = self.get_text(key)
        return value and json.loads(value)

    def get_text(self, key: str) -> bytes | None:
        return self._raw(key.encode())

    def put(self, key: str, value: Json) -> None:
        """Set the key's value. None removes the key."""
        self.put_text(key, None if value is None else dumps(value))

    def put_text(self, key: str, value: bytes | None) -> None:
        self._pending[key.encode()] = self.changes[key.encode()] = value

    def scan(
        self, prefix: str, after: str = "", limit: int | None = None
    ) -> Iterator[tuple[str, Json]]:
        """Yield the rest of each key that has the prefix, with its value, from after `after`."""
        return ((key, json.loads(value)) for key, value in self.scan_text(prefix, after, limit))

    def scan_text(
        self, prefix: str, after: str = "", limit: int | None = None
    ) -> Iterator[tuple[str, bytes]]:
        self._apply()
        start, end = (prefix + after).encode(), prefix.encode() + _END
        key = self._floor(start + b"\0" if after or not start else start, before=True).next
        while key < end and limit != 0:
            count = min(_PAGE, limit or _PAGE)
            rows = self.tx.rows(_FROM, _key=key, _end=end, _limit=count)
            if not rows:
                raise self._damaged()
            for found, next, link, seal, value in rows:
                if value is None:
                    value = self._floor(key).value
                if found != key or not (_holds(link, key, next) and _holds(seal, key, value)):
                    raise self._damaged()
                yield key.decode()[len(prefix) :], value
                key = next
            limit = limit and limit - len(rows)

    def keys(self, prefix: str) -> list[str]:
        return [key for key, _ in self.scan_text(prefix)]

    def write(self) -> None:
        self._apply()
        value = dumps(vars(self.head))
        if value != self._raw(_HEAD):
            self.tx.run(_SET_VALUE, [_value_row(_HEAD, value)])

    def audit(self) -> None:
        """Raise unless all rows belong to one state of the catalog."""
        self._apply()
        if (self.tx.rows(_SUM, _key=_HEAD)[0][0] or 0) != self.head.total:
            raise self._damaged()

    def _raw(self, key: bytes) -> bytes | None:
        if key in self._pending:
            return self._pending[key]
        row = self._row(key)
        return row.value if row else None

    def _row(self, key: bytes) -> _Row | None:
        if key not in self._rows and key not in self._gaps:
            gap = self._last_gap
            row = gap if gap.key < key < gap.next else self._floor(key)
            if row.key != key:
                self._gaps[key] = self._last_gap = row
            elif _holds(row.seal, key, row.value):
                self._rows[key] = row
            else:
                raise self._damaged()
        return self._rows.get(key)

    def _floor(self, key: bytes, before: bool = False) -> _Row:
        """Find the last row before the key, or else at it, and check that none lies between."""
        for found in self.tx.rows(_BEFORE if before else _AT_OR_BEFORE, _key=key):
            row = _Row(*found)
            if _holds(row.link, row.key, row.next) and (
                row.key < key <= row.next if before else row.key <= key < row.next
            ):
                return row
        raise self._damaged()

    def _apply(self) -> None:
        if not self._pending:
            return
        changes = sorted(self._pending.items())
        old = {key: row for key, _ in changes if (row := self._row(key))}
        updates = [_value_row(key, value) for key, value in changes if value and key in old]
        self.tx.run(_SET_VALUE, updates)
        self.head.total += sum(row["_seal"] - old[row["_key"]].seal for row in updates)
        new = [(key, value) for key, value in changes if value and key not in old]
        self._insert(new)
        # An insertion may have changed what follows a row that goes.
        gone = [key for key, value in changes if value is None and key in old]
        relinked = {self._gaps[key].key for key, _ in new}
        self._remove([self._floor(key) if key in relinked else old[key] for key in gone])
        self._pending, self._gaps, self._last_gap = {}, {}, _Row(_END, _END, 0, 0)
        self._rows = {_HEAD: self._rows[_HEAD]}

    def _remove(self, rows: list[_Row]) -> None:
        first = None
        for row, following in zip(rows, [*rows[1:], None], strict=False):
            first = first or row
            if following is None or following.key != row.next:
                self._relink(self._floor(first.key, before=True), row.next)
                first = None
        self.tx.run(_DELETE, [{"_key": row.key} for row in rows])
        self._count(-1, ((row.link, row.seal) for row in rows))

    def _insert(self, items: list[tuple[bytes, bytes]]) -> None:
        rows, gap_end = [], _HEAD
        for (key, value), (following, _) in zip(items, [*items[1:], (_END, b"")], strict=False):
            if key > gap_end:
                self._relink(before := self._gaps[key], key)
                gap_end = before.next
            rows.append(_new_row(key, min(following, gap_end), value))
        self.tx.run(_INSERT, rows)
        self._count(1, ((row["_link"], row["_seal"]) for row in rows))

    def _relink(self, row: _Row, next: bytes) -> None:
        link = _checksum(row.key, next)
        self.tx.run(_SET_NEXT, [{"_key": row.key, "_next": next, "_link": link}])
        if row.key != _HEAD:
            self.head.total += link - row.link

    def _count(self, sign: int, checksums: Iterable[tuple[int, int]]) -> None:
        for link, seal in checksums:
            self.head.total += sign * (link + seal)
            self.head.rows += sign

    def _damaged(self) -> UnsoundCatalog:
        return UnsoundCatalog.because(self._name, "is damaged (its checksums do not hold)")


def _checksum(key: bytes, data: bytes) -> int:
    return crc32(data, crc32(key, len(key)))


def _holds(checksum: object, key: object, data: object) -> bool:
    return type(key) is bytes and type(data) is bytes and checksum == _checksum(key, data)


def _value_row(key: bytes, value: bytes) -> dict[str, Json]:
    return {"_key": key, "_seal": _checksum(key, value), "_value": value}


def _new_row(key: bytes, next: bytes, value: bytes) -> dict[str, Json]:
    return {"_next": next, "_link": _checksum(key, next), **_value_row(key, value)}
