"""The forms in which a chunk can be stored in fewer bytes: compressed, or as a patch on another.

Items are taken as unsigned integers, whatever their dtype, so every bit survives, NaN payloads too.
"""

import struct
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import zstandard

from treevault_schemas.chunks.chunk import CHUNK_SIZE, MAX_PATCHES, Buffer, Chunk
from treevault_schemas.limits import KiB
from treevault_schemas.tree.dtypes import NDArray

COMPRESSED, SPARSE, DENSE = b"TVZ1", b"TVP1", b"TVD1"
WIDTHS = (1, 2, 4, 8)
SAMPLE_BYTES = 4 * KiB
_CHAIN = 13
"""The patches between two whole copies. More would save space and slow the load."""
_MAX_PLANES = 16
_ITEMS_AT_ONCE = 300_000
_LENGTH = struct.Struct("<I")
_SPARSE_HEAD = struct.Struct("<4sIBB")
"""The magic, the number of changed items, the width of a gap, and the width of an item."""
_ENTROPY_FIRST = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=8)
"""Weights hold few repeats, and looking hard for them costs both time and ratio."""


def compress(data: Buffer, width: int) -> Buffer:
    """The bytes to store: `data` itself unless that is longer.

    >>> len(compress(bytes(4000), 4)) < 100, compress(b"short", 4)
    (True, b'short')
    """
    packed = b"".join([COMPRESSED, bytes([width]), *_planes(data, width)])
    return packed if len(packed) < len(data) else data


def decompress(stored: Buffer, into: memoryview) -> bool:
    """Fill `into`, which has the chunk's size, using no more memory than that. False if malformed.

    >>> decompress(compress(b"ab" * 500, 2), plain := memoryview(bytearray(1000))), bytes(plain[:4])
    (True, b'abab')
    """
    try:
        _decompress(memoryview(stored), COMPRESSED, np.frombuffer(into, np.uint8))
    except _MALFORMED:
        return False
    return True


def plain_size(stored: Buffer) -> int:
    """The size that compressed bytes say they have, or 0 if they are malformed."""
    at, size = len(COMPRESSED) + 1, 0
    try:
        while at < len(stored):
            size += zstandard.frame_content_size(memoryview(stored)[at + _LENGTH.size :])
            at += _LENGTH.size + _LENGTH.unpack_from(stored, at)[0]
    except _MALFORMED:
        return 0
    return size if 0 < size <= CHUNK_SIZE else 0


def room_for_patch(base: Chunk, dense: bool = False) -> int:
    """The most bytes that a patch on `base` may have."""
    return base.size - 1 if dense else base.size // 3


