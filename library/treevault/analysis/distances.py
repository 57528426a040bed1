"""How far apart two arrays or two numbers are.

An element that is NaN on both sides, or the same infinity, has not moved and is left out of both
norms. Any other NaN or Inf goes into the figures, as it would in arithmetic.
"""

import cmath
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from treevault.analysis import blocks
from treevault.analysis.batches import (
    Segments,
    batch_size,
    batches,
    exponents,
    grouped,
    numbers,
    read,
)
from treevault.transfer.reader import Reader
from treevault.transfer.sources import as_raw
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.dtypes import NDArray
from treevault_schemas.tree.nodes import Tree


class Distance(NamedTuple):
    """The fields of a Change from `elements` to `norm`, in its order."""

    elements: int | None = None
    max_abs: float | None = None
    relative: float | None = None
    distance: float | None = None
    norm: float | None = None


class _Norms:
    """The Euclidean norms of many leaves, each as a sum of squares and a power of two, since the
    squares of large or tiny values do not fit a float."""

    def __init__(self, count: int) -> None:
        self.squares = np.zeros(count)
        self.exponents = np.full(count, -(2**20))

    def add(self, segments: Segments, magnitudes: NDArray, shift: NDArray | int = 0) -> None:
        """Take in `magnitudes * 2**shift`, overwriting them."""
        found = exponents(segments.reduce(np.maximum, magnitudes))
        magnitudes *= segments.spread(np.ldexp(magnitudes.dtype.type(1), -found))
        squares = segments.reduce(np.add, np.square(magnitudes, out=magnitudes))
        self.add_squares(segments.leaves, squares, found + shift)

    def add_squares(self, leaves: NDArray, squares: NDArray, found: NDArray) -> None:
        """Take in sums of the squares of values that were divided by `2**found`."""
        before = self.exponents[leaves]
        np.maximum.at(self.exponents, leaves, found)
        now = self.exponents[leaves]
        self.squares[leaves] = np.ldexp(self.squares[leaves], 2 * (before - now))
        np.add.at(self.squares, leaves, np.ldexp(squares, 2 * (found - now)))

    def values(self) -> NDArray:
        norms: NDArray = np.ldexp(np.sqrt(self.squares), self.exponents)
        return norms

    def over(self, other: "_Norms") -> NDArray:
        ratios = np.ldexp(np.sqrt(self.squares / other.squares), self.exponents - other.exponents)
        return np.where(self.squares == 0, 0, ratios)


@np.errstate(all="ignore")
def array_distances(
    readers: Sequence[Reader],
    pairs: Sequence[tuple[Tree, Tree]],
    dtypes: tuple[str, str],
    numeric: bool,
    advance: Callable[[int], None],
) -> list[Distance]:
    """Measure pairs of arrays of one shape. One may be a Zero. `advance` counts the bytes read."""
    sides = list(zip(*pairs, strict=True))
    elements = np.zeros(len(pairs), np.int64)
    largest: NDArray | None = None
    distances, norms = _Norms(len(pairs)), _Norms(len(pairs))
    covered = [b if type(b) is Array else a for a, b in pairs]

    def reads() -> Iterator[tuple[Segments, NDArray, NDArray]]:
        for batch in batches(covered, batch_size(*dtypes)):
            a, b = (read(readers[side], sides[side], batch, dtypes[side]) for side in (0, 1))
            yield Segments.of(batch), a, b

    def quickly(batch: tuple[Segments, NDArray, NDArray]) -> NDArray | None:
        return blocks.gaps(*batch) if blocks.is_quick(batch[0], *dtypes) else None

    for (segments, a, b), rows in blocks.in_workers(reads(), quickly):
        advance(a.nbytes + b.nbytes)
        if rows is not None:
            largest = np.zeros(len(pairs)) if largest is None else largest
            np.add.at(elements, segments.leaves, rows[0].astype(np.int64))
            np.maximum.at(largest, segments.leaves, rows[1])
            distances.add_squares(segments.leaves, rows[2], np.zeros(len(rows[2]), int))
            norms.add_squares(segments.leaves, rows[3], np.zeros(len(rows[3]), int))
            continue
        differing = as_raw(a) != as_raw(b) if dtypes[0] == dtypes[1] else None
        if numeric:
            a, b = numbers(a, dtypes[0]), numbers(b, dtypes[1])
            exact = np.result_type(a, b).kind in "iu"
            gaps, sizes, shift = _integer_gaps(a, b) if exact else _float_gaps(segments, a, b)
            differing = gaps != 0 if differing is None else differing
            peaks = segments.reduce(np.maximum, gaps)
            peaks = peaks if exact else np.ldexp(peaks, shift).astype(np.float64)
            largest = np.zeros(len(pairs), peaks.dtype) if largest is None else largest
            np.maximum.at(largest, segments.leaves, peaks)
            distances.add(segments, gaps.astype(sizes.dtype, copy=False), shift)
            norms.add(segments, sizes, shift)
        assert differing is not None
        np.add.at(elements, segments.leaves, segments.count(differing))
    if largest is None:
        return [Distance(count) for count in elements.tolist()]
    columns = elements, largest, distances.over(norms), distances.values(), norms.values()
    return [Distance(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]


@np.errstate(all="ignore")
def array_norms(reader: Reader, arrays: Sequence[Array]) -> dict[int, float]:
    """Measure the finite values of floating-point arrays. The keys are the arrays' ids."""
    found: dict[int, float] = {}
    for dtype, group in grouped(list(dict.fromkeys(arrays)), lambda a: a.form.dtype).items():
        norms = _Norms(len(group))
        for batch in batches(group, batch_size(dtype)):
            values = numbers(read(reader, group, batch, dtype), dtype)
            sizes = abs(values.astype(np.result_type(values, np.float64), copy=False))
            sizes[~np.isfinite(sizes)] = 0
            norms.add(Segments.of(batch), sizes)
        found.update(zip(map(id, group), norms.values().tolist(), strict=True))
    return found


def _integer_gaps(a: NDArray, b: NDArray) -> tuple[NDArray, NDArray, NDArray | int]:
    # Wrapping around in uint64 gives the exact gap, even from -2**63 to 2**63 - 1.
    gaps = np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)
    return gaps, abs(a.astype(np.float64)), 0


