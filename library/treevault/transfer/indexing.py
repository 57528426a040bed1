"""NumPy's indexing on a stored array, reading only the chunks that hold the selected items."""

import operator
from math import prod
from typing import Any

import numpy as np

from treevault.transfer.boxes import Selection, shape_of
from treevault.transfer.plan import Target
from treevault.transfer.reader import Reader
from treevault_schemas.chunks.chunk import CHUNK_SIZE
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.dtypes import NDArray, numpy_dtype

_BLOCKS_AT_ONCE = 16


def read_index(reader: Reader, array: Array, index: Any) -> Any:
    """Return what `index` selects from the array's values, or raise what NumPy would."""
    shape, dtype = array.form.shape, numpy_dtype(array.form.dtype)
    items = [_plain(item) for item in (index if type(index) is tuple else (index,))]
    # NumPy checks the index, on an array that takes no memory.
    expected = np.broadcast_to(False, shape)[tuple(items)]
    if not expected.size:
        return np.empty(expected.shape, dtype)
    # A mask is the same as the positions of its true items.
    items = [part for item in items for part in (item.nonzero() if _is_mask(item) else [item])]
    given = sum(map(_takes_an_axis, items))
    selection: list[range] = []  # What is read: a range of each axis.
    within: list[Any] = []  # The index into what is read.
    scattered: tuple[int, NDArray] | None = None
    for item in items:
        if item is Ellipsis:
            selection += map(range, shape[len(selection) :][: len(shape) - given])
        if not _takes_an_axis(item):
            within.append(item)
            continue
        axis = range(shape[len(selection)])
        if type(item) is slice:
            taken = axis[item]
            # A step that is never taken may be too large for NumPy.
            selection.append(taken if len(taken) > 1 else range(taken.start, taken.start + 1))
            within.append(slice(None))
            continue
        positions = np.asarray(item, np.intp) % len(axis)
        if positions.ndim and scattered is None:
            scattered = len(selection), np.unique(positions)
            within.append(np.searchsorted(scattered[1], positions))
        else:
            within.append(positions - positions.min())
        selection.append(range(positions.min(), positions.max() + 1))
    selection += map(range, shape[len(selection) :])
    if scattered is None:
        return reader.array(array, tuple(selection))[tuple(within)]
    return _read_rows(reader, array, tuple(selection), *scattered)[tuple(within)]


def _read_rows(reader: Reader, array: Array, box: Selection, axis: int, rows: NDArray) -> NDArray:
    """Read the ascending `rows` of one axis. Those that lie in one chunk are read as one block."""
    dtype, shape = numpy_dtype(array.form.dtype), shape_of(box)
    stride = prod(array.form.shape[axis + 1 :]) * dtype.itemsize
    groups = np.split(rows, np.flatnonzero(np.diff(rows * stride // CHUNK_SIZE)) + 1)
    out = np.empty((*shape[:axis], len(rows), *shape[axis + 1 :]), dtype)
    done = 0
    for first in range(0, len(groups), _BLOCKS_AT_ONCE):
        batch = groups[first : first + _BLOCKS_AT_ONCE]
        boxes = [(*box[:axis], range(g[0], g[-1] + 1), *box[axis + 1 :]) for g in batch]
        blocks = [np.empty(shape_of(each), dtype) for each in boxes]
        reader.fill(Target(array, block, each) for block, each in zip(blocks, boxes, strict=True))
        for group, block in zip(batch, blocks, strict=True):
            picked = block.take(group - group[0], axis)
            np.moveaxis(out, axis, 0)[done : done + len(group)] = np.moveaxis(picked, axis, 0)
            done += len(group)
    return out


def _plain(item: Any) -> Any:
    """Turn a list, or another framework's array, into one of NumPy's."""
    if item is None or item is Ellipsis or type(item) in (slice, int):
        return item
    values = np.asarray(item)
    if not values.ndim and values.dtype.kind in "iu":
        return operator.index(values)
    return values.astype(np.intp) if type(item) in (list, tuple) and not values.size else values


def _is_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype == bool and item.ndim > 0


def _takes_an_axis(item: Any) -> bool:
    return type(item) in (slice, int) or (isinstance(item, np.ndarray) and item.ndim > 0)
