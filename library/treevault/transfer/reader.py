"""Reading one checkpoint: a lease keeps it from gc while workers read and verify its arrays."""

import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from itertools import chain
from typing import Self

import numpy as np

from treevault.transfer.boxes import Selection, pieces, shape_of, whole
from treevault.transfer.plan import Step, Target, steps
from treevault.transfer.sources import bytes_of
from treevault.transfer.threads import renewing, settle, workers
from treevault_schemas.chunks.chunk import CHUNK_SIZE, SMALL_LEAF, Chunk, scratch
from treevault_schemas.chunks.reading import read_chunks
from treevault_schemas.errors import Damaged, TreevaultError
from treevault_schemas.limits import MiB
from treevault_schemas.runs.refs import Ref
from treevault_schemas.store import Manifest, Store
from treevault_schemas.tree.arrays import Array, Sharded
from treevault_schemas.tree.dtypes import NDArray, numpy_dtype
from treevault_schemas.tree.paths import leaves_with_paths

_BATCH_BYTES = 16 * MiB
_BATCH_CHUNKS = 256
_SMALL_BYTES, _SMALL_CHUNKS = 8 * MiB, 8192


class Reader:
    """An open checkpoint, to use in a `with` block. An error for damage names the leaves."""

    def __init__(self, store: Store, what: Ref | Manifest, *, always_lease: bool = False) -> None:
        """Lease the checkpoint that a ref names, or copy all of it if it is small.

        A manifest that is at hand gets no lease.
        """
        self.store = store
        self.progress: Callable[[int], None] | None = None
        self.held: Callable[[Sequence[tuple[Chunk, memoryview]]], None] | None = None
        """Set by a follower. It fills buffers with verified chunks, in place of the store."""
        self._exits = ExitStack()
        self._copies: dict[Chunk, memoryview] = {}
        if isinstance(what, Manifest):
            manifest = what
        else:
            manifest = (None if always_lease else self._copy(what)) or self._lease(what)
        self.checkpoint, self.content = manifest.checkpoint, manifest.content

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._exits.close()

    def array(self, array: Array, selection: Selection | None = None) -> NDArray:
        """Read the selected values into a new C-order array, which keeps all the axes."""
        shape = array.form.shape if selection is None else shape_of(selection)
        out = np.empty(shape, numpy_dtype(array.form.dtype))
        self.fill([Target(array, out, selection)])
        return out

    def fill(self, targets: Iterable[Target]) -> None:
        """Read into all the targets at once. No job is left running when this returns or raises."""
        futures: list[Future[list[Array]]] = []
        damaged: list[Array] = []
        batch: list[Step] = []
        small: list[Step] = []
        weight = small_bytes = 0
        try:
            for step in chain.from_iterable(map(steps, targets)):
                if step.chunk.size < SMALL_LEAF:
                    # Small chunks are read in this thread: workers would only fight over the GIL.
                    small.append(step)
                    small_bytes += step.chunk.size
                    if small_bytes >= _SMALL_BYTES or len(small) == _SMALL_CHUNKS:
                        damaged += self._read(small)
                        small, small_bytes = [], 0
                    continue
                batch.append(step)
                # Scratch memory weighs more, so that little of it is in use at a time.
                weight += step.chunk.size * (1 if isinstance(step.to, memoryview) else 4)
                # The first batches are small, so that every worker soon has one.
                if (
                    weight >= min(_BATCH_BYTES, CHUNK_SIZE * (1 + len(futures) // 4))
                    or len(batch) == _BATCH_CHUNKS
                ):
                    futures.append(workers().submit(self._read, batch))
                    batch, weight = [], 0
            damaged += self._read(batch + small)
            damaged += [array for future in futures for array in future.result()]
        finally:
            settle(futures)
        if damaged:
            raise self.damage(damaged)

    def stream(self, array: Array, selection: Selection | None = None) -> Iterator[memoryview]:
        """Yield the stored bytes in C order, a verified piece at a time. Pieces may split items."""
        if selection is None and isinstance(array.data, tuple) and len(array.data) > 1:
            yield from self._stream_chunks(array, array.data)
            return
        if not array.form.nbytes:
            return
        selection = whole(array.form.shape) if selection is None else selection
        # A piece of a sharded array may need a chunk of every shard, so take more at a time.
        size = CHUNK_SIZE * (8 if isinstance(array.data, Sharded) else 2)
        if array.form.nbytes <= size and selection == whole(array.form.shape):
            yield bytes_of(self.array(array))
            return
        for piece in pieces(shape_of(selection), size // numpy_dtype(array.form.dtype).itemsize):
            part = tuple(axis[cut] for axis, cut in zip(selection, piece, strict=True))
            yield bytes_of(self.array(array, part))

    def _stream_chunks(self, array: Array, chunks: tuple[Chunk, ...]) -> Iterator[memoryview]:
        def read(chunk: Chunk) -> memoryview:
            buffer = scratch(chunk.size)
            if self._read([Step(array, chunk, buffer)]):
                raise self.damage([array])
            return buffer

        ahead: deque[Future[memoryview]] = deque()
        try:
            for chunk in chunks:
                ahead.append(workers().submit(read, chunk))
                if len(ahead) > 1:
                    yield ahead.popleft().result()
            if ahead:
                yield ahead.popleft().result()
        finally:
            settle(list(ahead))

    def read_chunks(self, reads: Sequence[tuple[Chunk, memoryview]]) -> set[Chunk]:
        """Fill each buffer with its chunk, and return the damaged chunks."""
        if self.held:
            self.held(reads)
            return set()
        if self._copies:
            for chunk, into in reads:
                into[:] = self._copies[chunk]
            return set()
        if bad := set(read_chunks(self.store.fetch, reads)):
            with suppress(TreevaultError):  # The damage is the thing to report.
                self.store.suspect(sorted({link.pack for chunk in bad for link in chunk.links()}))
        else:
            self.store.vouch(chunk for chunk, _ in reads)
        return bad

    def _read(self, batch: list[Step]) -> list[Array]:
        """Do the steps. Returns the arrays that are damaged."""
        if not batch:
            return []
        reads = [
            (chunk, to if isinstance(to, memoryview) else scratch(chunk.size))
            for _, chunk, to in batch
        ]
        bad = self.read_chunks(reads)
        for step, read in zip(batch, reads, strict=True):
            if callable(step.to) and step.chunk not in bad:
                step.to(read[1])
        if self.progress:
            self.progress(sum(step.chunk.size for step in batch))
        return [step.array for step in batch if step.chunk in bad] if bad else []

    def damage(self, arrays: list[Array]) -> Damaged:
        bad = set(arrays)
        faults = [
            (path, f"{leaf.form}: its stored bytes are gone or fail their hash")
            for path, leaf in chain(
                leaves_with_paths(self.content.tree), self.content.files.items()
            )
            if type(leaf) is Array and leaf in bad
        ]
        return Damaged.at_each(f"{self.checkpoint.ref} is damaged", faults)

    def _copy(self, ref: Ref) -> Manifest | None:
        """Read all of a small checkpoint now, which costs less than a lease and writes nothing.

        Returns None if it is not small, or if damage or a deletion got in the way.
        """
        if (manifest := self.store.small_manifest(ref)) is None:
            return None
        chunks = None if manifest.content.parts else set(manifest.content.listed())
        if chunks is None or sum(chunk.size for chunk in chunks) > SMALL_LEAF:
            return None
        copies = {chunk: memoryview(bytearray(chunk.size)) for chunk in chunks}
        if read_chunks(manifest.fetch or self.store.fetch, list(copies.items())):
            return None
        self._copies = copies
        return manifest

    def _lease(self, ref: Ref) -> Manifest:
        def release() -> None:
            with suppress(TreevaultError):  # It expires anyway, and what was read is good.
                self.store.release(lease)

        lease = uuid.uuid4().hex
        manifest = self.store.lease(lease, ref)
        self._exits.enter_context(renewing(self.store, lease))
        self._exits.callback(release)
        return manifest