def _float_gaps(
    segments: Segments, a: NDArray, b: NDArray
) -> tuple[NDArray, NDArray, NDArray | int]:
    """Return `|b - a|` and `|a|`, each divided by 2**shift, and the shift of each segment."""
    wide = np.result_type(a, b, np.float64)
    a = a.astype(wide, copy=False)
    gaps, sizes = abs(b - a), abs(a)
    if np.isfinite(gaps).all() and np.isfinite(sizes).all():
        return gaps, sizes, 0
    overflowed = np.isfinite(a) & np.isfinite(b) & (np.isinf(gaps) | np.isinf(sizes))
    shift = np.where(segments.count(overflowed) > 0, 2, 0)
    still = ~np.isfinite(a) & ((a == b) | (np.isnan(a) & np.isnan(b)))
    if shift.any():
        factor = segments.spread(0.5**shift)
        gaps, sizes = abs(b * factor - a * factor), abs(a * factor)
    gaps[still] = 0
    sizes[~np.isfinite(a)] = 0
    return gaps, sizes, shift


def scalar_distance(a: Any, b: Any) -> Distance:
    """Measure two scalars. The result has no figures unless both are numbers.

    >>> scalar_distance(2**70, 2**70 + 1).max_abs, scalar_distance(0.5, 0.25).relative
    (1, 0.5)
    """
    if not (isinstance(a, int | float | complex) and isinstance(b, int | float | complex)):
        return Distance()
    if isinstance(a, int) and isinstance(b, int):
        gap, norm = abs(b - a), abs(a)
        return Distance(None, gap, ratio(gap, norm), ratio(gap, 1), ratio(norm, 1))
    a, b = (ratio(x, 1) if isinstance(x, int) else x for x in (a, b))
    if cmath.isnan(a) and cmath.isnan(b):
        return Distance(None, 0.0, 0.0, 0.0, 0.0)
    distance = math.hypot(b.real - a.real, b.imag - a.imag)
    size = math.hypot(a.real, a.imag) if cmath.isfinite(a) else 0.0
    if math.isinf(distance) and size:
        half = math.hypot(b.real / 2 - a.real / 2, b.imag / 2 - a.imag / 2)
        return Distance(None, distance, half / size * 2, distance, size)
    return Distance(None, distance, ratio(distance, size), distance, size)


def ratio(top: float, bottom: float) -> float:
    """Divide, with infinity where Python would raise, and 0 for 0 / 0."""
    try:
        return top / bottom
    except (OverflowError, ZeroDivisionError):
        return math.inf if top > 0 else -math.inf if top < 0 else float(top)
