"""One upload: arrays are cut into pieces, which the workers store, and are then committed."""

import time
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Self

from treevault.transfer.sources import Origin, Source, in_chunks
from treevault.transfer.threads import cores, renewing, settle, workers
from treevault_schemas.chunks.chunk import CHUNK_SIZE, SMALL_LEAF, Buffer, Chunk, Piece, chunk_hash
from treevault_schemas.chunks.slots import Slots
from treevault_schemas.errors import InvalidInput, NotFound, TooLarge, TreevaultError
from treevault_schemas.limits import DEFAULT_LIMITS, Limits, MiB
from treevault_schemas.manifest.content import Content
from treevault_schemas.manifest.files import file_form
from treevault_schemas.runs.checkpoints import MAX_PARENTS, Checkpoint, Commit, Plan, as_ref
from treevault_schemas.store import Store, Upload
from treevault_schemas.tree.arrays import Array, Form, Shape, Shard, Sharded
from treevault_schemas.tree.dtypes import numpy_dtype
from treevault_schemas.tree.scalars import Json

_BATCH_PIECES = 16_384
_MEMORY = 64 * MiB


@dataclass(slots=True)
class _Batch:
    """What one worker stores at a time."""

    pieces: list[Piece] = field(default_factory=list)
    arrays: list[Array] = field(default_factory=list)
    """The array that each piece belongs to."""
    nbytes: int = 0
    copied: int = 0
    """The bytes that exist only for this batch."""


