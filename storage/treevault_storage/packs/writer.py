"""Appending chunks to new packs. None of this needs the log."""

import threading
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from treevault_schemas.chunks.chunk import Buffer, Chunk, chunk_hash
from treevault_schemas.errors import Unavailable
from treevault_schemas.limits import MiB
from treevault_storage.backends.parallel import Background
from treevault_storage.layout import pack_key
from treevault_storage.packs.hints import Sample
from treevault_storage.packs.index import Index, encode_index
from treevault_storage.packs.reader import Packs
from treevault_storage.packs.usage import Pack

PACK_SIZE = 64 * MiB
"""A pack is finished once it has this many bytes."""
_UNJOINED = MiB
_OPEN_PACKS = 4
"""Writes to one file take turns, so this many go side by side. Each may end up part-filled."""
_PACKS_ON_THEIR_WAY = 16
"""One connection to a bucket carries under 100 MB/s, so this many packs are sent side by side."""

WithRoom = Callable[[Callable[[], Any]], Any]
"""Runs a step that stores something, and runs it again after making room if the disk is full."""


class Encoded(NamedTuple):
    """A chunk as it is to be stored."""

    hash: str
    size: int
    data: Buffer
    base: Chunk | None = None
    proven: bool = True
    """Whether this process knows that it has the hash. No other chunk goes into an index."""


class PackWriter:
    """The new packs of one upload in one process. Safe from any thread."""

    def __init__(self, packs: Packs, upload: str, with_room: WithRoom, ranks: int = 1) -> None:
        self._packs, self._upload, self._with_room = packs, upload, with_room
        self._idle: list[_OpenPack] = []
        # A job's ranks write side by side anyway.
        self._turns = threading.Semaphore(_OPEN_PACKS if ranks == 1 else 1)
        self._sending = Background(_PACKS_ON_THEIR_WAY if packs.backend.remote else 0)
        self.sample = Sample(ranks)
        self._broken = False
        self.finished: dict[str, Pack] = {}
        self.on_finish: Callable[[str, Pack], None] = lambda id, pack: None

    def append(self, items: Sequence[Encoded]) -> list[Chunk]:
        """Store these chunks side by side in one pack. They are durable after `flush`."""
        if not items:
            return []
        with self._turns:
            pack = self._take()
            try:
                chunks = pack.append(items, self._with_room)
            except BaseException:
                self._give_up(pack)
                raise
            if pack.size < PACK_SIZE:
                self._idle.append(pack)
                return chunks
        # Waiting for the store takes no turn from the threads that write.
        self._sending.start(partial(self._finish, pack))
        return chunks

    def flush(self) -> None:
        """Finish every pack. No `append` may be running."""
        while self._idle:
            self._sending.start(partial(self._finish, self._idle.pop()))
        self._sending.wait()
        if self._sending.errors:
            raise self._sending.errors[0]
        if self._broken:
            raise Unavailable("a pack of this upload could not be written; save again")

    def close(self) -> None:
        self._sending.wait()  # No pack may appear after its upload has ended.
        while self._idle:
            self._idle.pop().file.abort()

    def _take(self) -> "_OpenPack":
        try:
            return self._idle.pop()
        except IndexError:
            id = self._upload + uuid.uuid4().hex[16:]
            return self._with_room(lambda: _OpenPack(self._packs, id))  # type: ignore[no-any-return]

    def _finish(self, pack: "_OpenPack") -> None:
        index = Index(pack.chunks, [0, pack.size])
        try:
            pack.write(encode_index(pack.id, index), self._with_room)
            stat = pack.file.finish()
        except BaseException:
            self._give_up(pack)
            raise
        self._packs.remember(pack_key(pack.id), index)
        self.finished[pack.id] = Pack.new(pack.id, stat, index.kept, self.sample.of(pack.chunks))
        self.on_finish(pack.id, self.finished[pack.id])

    def _give_up(self, pack: "_OpenPack") -> None:
        self._broken = True  # Other threads' chunks were in it.
        pack.file.abort()


class _OpenPack:
    def __init__(self, packs: Packs, id: str) -> None:
        self.id, self.size = id, 0
        self.chunks: list[Chunk] = []
        self.file = packs.backend.create(pack_key(id))

    def write(self, data: Buffer, with_room: WithRoom) -> None:
        with_room(lambda: self.file.allocate(len(data)))
        # Never repeated: on NFS, an error here may be that of an earlier write, which left a hole.
        self.file.write(data)

    def append(self, items: Sequence[Encoded], with_room: WithRoom) -> list[Chunk]:
        # Joining holds the GIL, which a training loop needs, so only short chunks are joined.
        for is_long, run in groupby((item.data for item in items), lambda d: len(d) >= _UNJOINED):
            for data in run if is_long else [b"".join(run)]:
                self.write(data, with_room)
        chunks = []
        for hash, size, stored, base, proven in items:
            chunks.append(Chunk(hash, size, self.id, self.size, len(stored), base))
            self.size += len(stored)
            if base:  # As a chunk of its own, a patch can be checked without its base.
                own = chunk_hash(stored), len(stored)
                self.chunks.append(Chunk(*own, self.id, chunks[-1].offset, len(stored)))
            if proven:
                self.chunks.append(chunks[-1])
        return chunks
