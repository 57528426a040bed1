"""Chunks: the pieces that arrays are cut into, and where in a pack each one lies."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
from blake3 import blake3

from treevault_schemas.errors import InvalidInput
from treevault_schemas.limits import KiB, MiB
from treevault_schemas.tree.scalars import Json

CHUNK_SIZE = 4 * MiB
"""An array is cut at every multiple of this. No chunk is larger."""
SMALL_LEAF = 64 * KiB
"""Chunks below this size have a 128-bit hash, travel many at a time, and are never patched."""
MAX_PATCHES = 15
"""The most patches between a chunk and a whole copy."""
MAX_OFFSET = 2**40

Buffer: TypeAlias = bytes | bytearray | memoryview
PACK_ID = re.compile(r"[0-9a-f]{48}|[0-9a-f]{64}z?")
"""An upload's id and 16 random digits. The longer form names a blob of format 1."""
_HEX = re.compile(r"[0-9a-f]+")


class Chunk(NamedTuple):
    """Bytes with this hash and size, and the range of a pack that they are made from."""

    hash: str
    size: int
    pack: str
    offset: int
    stored: int
    """The length of the range. If that is below `size`, the range is compressed or a patch. If it
    is above, the chunk's bytes are followed by a shortcut."""
    base: "Chunk | None" = None
    """The chunk that the range is a patch on."""

    def links(self) -> Iterator["Chunk"]:
        """This chunk, its base, that one's base, and so on down to a whole copy."""
        link: Chunk | None = self
        while link:
            yield link
            link = link.base

    @property
    def shortcut(self) -> "Chunk | None":
        """The range after a whole copy that holds its patch from the run's previous checkpoint.

        Only followers read a shortcut, since they hold that checkpoint.
        """
        extra = self.stored - self.size
        return self._replace(offset=self.offset + self.size, stored=extra) if extra > 0 else None


class Span(NamedTuple):
    """A range of a pack."""

    pack: str
    offset: int
    size: int


class Patches(NamedTuple):
    """What a patch applies to, and the chunk that it makes."""

    base: str
    hash: str
    size: int


class Piece(NamedTuple):
    """The bytes of one chunk on their way into a store."""

    data: Buffer
    width: int = 1
    """The size of an item, if that is 2, 4 or 8. Compression and patches go item by item."""
    compress: bool = False
    slot: str = ""
    """Names the chunk in the same place of the run's previous checkpoint. See `Slots`."""
    volatile: bool = False
    """Whether `data` is the program's own array, which another thread might change."""
    hash: str = ""
    """The hash that `data` has to have, if the sender stated one."""
    patches: Patches | None = None
    """Set if `data` is a patch."""


def hash_of(data: Buffer) -> str:
    """BLAKE3, in hex.

    >>> hash_of(b"")[:16]
    'af1349b9f5f9a1a6'
    """
    return blake3(data).hexdigest()


def chunk_hash(data: Buffer) -> str:
    return blake3(data).hexdigest(16 if len(data) < SMALL_LEAF else 32)


def scratch(size: int) -> memoryview:
    """Memory that costs nothing until it is written to."""
    return np.empty(size, np.uint8).data


def check_hash(hash: Json, size: Json) -> str:
    if type(size) is not int or not 0 < size <= CHUNK_SIZE:
        raise InvalidInput(f"a chunk has 1 to {CHUNK_SIZE} bytes")
    digits = 32 if size < SMALL_LEAF else 64
    if not (type(hash) is str and len(hash) == digits and _HEX.fullmatch(hash)):
        raise InvalidInput(
            f"{hash!r:.80} is no hash of {size} bytes: expected {digits} lower-case hex digits"
        )
    return hash


def check_pack(pack: Json) -> str:
    """Refuse anything but a pack's id, which will become a file name."""
    if not (type(pack) is str and PACK_ID.fullmatch(pack)):
        raise InvalidInput(f"{pack!r:.80} is not the id of a pack")
    return pack


def encode_chunk(chunk: Chunk, pack_as: Callable[[str], Json] = str) -> list[Json]:
    """The hash, pack, offset and stored length of each link in turn.

    >>> encode_chunk(Chunk("ab", 8, "p", 0, 3, Chunk("cd", 8, "q", 16, 8)))
    ['ab', 'p', 0, 3, 'cd', 'q', 16, 8]
    """
    row = [chunk.hash, pack_as(chunk.pack), chunk.offset, chunk.stored]
    return row + encode_chunk(chunk.base, pack_as) if chunk.base else row


def decode_chunk(row: Json, size: int, pack_of: Callable[[Json], str] = check_pack) -> Chunk:
    """The inverse of `encode_chunk`, for data from anyone."""
    if type(row) is not list or len(row) % 4 or not 0 < len(row) <= 4 + 4 * MAX_PATCHES:
        raise InvalidInput(
            "a chunk is its hash, pack, offset and stored length, "
            f"followed by those of up to {MAX_PATCHES} bases"
        )
    base = decode_chunk(row[4:], size, pack_of) if len(row) > 4 else None
    offset, stored = row[2], row[3]
    longest = size - 1 if base else size if size < SMALL_LEAF else 2 * size  # With a shortcut.
    if not (
        type(offset) is type(stored) is int and 0 <= offset < MAX_OFFSET and 0 < stored <= longest
    ):
        raise InvalidInput(f"a chunk of {size} bytes cannot lie in the range that is given for it")
    return Chunk(check_hash(row[0], size), size, pack_of(row[1]), offset, stored, base)


def encode_sized(chunk: Chunk) -> list[Json]:
    """A chunk's row with its size in front, for where no array implies the size."""
    return [chunk.size, *encode_chunk(chunk)]


def decode_sized(row: Json) -> Chunk:
    return decode_chunk(row[1:], row[0])
