"""Planning a read: which chunks it needs, and where the bytes of each chunk go."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from treevault.transfer.boxes import (
    Selection,
    Slices,
    box,
    boxes_between,
    overlap,
    shape_of,
    span,
    view,
    whole,
)
from treevault.transfer.sources import as_raw, bytes_of
from treevault_schemas.chunks.chunk import CHUNK_SIZE, Chunk
from treevault_schemas.manifest.parts import PartedShards
from treevault_schemas.tree.arrays import Array, Shape, Shard
from treevault_schemas.tree.dtypes import DType, NDArray, numpy_dtype


class Sink(Protocol):
    """Memory that NumPy cannot address, such as a GPU's. Called from many threads."""

    def __setitem__(self, index: Slices, values: NDArray) -> None:
        """`values` has the stored item size, any dtype, and is valid only during the call."""


class Target(NamedTuple):
    """An array to read into `out`, which has the selection's shape and the stored item size."""

    array: Array
    out: NDArray | Sink
    selection: Selection | None = None


class Step(NamedTuple):
    """One chunk: read straight into a buffer, or into scratch memory that a function then uses."""

    array: Array
    chunk: Chunk
    to: memoryview | Callable[[memoryview], None]


def steps(target: Target) -> Iterable[Step]:
    """List a step for each chunk that holds any of the target's selection."""
    array, out, selection = target
    data = array.data
    is_whole = selection is None and data
    if is_whole and type(data) is tuple and type(out) is np.ndarray and out.flags.c_contiguous:
        # The first way is faster, but Python's buffers know only the plain dtypes.
        flat = out.data.cast("B") if out.dtype.kind == "u" else bytes_of(out)
        if len(data) == 1:
            return (Step(array, data[0], flat),)
        return (
            Step(array, chunk, flat[number * CHUNK_SIZE :][: chunk.size])
            for number, chunk in enumerate(data)
        )
    if not array.form.nbytes:
        return ()
    return _selected(array, out, whole(array.form.shape) if selection is None else selection)


def _selected(array: Array, out: NDArray | Sink, selection: Selection) -> Iterator[Step]:
    raw = as_raw(np.empty(0, numpy_dtype(array.form.dtype))).dtype
    tail: Shape = ()
    if isinstance(out, np.ndarray):
        # Reversed axes are read in ascending order, into a reversed view.
        out = view(
            as_raw(out), (slice(None, None, 1 if axis.step > 0 else -1) for axis in selection)
        )
        selection = tuple(axis if axis.step > 0 else axis[::-1] for axis in selection)
        if CHUNK_SIZE % raw.itemsize:  # An item may span two chunks, so count in bytes.
            tail, raw = (raw.itemsize,), np.dtype(np.uint8)
            out = out[..., None].view(raw)
    shards = array.shards
    if type(shards) is PartedShards:  # This avoids reading the other ranks' parts.
        shards = list(shards.take(shards.layout.touching(selection)))
    for shard in shards:
        shard = Shard(shard.start + (0,) * len(tail), shard.shape + tail, shard.data)
        if found := overlap(selection + whole(tail), box(shard.start, shard.shape)):
            for chunk, to in _from_shard(shard, raw, *found, out):
                yield Step(array, chunk, to)


def _from_shard(
    shard: Shard, raw: DType, taken: Selection, placed: Slices, out: NDArray | Sink
) -> Iterator[tuple[Chunk, memoryview | Callable[[memoryview], None]]]:
    """Plan the chunks of one shard. `taken` indexes the shard, and `placed` indexes `out`."""
    first, end = span(taken, shard.shape)
    flat = None
    if isinstance(out, np.ndarray) and end - first == math.prod(shape_of(taken)):
        part = view(out, placed)
        flat = bytes_of(part) if part.flags.c_contiguous else None
    per_chunk = CHUNK_SIZE // raw.itemsize
    for number in range(first // per_chunk, (end - 1) // per_chunk + 1):
        chunk = shard.data[number]
        low, high = number * per_chunk, number * per_chunk + chunk.size // raw.itemsize
        if flat is not None and first <= low and high <= end:
            yield chunk, flat[(low - first) * raw.itemsize :][: chunk.size]
            continue
        # Only a part of this chunk is wanted, so it goes through scratch memory, box by box.
        moves, offset = [], 0
        for held in boxes_between(shard.shape, low, high):
            if found := overlap(taken, held):
                source = tuple(slice(axis.start, axis.stop, axis.step) for axis in found[0])
                goal = tuple(
                    slice(p.start + s.start, p.start + s.stop)
                    for p, s in zip(placed, found[1], strict=True)
                )
                moves.append((offset, shape_of(held), source, goal))
            offset += math.prod(shape_of(held))
        if moves:
            yield chunk, partial(_scatter, raw, moves, out)


def _scatter(
    raw: DType,
    moves: list[tuple[int, Shape, Slices, Slices]],
    out: NDArray | Sink,
    data: memoryview,
) -> None:
    items = np.frombuffer(data, raw)
    for offset, shape, source, goal in moves:
        out[goal] = view(items[offset : offset + math.prod(shape)].reshape(shape), source)
