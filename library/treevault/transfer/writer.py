"""One upload: array bytes are cut, hashed and stored by the workers, and then committed."""

import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Self

from treevault.transfer.sources import Source
from treevault.transfer.threads import renewing, settle, workers
from treevault_schemas.arrays import Array, Form, Shape, Shard, Sharded
from treevault_schemas.checkpoints import Checkpoint, Commit
from treevault_schemas.chunks import (
    CHUNK_SIZE,
    LEAF_HASH_LENGTH,
    SMALL_LEAF,
    Blob,
    Buffer,
    Chunk,
    Extent,
    hash_of,
)
from treevault_schemas.content import Content
from treevault_schemas.dtypes import numpy_dtype
from treevault_schemas.errors import InvalidInput, TooLarge, TreevaultError
from treevault_schemas.limits import DEFAULT_LIMITS, Limits, MiB
from treevault_schemas.store import Store

_PACK_BYTES = MiB
"""Small leaves share blobs of about this size: reading or changing one costs no more than that."""
_BATCH_BYTES = 32 * MiB
"""What one worker hashes, asks about and sends at a time. Each batch costs two transactions."""


@dataclass(slots=True)
class _Cut:
    """The bytes of one blob, and its name once a worker has hashed them."""

    data: Buffer
    planes: int
    blob: Blob = Blob("", 0)  # noqa: RUF009


