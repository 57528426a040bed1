"""Storing equal chunks of one upload once, though several threads meet them at the same time."""

import threading
from collections.abc import Callable, Sequence

from treevault_schemas.chunks.chunk import Chunk


class _Batch:
    def __init__(self) -> None:
        self.done = threading.Event()
        self.chunks: dict[str, Chunk] = {}
        self.error: BaseException | None = None


class Duplicates:
    def __init__(self) -> None:
        self._first: dict[str, _Batch] = {}

    def once(self, hashes: Sequence[str], store: Callable[[list[int]], list[Chunk]]) -> list[Chunk]:
        """A chunk for each hash. `store` gets the indexes of those that are met for the first time.

        A thread stores its own before it waits for another's, so no two wait for each other.
        """
        mine, seen = _Batch(), set()
        owners = [self._first.setdefault(hash, mine) for hash in hashes]
        try:
            indexes = []
            for index, hash in enumerate(hashes):
                if owners[index] is mine and hash not in seen:
                    seen.add(hash)
                    indexes.append(index)
            mine.chunks = {chunk.hash: chunk for chunk in (store(indexes) if indexes else ())}
        except BaseException as error:
            mine.error = error
            raise
        finally:
            mine.done.set()
        for owner in set(owners):
            owner.done.wait()
            if owner.error:
                raise owner.error
        return [owner.chunks[hash] for owner, hash in zip(owners, hashes, strict=True)]
