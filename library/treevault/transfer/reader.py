"""One leased checkpoint, whose arrays the workers read and verify."""

import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Self

import numpy as np

from treevault.transfer.boxes import Selection, pieces, shape_of, whole
from treevault.transfer.plan import Step, Target, steps
from treevault.transfer.sources import bytes_of
from treevault.transfer.threads import renewing, settle, workers
from treevault_schemas.arrays import Array, Sharded
from treevault_schemas.chunks import CHUNK_SIZE, Blob, Extent, scratch
from treevault_schemas.dtypes import NDArray, numpy_dtype
from treevault_schemas.errors import Damaged, TreevaultError
from treevault_schemas.limits import MiB
from treevault_schemas.paths import leaves_with_paths
from treevault_schemas.refs import Ref
from treevault_schemas.store import Manifest, Store

_BATCH_BYTES = 16 * MiB
_BATCH_BLOBS = 256


class Reader:
    """Use it in a `with` block, from one thread at a time. Damage raises, naming the leaves."""

    def __init__(self, store: Store, what: Ref | Manifest) -> None:
        """A manifest that is at hand is read without a lease, which would decode it again."""
        self.store = store
        self.progress: Callable[[int], None] | None = None
        self._last_pack: tuple[Blob, memoryview] | None = None
        self._exits = ExitStack()
        manifest = what if isinstance(what, Manifest) else self._lease(what)
        self.checkpoint, self.content = manifest.checkpoint, manifest.content

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._exits.close()

    def array(self, array: Array, selection: Selection | None = None) -> NDArray:
        """The stored values in new C-order memory, with one axis for each of the array's."""
        shape = array.form.shape if selection is None else shape_of(selection)
        out = np.empty(shape, numpy_dtype(array.form.dtype))
        self.fill([Target(array, out, selection)])
        return out

    def fill(self, targets: Iterable[Target]) -> None:
        """Read into all the targets at once. No job is left running when this returns or raises."""
        packs: dict[Blob, list[Step]] = {}
        futures: list[Future[list[Array]]] = []
        batch: list[Step] = []
        weight = 0
        try:
            for target in targets:
                for step in steps(target):
                    if step.extent.hash != step.extent.blob.hash:
                        packs.setdefault(step.extent.blob, []).append(step)
                        continue
                    batch.append(step)
                    # Scratch memory weighs more, so that little of it is in use at a time.
                    weight += step.extent.size * (1 if isinstance(step.to, memoryview) else 4)
                    if (
                        weight >= min(_BATCH_BYTES, CHUNK_SIZE * (1 + len(futures) // 4))
                        or len(batch) == _BATCH_BLOBS
                    ):
                        futures.append(workers().submit(self._read, batch))
                        batch, weight = [], 0
            if batch and (futures or packs):
                futures.append(workers().submit(self._read, batch))
                batch = []
            damaged = self._read(batch) + self._read_packs(packs)
            damaged += [array for future in futures for array in future.result()]
        finally:
            settle(futures)
        if damaged:
            raise self.damage(damaged)

    def stream(self, array: Array, selection: Selection | None = None) -> Iterator[memoryview]:
        """The stored bytes in C order, a verified piece at a time. Pieces may split an item."""
        if (
            selection is None
            and isinstance(array.data, tuple)
            and not isinstance(array.data, Extent)
        ):
            yield from self._stream_blobs(array, array.data)
            return
        if not array.form.nbytes:
            return
        selection = whole(array.form.shape) if selection is None else selection
        # A piece of a sharded array may need a blob of every shard, so take more at a time.
        size = CHUNK_SIZE * (8 if isinstance(array.data, Sharded) else 2)
        if array.form.nbytes <= size and selection == whole(array.form.shape):
            yield bytes_of(self.array(array))
            return
        for piece in pieces(shape_of(selection), size // numpy_dtype(array.form.dtype).itemsize):
            part = tuple(axis[cut] for axis, cut in zip(selection, piece, strict=True))
            yield bytes_of(self.array(array, part))

    def _stream_blobs(self, array: Array, blobs: tuple[Blob, ...]) -> Iterator[memoryview]:
        def read(blob: Blob) -> memoryview:
            buffer = scratch(blob.size)
            if self._read([Step(array, Extent.of(blob), buffer)]):
                raise self.damage([array])
            return buffer

        ahead: deque[Future[memoryview]] = deque()
        try:
            for blob in blobs:
                ahead.append(workers().submit(read, blob))
                if len(ahead) > 1:
                    yield ahead.popleft().result()
            if ahead:
                yield ahead.popleft().result()
        finally:
            settle(list(ahead))

    def _read(self, batch: list[Step]) -> list[Array]:
        """Do the steps. Returns the arrays that are damaged."""
        if not batch:
            return []
        reads = [
            (extent, to if isinstance(to, memoryview) else scratch(extent.size))
            for _, extent, to in batch
        ]
        bad = set(self.store.read(reads))
        for (_, extent, to), (_, buffer) in zip(batch, reads, strict=True):
            if callable(to) and extent not in bad:
                to(buffer)
        if self.progress:
            self.progress(sum(step.extent.size for step in batch))
        return [step.array for step in batch if step.extent in bad]

    def _read_packs(self, packs: dict[Blob, list[Step]]) -> list[Array]:
        """Small leaves are copied out in this thread: workers would only fight over the GIL."""
        damaged: list[Array] = []
        blobs = list(packs)
        for at in range(0, len(blobs), 8):
            held = dict([self._last_pack] if self._last_pack else [])
            reads = [
                (Extent.of(blob), scratch(blob.size))
                for blob in blobs[at : at + 8]
                if blob not in held
            ]
            bad = self.store.read(reads) if reads else []
            held.update({extent.blob: buffer for extent, buffer in reads if extent not in bad})
            for blob in blobs[at : at + 8]:
                if blob not in held:
                    # Each leaf has a hash of its own, so those beside the damage still load.
                    damaged += self._read(packs[blob])
                    continue
                data = held[blob]
                self._last_pack = blob, data
                for _, (_, offset, size, _), to in packs[blob]:
                    if isinstance(to, memoryview):
                        to[:] = data[offset : offset + size]
                    else:
                        to(data[offset : offset + size])
        return damaged

    def damage(self, arrays: list[Array]) -> Damaged:
        bad = set(arrays)
        faults = [
            (path, f"{leaf.form}: its stored bytes are gone or fail their hash")
            for path, leaf in leaves_with_paths(self.content.tree)
            if type(leaf) is Array and leaf in bad
        ]
        return Damaged.at_each(f"{self.checkpoint.ref} is damaged", faults)

    def _lease(self, ref: Ref) -> Manifest:
        def release() -> None:
            with suppress(TreevaultError):  # It expires anyway, and what was read is good.
                self.store.release(lease)

        lease = uuid.uuid4().hex
        manifest = self.store.lease(lease, ref)
        self._exits.enter_context(renewing(self.store, lease))
        self._exits.callback(release)
        return manifest
