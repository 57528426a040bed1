"""Hints at where equal data lies: just enough hashes to find it, and none that has to be right.

A save's first chunks each have a hint. The others are found through a sample, since one hit leads
to a pack whose index has its neighbours. A hint that is lost or damaged costs only a second copy.
"""

import json
from collections.abc import Iterable, Sequence
from zlib import crc32

from sqlalchemy import BigInteger, bindparam, select

from treevault_schemas.chunks.chunk import SMALL_LEAF, Chunk, decode_sized, encode_sized
from treevault_schemas.limits import KiB
from treevault_schemas.manifest.content import dumps
from treevault_storage.catalog.tables import hints as _table
from treevault_storage.catalog.transactions import Transaction

_ALL_SMALL, _ALL_LARGE = 256, 16_384
"""A save with more new chunks than this leaves hints only for one in sixteen of the other small
ones, and for the first large one of each pack."""
_TINY, _ALL_TINY = KiB, 8
"""A chunk below this size is not worth a row of its own, unless it is among the very first."""
_ASKED_AT_ONCE = 16

_SPACE = _table.c.space == bindparam("_space", "")
_LOOK_UP = select(_table.c.seal, _table.c.chunk).where(
    _SPACE, _table.c.prefix.in_([bindparam(f"_{n}", 0, BigInteger) for n in range(_ASKED_AT_ONCE)])
)
_DELETE = _table.delete().where(_SPACE, _table.c.prefix == bindparam("_prefix", 0, BigInteger))
_DELETE_SAME = _DELETE.where(_table.c.seal == bindparam("_seal", 0, BigInteger))
_CLEAR = _table.delete().where(_SPACE)
_INSERT = _table.insert().values(
    {column.name: bindparam(f"_{column.name}", None) for column in _table.c}
)


def look_up(tx: Transaction, wanted: Sequence[tuple[str, int]]) -> list[Chunk]:
    """The chunks that hints give for these hashes and sizes."""
    prefixes = [
        _prefix(hash)
        for number, (hash, size) in enumerate(wanted)
        if size >= SMALL_LEAF or _has_hint(hash, size, number)
    ]
    found = []
    for at in range(0, len(prefixes), _ASKED_AT_ONCE):
        asked = {f"_{n}": prefix for n, prefix in enumerate(prefixes[at : at + _ASKED_AT_ONCE])}
        for seal, row in tx.rows(_LOOK_UP, **asked):
            if type(row) is bytes and crc32(row) == seal:
                found.append(decode_sized(json.loads(row)))
    return found


class Sample:
    """Chooses which of a save's new chunks get a hint, pack by pack."""

    def __init__(self) -> None:
        self._small = self._large = 0

    def of(self, chunks: Iterable[Chunk]) -> list[Chunk]:
        chosen: list[Chunk] = []
        for chunk in chunks:
            if chunk.size < SMALL_LEAF:
                chosen += [chunk] * _has_hint(chunk.hash, chunk.size, self._small)
                self._small += 1
            else:
                chosen += [chunk] * (self._large < _ALL_LARGE or not chosen)
                self._large += 1
        return chosen


def add(tx: Transaction, chunks: Iterable[Chunk]) -> None:
    rows = _rows(chunks)
    tx.run(_DELETE, rows)
    tx.run(_INSERT, rows)


def remove(tx: Transaction, chunks: Iterable[Chunk]) -> None:
    """Remove the hints that lead to exactly these chunks."""
    tx.run(_DELETE_SAME, _rows(chunks))


def clear(tx: Transaction) -> None:
    tx.run(_CLEAR)


def _rows(chunks: Iterable[Chunk]) -> list[dict[str, object]]:
    texts = {_prefix(chunk.hash): dumps(encode_sized(chunk)) for chunk in chunks}
    return [{"_prefix": p, "_seal": crc32(texts[p]), "_chunk": texts[p]} for p in sorted(texts)]


def _prefix(hash: str) -> int:
    return int(hash[:15], 16)


def _has_hint(hash: str, size: int, number: int) -> bool:
    """Whether the small chunk with this number in its save is among the first, or in the sample."""
    return number < (_ALL_TINY if size < _TINY else _ALL_SMALL) or hash[16] == "0"
