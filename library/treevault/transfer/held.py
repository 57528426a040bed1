"""A follower's copies of the chunks that it read last, on which the next patches can be applied.

They stand in for targets whose bytes cannot be patched where they are: those on a device, in
another dtype or layout, or made anew by each load.
"""

from collections.abc import Sequence

import numpy as np

from treevault_schemas.chunks.chunk import Chunk, scratch
from treevault_schemas.chunks.reading import Fetch, read_chunks


class HeldChunks:
    """The reader's threads share it. A race between them costs a fetch, never a wrong byte."""

    def __init__(self) -> None:
        self._earlier: dict[str, memoryview] = {}
        self._current: dict[str, memoryview] = {}

    def read(
        self, fetch: Fetch, reads: Sequence[tuple[Chunk, memoryview]], lasting: Sequence[bool]
    ) -> set[Chunk]:
        """Fill the buffers as `read_chunks` does. One that is `lasting` is its own copy."""
        passing = [read for read, lasts in zip(reads, lasting, strict=True) if not lasts]
        for chunk, buffer in passing:
            self._recall(chunk, buffer)
        damaged = set(read_chunks(fetch, reads, reuse=True))
        for chunk, buffer in passing:
            if chunk not in damaged:
                self._keep(chunk, buffer)
        return damaged

    def drop_unused(self) -> None:
        """End a load: only the chunks that it read stay."""
        self._earlier, self._current = self._current, {}

    def _recall(self, chunk: Chunk, into: memoryview) -> None:
        """Copy the chunk, or else the nearest of its bases, into the buffer, if one is here."""
        for link in chunk.links():
            if held := self._current.get(link.hash) or self._earlier.get(link.hash):
                _copy(held, into)
                return

    def _keep(self, chunk: Chunk, data: memoryview) -> None:
        """Hold these verified bytes of the chunk, in place of its bases."""
        if chunk.hash not in self._current:
            same = self._earlier.get(chunk.hash)
            self._current[chunk.hash] = same or _copy(data, scratch(chunk.size))
        for link in chunk.links():
            self._earlier.pop(link.hash, None)


def _copy(data: memoryview, into: memoryview) -> memoryview:
    np.copyto(np.frombuffer(into, np.uint8), np.frombuffer(data, np.uint8))  # Without the GIL.
    return into
