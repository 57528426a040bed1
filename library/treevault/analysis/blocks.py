"""The quick way to measure long runs of narrow floats: in blocks that stay in the CPU's cache.

In float64, the sums and squares of floats of up to 32 bits can neither overflow nor underflow, so
nothing needs scaling. A batch with a NaN or an Inf gives None and takes the general way.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

import numpy as np

from treevault.analysis.batches import Segments
from treevault.transfer.sources import as_raw
from treevault.transfer.threads import cores, settle, workers
from treevault_schemas.tree.dtypes import NDArray, is_floating, numpy_dtype

T = TypeVar("T")
R = TypeVar("R")

_BLOCK = 2**16
_SHORTEST = 2048
"""Below this mean length of a batch's segments, a NumPy call for each segment costs too much."""
_ROW = 512
"""Short dot products lose few digits, and BLAS starts no threads of its own for them."""
_TINY = 1e-25
"""In a float32 sum of squares above this, the squares that underflowed do not matter."""


def in_workers(items: Iterable[T], work: Callable[[T], R]) -> Iterator[tuple[T, R]]:
    """Yield each item with its result, in order, while the next items are read and worked on."""
    pending: deque[tuple[T, Future[R]]] = deque()
    try:
        for item in items:
            pending.append((item, workers().submit(work, item)))
            if len(pending) > min(cores(), 4):
                yield pending[0][0], pending.popleft()[1].result()
        while pending:
            yield pending[0][0], pending.popleft()[1].result()
    finally:
        settle([future for _, future in pending])


def is_quick(segments: Segments, *dtypes: str) -> bool:
    is_narrow = all(is_floating(dtype) and numpy_dtype(dtype).itemsize <= 4 for dtype in dtypes)
    return is_narrow and bool(segments.sizes.mean() >= _SHORTEST)


@np.errstate(all="ignore")
def gaps(segments: Segments, a: NDArray, b: NDArray) -> NDArray | None:
    """Give four rows with a column for each segment: the number of elements that differ, the
    largest gap, and the sums of the squares of the gaps and of `a`."""
    rows = np.zeros((4, len(segments.sizes)))
    for segment, span, _ in _blocks(segments, 4 * _BLOCK):
        count = np.count_nonzero(as_raw(a[span]) != as_raw(b[span])) if a.dtype == b.dtype else None
        # float32 is twice as fast, and good to six digits unless its squares leave its range.
        for dtype in (np.float32, np.float64):
            old: NDArray = a[span].astype(dtype, copy=False)
            gap = np.subtract(b[span].astype(dtype, copy=False), old)
            peak, moved, held = max(gap.max(), -gap.min()), _squares(gap), _squares(old)
            if _TINY < held < np.inf and (peak == 0 or _TINY < moved < np.inf):
                break
        rows[1, segment] = max(rows[1, segment], peak)
        count = np.count_nonzero(gap) if count is None else count
        rows[:, segment] += np.array([count, 0, moved, held])
    return rows if np.isfinite(rows).all() else None


@np.errstate(all="ignore")
def bounds(segments: Segments, values: NDArray) -> NDArray | None:
    """Give each segment's lowest and highest value, as two rows."""
    rows = np.full((2, len(segments.sizes)), [[np.inf], [-np.inf]])
    for segment, span, _ in _blocks(segments, 4 * _BLOCK):
        block = values[span].astype(np.float32, copy=False)
        low, high = block.min(), block.max()
        if not (np.isfinite(low) and np.isfinite(high)):
            return None
        rows[:, segment] = min(low, rows[0, segment]), max(high, rows[1, segment])
    return rows


def moments(
    segments: Segments, values: NDArray, low: NDArray, step: NDArray, bins: int
) -> tuple[NDArray, NDArray, NDArray]:
    """Give each segment's sum, its squared distances from its mean, and its histogram.

    The values are finite. `low` and `step` say where each leaf's bins begin and how wide they are.
    """
    sums, squares, seen = np.zeros((3, len(segments.sizes)))
    counts = np.zeros((len(segments.sizes), bins + 1), np.int64)
    (wide, work), indexes = np.empty((2, _BLOCK)), np.empty(_BLOCK, np.intp)
    for segment, span, size in _blocks(segments, _BLOCK):
        wide[:size] = values[span]
        x, leaf, before = wide[:size], segments.leaves[segment], seen[segment]
        total = x.sum()
        squares[segment] += _squares(np.subtract(x, total / size, out=work[:size]))
        if before:  # Chan's formula joins the spread of two samples.
            shift = total / size - sums[segment] / before
            squares[segment] += shift * shift * before * size / (before + size)
        sums[segment] += total
        seen[segment] += size
        x -= low[leaf]
        indexes[:size] = np.divide(x, step[leaf], out=x)
        counts[segment] += np.bincount(indexes[:size], minlength=bins + 1)
    counts[:, -2] += counts[:, -1]  # The highest value belongs to the last bin.
    return sums, squares, counts[:, :-1]


def _blocks(segments: Segments, most: int) -> Iterator[tuple[int, slice, int]]:
    spans = zip(segments.starts.tolist(), segments.sizes.tolist(), strict=True)
    for segment, (start, length) in enumerate(spans):
        for at in range(start, start + length, most):
            size = min(most, start + length - at)
            yield segment, slice(at, at + size), size


def _squares(values: NDArray) -> float:
    rest = len(values) % _ROW
    head, rows = values[:rest], values[rest:].reshape(-1, _ROW)
    return float(head @ head) + float(np.vecdot(rows, rows).sum(dtype=np.float64))