def extends_chain(base: Chunk, patch_size: int, dense: bool = False) -> bool:
    """True if a patch of this size is to be stored on `base`, and False if a whole copy is due."""
    *patches, whole = base.links()
    limit = _CHAIN
    if whole.stored == whole.size:
        # A chunk's first chain has a length of its own. From then on each save stores an equal
        # share of the chunks whole, and no checkpoint has all its chains at their longest.
        limit = MAX_PATCHES - int(whole.hash[:8], 16) % (_CHAIN + 1)
    total = patch_size + sum(link.stored for link in patches)
    return len(patches) < limit and total <= (2 * base.size if dense else base.size // 3)


def sample_start(size: int) -> int:
    """Where in a large chunk its sample begins."""
    return size // 2 // SAMPLE_BYTES * SAMPLE_BYTES


def sample_of(data: Buffer) -> bytes:
    return bytes(memoryview(data)[sample_start(len(data)) :][:SAMPLE_BYTES])


def mostly_equal(first: Buffer, second: Buffer, width: int) -> bool:
    """Whether two samples promise a small patch. One may be several steps older than the base."""
    differing = np.count_nonzero(_items(first, width) != _items(second, width))
    return bool(differing * width * 3 <= len(first))


def make_patch(base: Buffer, data: Buffer, width: int, dense: bool = False) -> bytes | None:
    """What turns `base` into `data`. None if many items differ, unless `dense` allows that.

    >>> old, new = bytes(8000), bytes(4000) + b"x" + bytes(3999)
    >>> apply_patches([make_patch(old, new, 2)], into := memoryview(bytearray(old))), into == new
    (True, True)
    """
    before, after = _items(base, width), _items(data, width)
    changed = before != after
    if np.count_nonzero(changed) * 8 <= len(after):
        places = np.flatnonzero(changed)
        gaps = np.diff(places, prepend=0)
        gaps = gaps.astype("<u2" if gaps.max(initial=0) < 2**16 else "<u4")
        differences = _zigzag(after[places] - before[places])
        head = _SPARSE_HEAD.pack(SPARSE, len(places), gaps.itemsize, width)
        return b"".join([head, *_planes(gaps, gaps.itemsize), *_planes(differences, width)])
    if dense:
        return b"".join([DENSE, bytes([width]), *_planes(_zigzag(after - before), width)])
    return None


def apply_patches(patches: Sequence[Buffer], into: memoryview) -> bool:
    """Turn the base, which `into` holds, into the chunk after these patches. False if malformed."""
    try:
        for head, alike in groupby([memoryview(patch) for patch in patches], _kind):
            if head[:4] == DENSE:
                for patch in alike:
                    differences = np.empty_like(items := _items(into, head[4]))
                    _decompress(patch, DENSE, differences.view(np.uint8))
                    items += _unzigzag(differences)
                continue
            sparse = [_parse_sparse(patch, len(into)) for patch in alike]
            at_once = max(1, _ITEMS_AT_ONCE // max(1, *(patch.changed for patch in sparse)))
            for at in range(0, len(sparse), at_once):
                _add_sparse(sparse[at : at + at_once], into)
    except _MALFORMED:
        return False
    return True


class _Sparse(NamedTuple):
    changed: int
    gap_width: int
    frames: list[memoryview]
    """The planes of the gaps, and then those of the differences."""


def _kind(patch: memoryview) -> bytes:
    """A patch's header without its count."""
    return bytes(patch[:5] if patch[:4] == DENSE else patch[8:10])


def _parse_sparse(patch: memoryview, size: int) -> _Sparse:
    magic, count, gap_width, width = _SPARSE_HEAD.unpack_from(patch)
    if magic != SPARSE or count * width > size or gap_width not in (2, 4) or width not in WIDTHS:
        raise ValueError("another header")
    frames = _frames(patch[_SPARSE_HEAD.size :], [count] * (gap_width + width))
    return _Sparse(count, gap_width, frames)


def _add_sparse(patches: list[_Sparse], into: memoryview) -> None:
    """Add the differences of patches with equal widths, whose order then does not matter.

    They go through each step together: threads that make many short calls fight over the GIL.
    """
    if not (patches := [patch for patch in patches if patch.changed]):
        return
    by_plane = zip(*(patch.frames for patch in patches), strict=True)
    frames = [frame for plane in by_plane for frame in plane]
    plain = zstandard.ZstdDecompressor().multi_decompress_to_buffer(frames)
    joined = np.frombuffer(b"".join([plain[n].tobytes() for n in range(len(frames))]), np.uint8)
    planes, gap_width = joined.reshape(len(patches[0].frames), -1), patches[0].gap_width
    gaps, codes = _from_planes(planes[:gap_width]), _from_planes(planes[gap_width:])
    places = gaps.astype(np.intp)
    starts = np.cumsum([0, *(patch.changed for patch in patches[:-1])])
    places[starts[1:]] -= np.add.reduceat(places, starts)[:-1]  # Each patch counts from 0 again.
    np.add.at(_items(into, codes.itemsize), np.cumsum(places, out=places), _unzigzag(codes))


def _from_planes(planes: NDArray) -> NDArray:
    items: NDArray = planes[-1].astype(f"<u{len(planes)}")
    for plane in planes[-2::-1]:
        items <<= 8
        items |= plane
    return items


_MALFORMED = (struct.error, zstandard.ZstdError, ValueError, IndexError)


def _items(data: Buffer, width: int) -> NDArray:
    if width not in WIDTHS:
        raise ValueError("no such width")
    return np.frombuffer(data, f"<u{width}")


def _zigzag(differences: NDArray) -> NDArray:
    """Map 0, -1, 1, -2, … to 0, 1, 2, 3, …, so that a small move has high bytes of zero."""
    signs = differences.view(f"<i{differences.itemsize}") >> (8 * differences.itemsize - 1)
    return np.bitwise_xor(differences << 1, signs.view(differences.dtype))  # type: ignore[no-any-return]


def _unzigzag(codes: NDArray) -> NDArray:
    return np.bitwise_xor(codes >> 1, -(codes & 1))  # type: ignore[no-any-return]


def _planes(data: Buffer | NDArray, width: int) -> list[bytes]:
    """A frame for each byte position of the items: a float's exponents repeat, its digits don't."""
    items = np.frombuffer(data, np.uint8)
    compressor = (
        zstandard.ZstdCompressor(compression_params=_ENTROPY_FIRST)
        if width > 1
        else zstandard.ZstdCompressor(level=1)
    )
    parts = []
    for plane in range(width):
        frame = compressor.compress(np.ascontiguousarray(items[plane::width]).data)
        parts += [_LENGTH.pack(len(frame)), frame]
    return parts


def _decompress(stored: memoryview, magic: bytes, into: NDArray) -> None:
    if stored[:4] != magic or not 0 < stored[4] <= _MAX_PLANES:
        raise ValueError("another header")
    width, decompressor = stored[4], zstandard.ZstdDecompressor()
    planes = [into[plane::width] for plane in range(width)]
    for plane, frame in zip(planes, _frames(stored[5:], list(map(len, planes))), strict=True):
        plane[:] = np.frombuffer(decompressor.decompress(frame), np.uint8)


def _frames(stored: memoryview, sizes: list[int]) -> list[memoryview]:
    """Split the bytes into frames, which have to declare these sizes."""
    frames, at = [], 0
    for size in sizes:
        (length,) = _LENGTH.unpack_from(stored, at)
        at += _LENGTH.size + length
        frames.append(stored[at - length : at])
        # zstd allocates what the frame declares, and fails on a frame that holds more.
        if zstandard.frame_content_size(frames[-1]) != size:
            raise ValueError("a frame of another size")
    if at != len(stored):
        raise ValueError("bytes are left over")
    return frames
