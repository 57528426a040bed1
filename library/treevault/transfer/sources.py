"""Array bytes on their way into a writer."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from treevault.transfer.boxes import pieces, view
from treevault_schemas.chunks.chunk import CHUNK_SIZE, Buffer
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.store import Store
from treevault_schemas.tree.arrays import Chunks
from treevault_schemas.tree.dtypes import NDArray


class Origin(NamedTuple):
    """Where the bytes of a lazy array are stored. A lease keeps them there."""

    store: Store
    checkpoint: Checkpoint
    chunks: Chunks


class Source(NamedTuple):
    """An array's bytes, little-endian and in C order, in flat byte buffers of any sizes.

    No buffer may change until the writer has flushed.
    """

    buffers: Iterable[Buffer]
    borrowed: bool = False
    """Whether they are views of memory that exists anyway, so that holding many costs nothing."""
    stable: bool = False
    """Whether borrowed memory is treevault's own, which no thread of the program can change."""
    origin: Origin | None = None
    """Set if the bytes are stored already, and so never change. Iterating `buffers` reads them."""
    download: Callable[[NDArray], None] | None = None
    """For an array on a GPU: fills a flat array of bytes with all of it, faster than `buffers`."""


def bytes_of(array: NDArray) -> memoryview:
    """The memory of a C-contiguous array of any dtype."""
    return array.reshape(-1).view(np.uint8).data if array.nbytes else memoryview(bytearray())


def is_big_endian(array: NDArray) -> bool:
    return array.dtype.byteorder == ">"


def source_of(array: NDArray) -> Source:
    """The array's own memory where its layout allows, and otherwise copies of a piece at a time."""
    if array.flags.c_contiguous and not is_big_endian(array):
        return Source((bytes_of(array),), borrowed=True)
    return Source(_copies(array))


def as_raw(array: NDArray) -> NDArray:
    """A view whose items are copied bit for bit: NaN payloads, padding and all."""
    size = array.dtype.itemsize
    return array.view(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")


def in_chunks(buffers: Iterable[Buffer]) -> Iterator[Buffer]:
    """Yield the same bytes in chunk-sized buffers, copied only where a chunk spans two of them."""
    parts: list[memoryview] = []
    held = 0
    for buffer in buffers:
        view = memoryview(buffer)
        while view:
            part, view = view[: CHUNK_SIZE - held], view[CHUNK_SIZE - held :]
            parts.append(part)
            held += len(part)
            if held == CHUNK_SIZE:
                yield parts[0] if len(parts) == 1 else b"".join(parts)
                parts, held = [], 0
    if parts:
        yield parts[0] if len(parts) == 1 else b"".join(parts)


def _copies(array: NDArray) -> Iterator[Buffer]:
    if array.nbytes:
        for piece in pieces(array.shape, CHUNK_SIZE // array.itemsize):
            copy = view(as_raw(array), piece).copy(order="C")
            if is_big_endian(array):
                copy.view(array.dtype).byteswap(inplace=True)
            yield bytes_of(copy)
