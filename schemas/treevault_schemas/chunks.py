"""Blobs, and the points at which the format cuts leaves into them."""

import re
from typing import NamedTuple

import numpy as np
from blake3 import blake3

from treevault_schemas.errors import InvalidInput
from treevault_schemas.limits import KiB, MiB

CHUNK_SIZE = 4 * MiB
"""A large leaf is cut at every multiple of this. No blob is larger."""
SMALL_LEAF = 64 * KiB
"""A leaf below this size shares a blob with others."""
LEAF_HASH_LENGTH = 32
"""A small leaf carries this many hex digits of its own hash: 128 bits."""

Buffer = bytes | bytearray | memoryview
_HASH = re.compile(r"[0-9a-f]{64}")


class Blob(NamedTuple):
    hash: str
    size: int


class Extent(NamedTuple):
    """A range of a blob, with the hash (or the start of the hash) of just that range."""

    blob: Blob
    offset: int
    size: int
    hash: str

    @classmethod
    def of(cls, blob: Blob) -> "Extent":
        return cls(blob, 0, blob.size, blob.hash)

    def matches(self, data: Buffer) -> bool:
        return hash_of(data).startswith(self.hash)


class Chunk(NamedTuple):
    """A blob on its way in."""

    blob: Blob
    data: Buffer
    planes: int = 0
    """0 stores the bytes as they are; n compresses them as n byte planes (the item size)."""


def hash_of(data: Buffer) -> str:
    """BLAKE3, in hex.

    >>> hash_of(b"")[:16]
    'af1349b9f5f9a1a6'
    """
    return blake3(data).hexdigest()


def scratch(size: int) -> memoryview:
    """Memory that costs nothing until it is written to."""
    return np.empty(size, np.uint8).data


def check_blob(hash: object, size: object) -> Blob:
    """A blob named by someone else. Its hash will become a file name."""
    if not (isinstance(hash, str) and _HASH.fullmatch(hash)):
        raise InvalidInput(f"{hash!r:.80} is no blob hash: expected 64 lower-case hex digits")
    if type(size) is not int or not 0 < size <= CHUNK_SIZE:
        raise InvalidInput(f"blob {hash}: a blob has 1 to {CHUNK_SIZE} bytes")
    return Blob(hash, size)