class Writer:
    """Use it in a `with` block, from one thread. Leaving without a commit abandons the upload.

    The Arrays that it returns learn where their bytes are at `flush` or `commit`.
    """

    def __init__(
        self,
        store: Store,
        upload: str | None = None,
        *,
        compress: bool = False,
        hash_only: bool = False,
        limits: Limits = DEFAULT_LIMITS,
        memory: int = 64 * MiB,
        progress: Callable[[int], None] | None = None,
    ) -> None:
        """`memory` bounds the copied bytes in flight; `progress` hears of finished bytes."""
        self.store, self.upload, self.limits = store, upload or uuid.uuid4().hex, limits
        self._compress, self._memory, self._progress = compress, memory, progress
        self._hash_only = hash_only
        self._total = 0
        self._pack = bytearray()
        self._packed: list[tuple[Array, int, int, str]] = []
        self._packs: list[tuple[_Cut, list[tuple[Array, int, int, str]]]] = []
        self._large: list[tuple[Array, list[_Cut]]] = []
        self._sharded: list[tuple[Array, Sharded, list[tuple[Shape, Array]]]] = []
        self._batch: list[_Cut] = []
        self._batch_bytes = self._batch_copied = 0
        self._running: deque[tuple[Future[None], int]] = deque()
        self._offered: set[Blob] = set()
        self._lock = threading.Lock()
        self._begun = False
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        self._exits.enter_context(renewing(self.store, self.upload))
        return self

    def __exit__(self, *_: object) -> None:
        with self._exits:
            settle([future for future, _ in self._running])
            if self._begun and not self._hash_only:
                with suppress(TreevaultError):  # It expires anyway; keep the first error in view.
                    self.store.release(self.upload)

    def array(self, form: Form, source: Source) -> Array:
        """Take all of `source` now. A caller that learns the dtype later may replace `form`."""
        array, nbytes = Array(form, ()), form.nbytes
        self._total += nbytes
        if self._total > self.limits.checkpoint_bytes:
            raise TooLarge(
                f"the checkpoint passes the limit of {self.limits.checkpoint_bytes} bytes"
            )
        if nbytes < SMALL_LEAF:
            data = b"".join(source.buffers)
            _check_size(form, nbytes, len(data))
            if nbytes:
                self._packed.append(
                    (array, len(self._pack), nbytes, hash_of(data)[:LEAF_HASH_LENGTH])
                )
                self._pack += data
                if len(self._pack) >= _PACK_BYTES:
                    self._close_pack()
            return array
        planes = planes_for(form)
        cuts, given = [], 0
        for part in _recut(source.buffers):
            given += len(part)
            cuts.append(self._add(part, planes, source.borrowed))
        _check_size(form, nbytes, given)
        self._large.append((array, cuts))
        return array

    def sharded(
        self, form: Form, layout: Sharded, shards: Iterable[tuple[Shape, Shape, Source]]
    ) -> Array:
        """Take (start, shape, source) shards. `layout` gives the mesh and the spec."""
        parts = [
            (start, self.array(Form(form.dtype, shape), source)) for start, shape, source in shards
        ]
        array = Array(form, layout)
        self._sharded.append((array, layout, parts))
        return array

    def flush(self) -> None:
        """Wait until every blob is in the store."""
        self._close_pack()
        self._submit()
        while self._running:
            self._wait_for_oldest()
        self._complete_records()

    def commit(self, commit: Commit, content: Content) -> Checkpoint:
        self._close_pack()
        chunks: list[Chunk] = []
        if not self._begun and self._batch_bytes <= SMALL_LEAF:
            chunks, self._batch = (
                self._hash(self._batch),
                [],
            )  # Asking would cost more than sending.
        self.flush()
        self._begun = True
        checkpoint = self.store.commit(self.upload, commit, content, chunks)
        self._begun = False
        return checkpoint

    def hand_over(self) -> None:
        """Flush, and leave the upload open on exit: whoever shares its id will commit it."""
        self.flush()
        self._begun = False

    def _close_pack(self) -> None:
        if self._packed:
            self._packs.append((self._add(self._pack, 4, borrowed=False), self._packed))
            self._pack, self._packed = bytearray(), []

    def _add(self, data: Buffer, planes: int, borrowed: bool) -> _Cut:
        cut = _Cut(data, planes if self._compress else 0)
        self._batch.append(cut)
        self._batch_bytes += len(data)
        self._batch_copied += 0 if borrowed else len(data)
        # Batches start small, so that the disk has work from the first moment.
        size = min(_BATCH_BYTES, CHUNK_SIZE * (1 + len(self._running)))
        if self._batch_bytes >= size or self._batch_copied >= self._memory // 4:
            self._submit()
        return cut

    def _submit(self) -> None:
        if not self._batch:
            return
        self._begun = True
        self._running.append((workers().submit(self._store, self._batch), self._batch_copied))
        self._batch, self._batch_bytes, self._batch_copied = [], 0, 0
        while (
            len(self._running) > 2 * workers().count
            or sum(copied for _, copied in self._running) > self._memory * 3 // 4
        ):
            self._wait_for_oldest()

    def _wait_for_oldest(self) -> None:
        self._running[0][0].result()
        self._running.popleft()

    def _hash(self, batch: list[_Cut]) -> list[Chunk]:
        """The chunks that this upload has not offered yet."""
        chunks = []
        for cut in batch:
            cut.blob = Blob(hash_of(cut.data), len(cut.data))
            with self._lock:
                if cut.blob not in self._offered:
                    self._offered.add(cut.blob)
                    chunks.append(Chunk(cut.blob, cut.data, cut.planes))
            cut.data = b""
        return chunks

    def _store(self, batch: list[_Cut]) -> None:
        chunks = self._hash(batch)
        if (
            chunks
            and not self._hash_only
            and (missing := set(self.store.missing(self.upload, [c.blob for c in chunks])))
        ):
            self.store.put(self.upload, [chunk for chunk in chunks if chunk.blob in missing])
        if self._progress:
            self._progress(sum(cut.blob.size for cut in batch))

    def _complete_records(self) -> None:
        for cut, members in self._packs:
            for array, offset, size, digits in members:
                array.data = Extent(cut.blob, offset, size, digits)
        for array, cuts in self._large:
            array.data = tuple(cut.blob for cut in cuts)
        for array, layout, parts in self._sharded:
            shards = tuple(
                Shard(start, part.form.shape, part.shards[0].data) for start, part in parts
            )
            array.data = Sharded(shards, layout.mesh, layout.spec)
        self._packs, self._large, self._sharded = [], [], []


def planes_for(form: Form) -> int:
    """How many byte planes compression splits its blobs into: a float's exponents compress well."""
    size = numpy_dtype(form.dtype).itemsize
    return size if size in (2, 4, 8) else 1


def _check_size(form: Form, needed: int, given: int) -> None:
    if given != needed:
        raise InvalidInput(f"{form} needs {needed} bytes, but {given} were given")


def _recut(buffers: Iterable[Buffer]) -> Iterator[Buffer]:
    """The same bytes in blob-sized buffers, copied only where a blob spans two of them."""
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
