"""Arrays as numbers, a few megabytes at a time.

A batch is one flat array with many small leaves in it, or one box of a large leaf. So NumPy is
called once a batch and not once a leaf, and memory does not grow with the size of a leaf.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from treevault.transfer.boxes import Selection, box, shape_of
from treevault.transfer.plan import Target
from treevault.transfer.reader import Reader
from treevault_schemas.limits import MiB
from treevault_schemas.tree.arrays import Array, Form, Sharded
from treevault_schemas.tree.dtypes import NUMERIC, NDArray, is_floating, numpy_dtype
from treevault_schemas.tree.nodes import Tree

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

_BATCH_BYTES = 8 * MiB
_BATCH_PARTS = 8192


class ArrayPart(NamedTuple):
    leaf: int
    """The index of the part's array among the batched arrays."""
    selection: Selection | None
    size: int


@dataclass(frozen=True)
class Segments:
    """The division of a flat array among leaves. No segment is empty; a leaf may have several."""

    leaves: NDArray
    sizes: NDArray

    @classmethod
    def of(cls, batch: Sequence[ArrayPart]) -> "Segments":
        return cls(np.array([part.leaf for part in batch]), np.array([part.size for part in batch]))

    @cached_property
    def starts(self) -> NDArray:
        starts: NDArray = np.cumsum(self.sizes) - self.sizes
        return starts

    def reduce(self, function: np.ufunc, values: NDArray) -> NDArray:
        """Reduce each segment of `values` to one result."""
        return function.reduceat(values, self.starts)

    def count(self, mask: NDArray) -> NDArray:
        if len(self.sizes) == 1:
            return np.array([np.count_nonzero(mask)])
        return np.add.reduceat(mask, self.starts, dtype=np.int64)

    def spread(self, values: NDArray) -> NDArray:
        """Make one value for each segment broadcast against the flat array."""
        return values if len(values) == 1 else np.repeat(values, self.sizes)

    def pick(self, values: NDArray) -> NDArray:
        """Make one value for each leaf broadcast against the flat array."""
        return self.spread(values[self.leaves])

    def where(self, mask: NDArray) -> "Segments":
        """Return the segments of `flat[mask]`."""
        sizes = self.count(mask)
        return Segments(self.leaves[sizes > 0], sizes[sizes > 0])


def is_numeric(form: Form) -> bool:
    return form.framework != "bytes" and (form.dtype in NUMERIC or form.dtype == "complex32")


def is_inexact(form: Form) -> bool:
    """Whether the dtype is a real or a complex floating-point one."""
    return is_floating(form.dtype) or form.dtype.startswith("complex")


def grouped(items: Sequence[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def batch_size(*dtypes: str) -> int:
    """Give the most elements in a batch. Narrow dtypes count as float32, since they are widened."""
    return max(1, _BATCH_BYTES // max(4, *(numpy_dtype(dtype).itemsize for dtype in dtypes)))


def batches(arrays: Sequence[Array], limit: int) -> Iterator[list[ArrayPart]]:
    """Cover every element once, with at most `limit` in a batch. No part spans two shards."""
    batch: list[ArrayPart] = []
    held = 0
    for leaf, array in enumerate(arrays):
        for part in _parts(leaf, array, limit):
            if held + part.size > limit or len(batch) == _BATCH_PARTS:
                yield batch
                batch, held = [], 0
            batch.append(part)
            held += part.size
    if batch:
        yield batch


def cut(leaf: int, selection: Selection, limit: int) -> Iterator[ArrayPart]:
    """Cut a box into parts of at most `limit` elements, in C order.

    >>> [part.selection for part in cut(0, (range(3), range(4)), limit=8)]
    [(range(0, 2), range(0, 4)), (range(2, 3), range(0, 4))]
    """
    size = math.prod(shape_of(selection))
    if size > limit:
        axis = next(axis for axis, taken in enumerate(selection) if len(taken) > 1)
        taken = selection[axis]
        rows = max(1, limit // (size // len(taken)))
        for at in range(0, len(taken), rows):
            smaller = (*selection[:axis], taken[at : at + rows], *selection[axis + 1 :])
            yield from cut(leaf, smaller, limit)
    elif size:
        yield ArrayPart(leaf, selection, size)


def _parts(leaf: int, array: Array, limit: int) -> Iterator[ArrayPart]:
    size = math.prod(array.form.shape)
    if 0 < size <= limit and not isinstance(array.data, Sharded):
        yield ArrayPart(leaf, None, size)
    else:
        for shard in array.shards:
            yield from cut(leaf, box(shard.start, shard.shape), limit)


def read(reader: Reader, leaves: Sequence[Tree], batch: Sequence[ArrayPart], dtype: str) -> NDArray:
    """Read the parts' values into one flat array. A leaf that is a Zero gives zeros."""
    flat = np.empty(sum(part.size for part in batch), numpy_dtype(dtype))

    def targets() -> Iterator[Target]:
        at = 0
        for leaf, selection, size in batch:
            if type(array := leaves[leaf]) is Array:
                shape = array.form.shape if selection is None else shape_of(selection)
                yield Target(array, flat[at : at + size].reshape(shape), selection)
            else:
                flat[at : at + size].view(np.uint8)[:] = 0
            at += size

    reader.fill(targets())
    return flat


def numbers(stored: NDArray, dtype: str) -> NDArray:
    """Convert stored values to a dtype with which NumPy computes well."""
    if dtype == "complex32":
        return stored.view(np.float16).astype(np.float32).view(np.complex64)
    if is_floating(dtype) and stored.itemsize < 4:
        return stored.astype(np.float32)
    if dtype in ("bool", "int2", "int4", "uint2", "uint4"):
        return stored.astype(np.int8)
    return stored


def exponents(peaks: NDArray) -> NDArray:
    """For each peak, find the n for which dividing by 2**n brings it near 1.

    That division is exact, and keeps sums and squares clear of overflow and underflow.
    """
    info = np.finfo(peaks.dtype)
    found: NDArray = np.where(peaks == 0, info.minexp, np.frexp(peaks)[1])
    return np.clip(found, info.minexp, info.maxexp - 2)
