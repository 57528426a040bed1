"""The index at the end of a pack's file: which chunks the pack holds, and where in the file."""

import json
import struct
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import zstandard

from treevault_schemas.chunks.chunk import Chunk, encode_chunk, hash_of
from treevault_schemas.manifest.content import dumps
from treevault_schemas.tree.scalars import Json
from treevault_storage.packs.ranges import Ranges, pairs

FOOTER = struct.Struct("<I16s4s")
"""After the index: its length, the start of its hash, and the magic."""
MAGIC = b"TVI2"


@dataclass(frozen=True)
class Index:
    chunks: list[Chunk]
    kept: Ranges
    """The ranges of the pack that the file holds, one after the other. A chunk keeps its offset
    for ever, so that no manifest changes when gc drops the dead ranges of a pack."""

    @cached_property
    def by_hash(self) -> dict[str, Chunk]:
        return {chunk.hash: chunk for chunk in self.chunks}

    def has(self, chunk: Chunk) -> bool:
        return self.by_hash.get(chunk.hash) == chunk or chunk in self.chunks

    def locate(self, offset: int, size: int) -> Iterator[tuple[int, int, int]]:
        """Yield the offset, size and position in the file of each kept part of the range."""
        for number in range(bisect_right(self.kept, offset) // 2, len(self.kept) // 2):
            start, end = self.kept[2 * number : 2 * number + 2]
            if start >= offset + size:
                return
            first = max(start, offset)
            yield first, min(end, offset + size) - first, self._positions[number] + first - start

    @cached_property
    def _positions(self) -> list[int]:
        positions = [0]
        for start, end in pairs(self.kept):
            positions.append(positions[-1] + end - start)
        return positions


def encode_index(pack: str, index: Index) -> bytes:
    def short(name: str) -> str:
        return "" if name == pack else name

    rows = [[chunk.size, *encode_chunk(chunk, short)] for chunk in index.chunks]
    packed = zstandard.compress(dumps({"pack": pack, "kept": index.kept, "chunks": rows}), 1)
    return packed + FOOTER.pack(len(packed), bytes.fromhex(hash_of(packed)[:32]), MAGIC)


def decode_index(pack: str, data: memoryview) -> Index | None:
    """Give the index that `data` ends with, or None if it is damaged or another pack's."""
    size, digest, magic = FOOTER.unpack(data[-FOOTER.size :])
    packed = data[-FOOTER.size - size : -FOOTER.size]
    if magic != MAGIC or hash_of(packed)[:32] != digest.hex():
        return None
    document = json.loads(zstandard.decompress(packed))

    def chunk(size: int, row: Json) -> Chunk:
        base = chunk(size, row[4:]) if len(row) > 4 else None
        return Chunk(row[0], size, row[1] or pack, row[2], row[3], base)

    chunks = [chunk(row[0], row[1:]) for row in document["chunks"]]
    return Index(chunks, document["kept"]) if document["pack"] == pack else None
