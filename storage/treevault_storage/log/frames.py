"""Frames: the sealed, compressed blocks of records that every file of the log is made of."""

import json
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import zstandard
from blake3 import blake3

from treevault_schemas.manifest.content import dumps
from treevault_schemas.tree.scalars import Json

_MAGIC = b"TVL3"
_PREFIX = struct.Struct("<4sI16s")
"""The magic, the length of the compressed text, and the start of that text's hash."""


class Frame(NamedTuple):
    header: Json
    keys: list[str]
    values: list[bytes]
    """The JSON text of each key's value."""
    data: bytes
    """The frame as it is stored."""


def encode_frame(header: Json, keys: Sequence[str], values: Sequence[bytes]) -> bytes:
    packed = zstandard.compress(b"\n".join([dumps(header), dumps(keys), *values]), 1)
    return _PREFIX.pack(_MAGIC, len(packed), blake3(packed).digest(16)) + packed


def short_hash(frame: bytes) -> str:
    """Return the 16 hex digits by which the log refers to a frame."""
    return frame[8:16].hex()


def sound_frames(data: bytes) -> Iterator[Frame]:
    """Yield the frames in a file, passing over any that are damaged.

    >>> frame = encode_frame({}, ["a"], [b"1"])
    >>> [found.values for found in sound_frames(frame[:-1] + frame)]
    [[b'1']]
    """
    at = 0
    while 0 <= (at := data.find(_MAGIC, at)) <= len(data) - _PREFIX.size:
        _, size, digest = _PREFIX.unpack_from(data, at)
        packed = data[at + _PREFIX.size : (end := at + _PREFIX.size + size)]
        if blake3(packed).digest(16) == digest:
            header, keys, *values = zstandard.decompress(packed).split(b"\n")
            yield Frame(json.loads(header), json.loads(keys), values, data[at:end])
            at = end
        else:
            at += 1
