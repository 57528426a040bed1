"""Compressed blobs: zstd on byte planes.

The exponent bytes of floats repeat and their mantissa bytes do not, so each byte position of the
items is compressed by itself. A file that is shorter than its blob is in this form.
"""

import struct

import numpy as np
import zstandard

from treevault_schemas.chunks import Buffer

MAGIC = b"TVZ1"
MAX_PLANES = 16
_LENGTH = struct.Struct("<I")
_ENTROPY_FIRST = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=8)
"""Weights hold few repeats, and looking hard for them costs both time and ratio."""


def compress(data: Buffer, planes: int) -> Buffer:
    """The bytes to store: `data` itself unless that is longer.

    >>> len(compress(bytes(4000), 4)) < 100, compress(b"short", 4)
    (True, b'short')
    """
    items = np.frombuffer(data, np.uint8)
    compressor = zstandard.ZstdCompressor(compression_params=_ENTROPY_FIRST)
    parts = [MAGIC, bytes([planes])]
    for plane in range(planes):
        frame = compressor.compress(np.ascontiguousarray(items[plane::planes]).data)
        parts += [_LENGTH.pack(len(frame)), frame]
    return b"".join(parts) if sum(map(len, parts)) < len(items) else data


def decompress(stored: bytes, into: memoryview) -> bool:
    """Fill `into`, which has the blob's size, using no more memory than that. False if malformed.

    >>> decompress(compress(b"ab" * 500, 2), plain := memoryview(bytearray(1000))), bytes(plain[:4])
    (True, b'abab')
    """
    at = len(MAGIC) + 1
    if len(stored) < at or not stored.startswith(MAGIC) or not 0 < stored[at - 1] <= MAX_PLANES:
        return False
    items, planes = np.frombuffer(into, np.uint8), stored[at - 1]
    decompressor = zstandard.ZstdDecompressor()
    try:
        for plane in range(planes):
            (length,) = _LENGTH.unpack_from(stored, at)
            at += _LENGTH.size + length
            frame, place = memoryview(stored)[at - length : at], items[plane::planes]
            # zstd allocates what the frame declares, and fails on a frame that holds more.
            if zstandard.frame_content_size(frame) != len(place):
                return False
            place[:] = np.frombuffer(decompressor.decompress(frame), np.uint8)
    except (struct.error, zstandard.ZstdError, ValueError):
        return False
    return at == len(stored)
