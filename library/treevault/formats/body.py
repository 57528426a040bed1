"""Reading exact numbers of bytes from a body, and storing bytes whose dtype is not yet known."""

import errno
import io
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from treevault.transfer.sources import Source
from treevault.transfer.writer import Writer
from treevault_schemas.budget import reserve
from treevault_schemas.chunks.chunk import CHUNK_SIZE, SMALL_LEAF, Buffer
from treevault_schemas.errors import InvalidInput, StorageFull
from treevault_schemas.manifest.files import file_form
from treevault_schemas.tree.arrays import Array

ARRAY_BYTES = 700
"""The memory that a writer needs to keep track of one array."""


def take(body: IO[bytes], size: int) -> bytes:
    if size > CHUNK_SIZE:  # A declared size allocates nothing until its bytes arrive.
        return b"".join(pieces(body, size))
    data = body.read(size)
    if len(data) < size:
        raise InvalidInput("the data is truncated: it ends in the middle of this value")
    return data


def pieces(body: IO[bytes], size: int) -> Iterator[bytes]:
    """Read the next `size` bytes, a chunk at a time."""
    for start in range(0, size, CHUNK_SIZE):
        yield take(body, min(CHUNK_SIZE, size - start))


def join_text(buffers: Iterable[Buffer]) -> bytearray:
    """Join the bytes of a text, and reserve the memory to decode them as they arrive."""
    data = bytearray()
    for buffer in buffers:
        reserve(3 * len(buffer))
        data += buffer
    if not data.isascii():  # One wide character widens the whole string.
        reserve(5 * len(data))
    return data


def check_end(body: io.BufferedReader) -> None:
    if body.read(1):
        raise InvalidInput("there are trailing bytes after the end of the tree")


@contextmanager
def spooling(scratch: Path) -> Iterator[IO[bytes]]:
    """Open an unnamed temporary file, which disappears even if the process is killed."""
    try:
        with tempfile.TemporaryFile(dir=scratch) as spool:
            yield spool
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StorageFull("no space is left to unpack the npz; msgpack needs none") from error
        raise


def bytes_leaf(writer: Writer, size: int, buffers: Iterable[Buffer]) -> bytes | Array:
    """Store a bytes leaf: a short one in the manifest, and a long one as an array."""
    if size < SMALL_LEAF:
        return b"".join(buffers)
    return writer.array(file_form(size), Source(buffers))


def uncounted_bytes_leaf(writer: Writer, buffers: Iterable[Buffer]) -> bytes | Array:
    """Store bytes whose number is not known until they end, as `bytes_leaf` would."""
    parts: list[Array] = []
    held = bytearray()
    for buffer in buffers:
        held += buffer
        # Hold one chunk back, or the writer would take a short last part for a small leaf.
        while len(held) >= CHUNK_SIZE + SMALL_LEAF:
            parts.append(writer.array(file_form(CHUNK_SIZE), Source([held[:CHUNK_SIZE]])))
            del held[:CHUNK_SIZE]
    if not parts:
        return bytes_leaf(writer, len(held), [held])
    parts.append(writer.array(file_form(len(held)), Source([held])))
    writer.flush()
    chunks = tuple(chunk for part in parts for chunk in part.chunks())
    return Array(file_form(sum(part.form.nbytes for part in parts)), chunks)


def read_file(body: IO[bytes], writer: Writer, size: int | None) -> Array:
    """Store a whole body as a file. `size` is None if the body does not declare it."""
    if size is not None:
        return writer.array(file_form(size), Source(pieces(body, size)))
    leaf = uncounted_bytes_leaf(writer, iter(lambda: body.read(CHUNK_SIZE), b""))
    return leaf if isinstance(leaf, Array) else writer.array(file_form(len(leaf)), Source([leaf]))