class Writer:
    """Use it in a `with` block, from one thread. Leaving without a commit abandons the upload.

    The Arrays that it returns learn where their bytes are at `flush` or `commit`.
    """

    def __init__(
        self,
        store: Store,
        upload: str | None = None,
        *,
        run: str | None = None,
        repeats: bool = False,
        compress: bool = False,
        part: int | None = None,
        plan: Plan | None = None,
        invitation: Json = None,
        limits: Limits = DEFAULT_LIMITS,
        memory: int | None = None,
        progress: Callable[[int], None] | None = None,
        spare_a_core: bool = False,
    ) -> None:
        """Begin an upload, or join one.

        Args:
            store: Where the chunks go.
            upload: The upload's id. By default, a new one.
            run: The run whose latest checkpoint has the bases for patches.
            repeats: As for `Store.upload`.
            compress: Whether to compress chunks.
            part: This process's rank, if it saves with others.
            plan: As for `Store.upload`.
            invitation: Write into another process's upload, which only that process can commit.
            limits: The limits on a checkpoint's size.
            memory: The most bytes that may be held in copies at one time.
            progress: Called with the size of each batch that has been stored.
            spare_a_core: Keep the workers from using every core, because training goes on.
        """
        self.store, self.upload, self.limits = store, upload or uuid.uuid4().hex, limits
        self._upload: Upload | None = None
        if invitation is None:
            self._upload = store.upload(self.upload, run, repeats=repeats, part=part, plan=plan)
        self._share = self._upload or store.join(
            self.upload, run or "", invitation, repeats=repeats, part=part or 0, plan=plan
        )
        self._put, self._compress, self._progress = self._share.put, compress, progress
        self._memory = memory or max(_MEMORY, self._share.batch_bytes * 5 // 2)
        self._total = self._batches = 0
        self._spare_a_core, self._cpu_seconds, self._seconds = spare_a_core, 1e-9, 1e-9
        self._slots = Slots()
        # Small pieces go together, since the hint for one of them has to lead to the others.
        self._small, self._large = _Batch(), _Batch()
        self._running: deque[tuple[Future[list[Chunk]], _Batch]] = deque()
        self._chunks: dict[Array, list[Chunk]] = {}
        self._sharded: list[tuple[Array, Sharded, list[tuple[Shape, Array]]]] = []
        self._origins: dict[tuple[int, str], tuple[bool, str | None]] = {}
        """For each lazy tree's checkpoint: whether it is in this store, and its ref as a parent."""
        self._inline: list[Piece] = []
        self._begun = False
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        if self._upload:
            self._exits.enter_context(renewing(self.store, self.upload))
        return self

    def __exit__(self, *_: object) -> None:
        with self._exits:
            settle([future for future, _ in self._running])
            self._share.close()
            if self._begun and self._upload:
                with suppress(TreevaultError):  # It expires anyway; keep the first error in view.
                    self.store.release(self.upload)

    @classmethod
    def hasher(cls, store: Store) -> "Writer":
        """Make a writer that stores nothing, and gives chunks that have only a hash and a size."""
        hasher = cls(store, invitation={})
        hasher._put = _unplaced
        return hasher

    def invite(self, ranks: int) -> list[Json]:
        """Make an invitation for each rank, this one too. See `Upload.invite`."""
        assert self._upload
        self._begun |= ranks > 1
        return self._upload.invite(ranks) if ranks > 1 else [None]

    def findings(self) -> Json:
        return self._share.findings()

    def hear(self, findings: Sequence[Json]) -> None:
        assert self._upload
        self._upload.hear(findings)

    def text(self, text: bytes) -> Array:
        """Take a part of a manifest, which is compressed and has no slots."""
        array = Array(file_form(len(text)), ())
        self._chunks[array] = []
        for part in in_chunks([text]):
            self._add(self._large, array, Piece(part, compress=True), len(part))
        return array

    def array(self, form: Form, source: Source, start: Shape = ()) -> Array:
        """Take all of `source` now. A caller that learns the dtype later may replace `form`."""
        array, nbytes = Array(form, ()), form.nbytes
        self._total += nbytes
        if self._total > self.limits.checkpoint_bytes:
            raise TooLarge(
                f"the checkpoint passes the limit of {self.limits.checkpoint_bytes} bytes"
            )
        if source.origin and self._is_here(source.origin):
            if nbytes >= SMALL_LEAF:
                self._slots.next(nbytes, start)  # The arrays after it keep their slots.
            array.data = source.origin.chunks
            return array
        if nbytes < SMALL_LEAF:
            buffers = source.buffers
            is_ready = source.stable and type(buffers) is tuple and len(buffers) == 1
            data = next(iter(buffers)) if is_ready else b"".join(buffers)
            _check_size(form, nbytes, len(data))
            if nbytes:
                piece = Piece(data, _width(form), True) if self._compress else Piece(data)
                self._add(self._small, array, piece, nbytes)
            return array
        self._chunks[array] = []
        name, width, given = self._slots.next(nbytes, start), _width(form), 0
        for number, part in enumerate(in_chunks(source.buffers)):
            given += len(part)
            if given > nbytes or (given < nbytes and len(part) < CHUNK_SIZE):
                continue  # It is about to be refused, and may not hold whole items.
            volatile = source.borrowed and not source.stable and type(part) is memoryview
            piece = Piece(part, width, self._compress, f"{name}{number}", volatile)
            self._add(self._large, array, piece, 0 if source.borrowed else len(part))
        _check_size(form, nbytes, given)
        return array

    def sharded(
        self, form: Form, layout: Sharded, shards: Iterable[tuple[Shape, Shape, Source]]
    ) -> Array:
        """Take (start, shape, source) shards. `layout` gives the mesh and the spec."""
        parts = [
            (start, self.array(Form(form.dtype, shape), source, start))
            for start, shape, source in shards
        ]
        array = Array(form, layout)
        self._sharded.append((array, layout, parts))
        return array

    def look_up(self, wanted: Sequence[tuple[str, int, str]]) -> list[Chunk | None]:
        """For each hash, size and slot, find the chunk if the store has it."""
        assert self._upload
        self._begun = True
        return [chunk for chunk, _, _ in self._upload.look_up(wanted)]

    def chunk(self, form: Form, data: Buffer, slot: str) -> Array:
        """Take one chunk of an array of this form. The result learns of that chunk alone."""
        array, piece = Array(form, ()), Piece(data, _width(form), self._compress, slot)
        self._add(self._small if len(data) < SMALL_LEAF else self._large, array, piece, len(data))
        return array

    def flush(self) -> None:
        """Wait until every chunk is durable in the store."""
        self.drain()
        self._share.flush()

    def keep_for_commit(self) -> None:
        """If all that was taken is small, send it with the commit. Take nothing after this."""
        is_small = not self._large.pieces and 0 < self._small.nbytes <= SMALL_LEAF
        if is_small and not self._begun:  # Asking what is stored would cost more than sending.
            self._inline = self._small.pieces
            self._place(self._small, _unplaced(self._inline))
            self._small = _Batch()

    def commit(self, commit: Commit, content: Content) -> Checkpoint:
        assert self._upload
        if not commit.parents:
            parents = dict.fromkeys(ref for here, ref in self._origins.values() if here and ref)
            commit = replace(commit, parents=tuple(parents)[:MAX_PARENTS])
        self.keep_for_commit()
        self.drain()
        self._begun = True
        checkpoint = self._upload.commit(commit, content, self._inline)
        self._begun = False
        for warning in checkpoint.warnings:
            warnings.warn(warning, stacklevel=4)
        return checkpoint

    def hand_over(self) -> None:
        """Flush, and leave the upload open on exit: whoever shares its id will commit it."""
        self.flush()
        self._begun = False

    def take_over(self) -> None:
        """Continue an upload that was handed over, so that leaving without a commit abandons it."""
        self._begun = True

    def _is_here(self, origin: Origin) -> bool:
        """Tell whether the chunks of a lazy array lie in this store, so that none has to move."""
        key = id(origin.store), origin.checkpoint.id
        if key not in self._origins:
            is_same, parent = origin.store is self.store, None
            if is_same or origin.store.summary().id == self.store.summary().id:
                with suppress(NotFound):  # It may have been deleted under its lease.
                    parent = self.store.checkpoint(as_ref(origin.checkpoint)).pinned
            # Another handle counts only if it sees the checkpoint: a folder copied by hand has the
            # same id, but lacks the packs that were written afterwards.
            self._origins[key] = is_same or parent is not None, parent
        return self._origins[key][0]

    def _add(self, batch: _Batch, array: Array, piece: Piece, copied: int) -> None:
        batch.pieces.append(piece)
        batch.arrays.append(array)
        batch.nbytes += len(piece.data)
        batch.copied += copied
        # Batches start small, so that the store has work from the first moment.
        size = min(self._share.batch_bytes, 2 * CHUNK_SIZE << min(self._batches, 8))
        if (
            batch.nbytes >= size
            or batch.copied >= self._memory // 4
            or len(batch.pieces) == _BATCH_PIECES
        ):
            self._submit(batch)

    def _submit(self, batch: _Batch) -> None:
        if not batch.pieces:
            return
        self._small, self._large = (
            _Batch() if b is batch else b for b in (self._small, self._large)
        )
        self._begun = True
        self._batches += 1
        while self._spare_a_core and len(self._running) >= self._most_running():
            self._wait_for_oldest()
        self._running.append((workers().submit(self._store, batch), batch))
        while (
            len(self._running) > 2 * workers().count
            or sum(running.copied for _, running in self._running) > self._memory * 3 // 4
        ):
            self._wait_for_oldest()

    def _most_running(self) -> int:
        """Count the batches that all cores but one can run. Those that mostly wait need little."""
        return max(1, int((cores() - 1) * self._seconds / self._cpu_seconds))

    def _store(self, batch: _Batch) -> list[Chunk]:
        pieces, batch.pieces = batch.pieces, []
        began, cpu = time.perf_counter(), time.thread_time()
        chunks = self._put(pieces)
        self._seconds += time.perf_counter() - began
        self._cpu_seconds += time.thread_time() - cpu
        if self._progress:
            self._progress(batch.nbytes)
        return chunks

    def _wait_for_oldest(self) -> None:
        future, batch = self._running[0]
        self._place(batch, future.result())
        self._running.popleft()

    def _place(self, batch: _Batch, chunks: Sequence[Chunk]) -> None:
        for array, chunk in zip(batch.arrays, chunks, strict=True):
            if array in self._chunks:
                self._chunks[array].append(chunk)
            else:
                array.data = (chunk,)

    def drain(self) -> None:
        """Wait until every Array has its chunks, which need not be durable yet."""
        self._submit(self._small)
        self._submit(self._large)
        while self._running:
            self._wait_for_oldest()
        for array, chunks in self._chunks.items():
            array.data = tuple(chunks)
        for array, layout, parts in self._sharded:
            shards = tuple(Shard(start, part.form.shape, part.chunks()) for start, part in parts)
            array.data = Sharded(shards, layout.mesh, layout.spec)
        self._chunks, self._sharded = {}, []


def _unplaced(pieces: Sequence[Piece]) -> list[Chunk]:
    """Chunks without a pack, each with its piece's number as its offset."""
    return [
        Chunk(chunk_hash(piece.data), len(piece.data), "", number, len(piece.data))
        for number, piece in enumerate(pieces)
    ]


def _width(form: Form) -> int:
    size = numpy_dtype(form.dtype).itemsize
    return size if size in (2, 4, 8) else 1


def _check_size(form: Form, needed: int, given: int) -> None:
    if given != needed:
        raise InvalidInput(f"{form} needs {needed} bytes, but {given} were given")
