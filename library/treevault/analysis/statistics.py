"""Statistics of each leaf, in two passes: the first finds the range that the second needs."""

import cmath
import math
import sys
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
    is_numeric,
    numbers,
    read,
)
from treevault.analysis.places import type_of
from treevault.analysis.results import LeafStats
from treevault.transfer.progress import progress
from treevault.transfer.reader import Reader
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.dtypes import NDArray, numpy_dtype
from treevault_schemas.tree.nodes import Tree, form_of

BINS = 32

Advance = Callable[[int], None]


class Survey(NamedTuple):
    """What the first pass finds. Each field has one entry for each array."""

    nan: NDArray
    inf: NDArray
    negative_inf: NDArray
    finite: NDArray
    low: NDArray
    high: NDArray


def leaf_stats(reader: Reader, places: Sequence[tuple[str, Tree]]) -> list[LeafStats]:
    """Describe the values of these leaves and Zeros. Tied arrays are read once."""
    arrays = [leaf for _, leaf in places if type(leaf) is Array and is_numeric(leaf.form)]
    arrays = list(dict.fromkeys(arrays))
    figures: dict[Array, tuple[Any, ...]] = {}
    total = 2 * sum(array.form.nbytes for array in arrays)
    with progress(f"Reading {reader.checkpoint.ref}", total) as advance:
        for group in grouped(arrays, lambda array: array.form.dtype).values():
            figures.update(zip(group, _figures(reader, group, advance), strict=True))
    found = []
    for path, leaf in places:
        form = form_of(leaf)
        if form is None:
            row = scalar_figures(leaf)
        elif type(leaf) is Array:
            row = figures.get(leaf, ())
        else:
            size = math.prod(form.shape)
            row = (0, 0, 0, 0, 0.0, 0.0, (size,)) if size and is_numeric(form) else ()
        found.append(LeafStats(path, type_of(leaf), form.shape if form else (), *row))
    return found


def scalar_figures(value: Tree) -> tuple[Any, ...]:
    """Return a scalar's fields of a LeafStats, from `nan` on."""
    if isinstance(value, int):
        mean = float(value) if abs(value) <= sys.float_info.max else None
        return 0, 0, int(value), int(value), mean, 0.0, (1,)
    if not isinstance(value, float | complex):
        return ()
    if not cmath.isfinite(value):
        return (1, 0) if cmath.isnan(value) else (0, 1)
    real = math.hypot(value.real, value.imag) if isinstance(value, complex) else value
    return 0, 0, real, real, real, 0.0, (1,)


def survey(reader: Reader, arrays: Sequence[Array], advance: Advance) -> Survey:
    """Count and bound the values of arrays that have one numeric dtype."""
    dtype = arrays[0].form.dtype
    real = numbers(np.empty(0, numpy_dtype(dtype)), dtype).real.dtype
    real = np.promote_types(real, np.float64) if real.kind == "f" else real
    info = np.finfo(real) if real.kind == "f" else np.iinfo(real)
    nan, inf, negative_inf, finite = np.zeros((4, len(arrays)), np.int64)
    low, high = np.full(len(arrays), info.max, real), np.full(len(arrays), info.min, real)

    def quickly(batch: tuple[Segments, NDArray]) -> NDArray | None:
        return blocks.bounds(*batch) if blocks.is_quick(batch[0], dtype) else None

    for (segments, stored), rows in blocks.in_workers(_stored(reader, arrays, advance), quickly):
        if rows is not None:
            np.add.at(finite, segments.leaves, segments.sizes)
            np.minimum.at(low, segments.leaves, rows[0])
            np.maximum.at(high, segments.leaves, rows[1])
            continue
        kept, reals = _finite(segments, values := numbers(stored, dtype))
        if len(reals) < len(values):
            nans = np.isnan(values)
            np.add.at(nan, segments.leaves, segments.count(nans))
            np.add.at(inf, segments.leaves, segments.count(np.isinf(values) & ~nans))
            np.add.at(negative_inf, segments.leaves, segments.count(values == -np.inf))
        np.add.at(finite, kept.leaves, kept.sizes)
        np.minimum.at(low, kept.leaves, kept.reduce(np.minimum, reals))
        np.maximum.at(high, kept.leaves, kept.reduce(np.maximum, reals))
    low[finite == 0] = high[finite == 0] = 0
    return Survey(nan, inf, negative_inf, finite, low, high)


@np.errstate(all="ignore")
def _figures(reader: Reader, arrays: Sequence[Array], advance: Advance) -> list[tuple[Any, ...]]:
    nan, inf, _, finite, low, high = survey(reader, arrays, advance)
    exact = low.dtype.kind != "f"
    scale = np.ones(len(arrays))
    if not exact:
        scale = np.ldexp(low.dtype.type(1), -exponents(np.maximum(abs(low), abs(high))))

    def scaled(values: NDArray, pick: Callable[[NDArray], NDArray]) -> NDArray:
        """Scale to floats that are safe to square. `pick` lines up a figure of each array."""
        if exact:  # Subtracting first keeps the digits of integers beyond 2**53.
            return (values.astype(np.uint64) - pick(low.astype(np.uint64))).astype(np.float64)
        return (values * pick(scale)).astype(np.float64, copy=False)

    first = scaled(low, lambda each: each)
    width = np.where(high > low, scaled(high, lambda each: each) - first, 1)
    mean, squares = np.zeros((2, len(arrays)))
    histogram = np.zeros((len(arrays), BINS), np.int64)
    moments = []
    dtype, step = arrays[0].form.dtype, width / BINS / scale

    def quickly(batch: tuple[Segments, NDArray]) -> tuple[NDArray, NDArray, NDArray] | None:
        if not blocks.is_quick(batch[0], dtype) or (nan + inf)[batch[0].leaves].any():
            return None
        sums, spreads, counts = blocks.moments(*batch, low, step, BINS)
        return sums * scale[batch[0].leaves], spreads * scale[batch[0].leaves] ** 2, counts

    for (kept, stored), found in blocks.in_workers(_stored(reader, arrays, advance), quickly):
        if found is None:
            kept, values = _finite(kept, numbers(stored, dtype))
            values = scaled(values, kept.pick)
            sums = kept.reduce(np.add, values)
            work = values - kept.spread(sums / kept.sizes)
            values -= kept.pick(first)
            values /= kept.pick(width / BINS)
            bins = np.minimum(values, BINS - 1, out=values).astype(np.intp)
            bins += kept.spread(np.arange(len(kept.sizes)) * BINS)
            counts = np.bincount(bins, minlength=len(kept.sizes) * BINS).reshape(-1, BINS)
            found = sums, kept.reduce(np.add, np.square(work, out=work)), counts
        for total, part in zip((mean, squares, histogram), found, strict=True):
            np.add.at(total, kept.leaves, part)
        moments.append((kept, found[0] / kept.sizes))
    mean /= finite
    for kept, means in moments:
        np.add.at(squares, kept.leaves, kept.sizes * (means - mean[kept.leaves]) ** 2)
    mean = np.clip(low + mean if exact else mean / scale, low, high)
    std = np.where(high > low, np.sqrt(squares / finite) / scale, 0)

    reals = [column.astype(np.float64).tolist() for column in (low, high, mean, std)]
    if exact:
        reals[:2] = low.tolist(), high.tolist()
    columns = [column.tolist() for column in (nan, inf, finite, high > low, histogram)]
    return [
        (nans, infs, *figures, tuple(bars) if varies else (count,)) if count else (nans, infs)
        for nans, infs, count, varies, bars, *figures in zip(*columns, *reals, strict=True)
    ]


def _stored(
    reader: Reader, arrays: Sequence[Array], advance: Advance
) -> Iterator[tuple[Segments, NDArray]]:
    dtype = arrays[0].form.dtype
    for batch in batches(arrays, batch_size(dtype)):
        stored = read(reader, arrays, batch, dtype)
        yield Segments.of(batch), stored
        advance(stored.nbytes)


@np.errstate(over="ignore")
def _finite(segments: Segments, values: NDArray) -> tuple[Segments, NDArray]:
    """Keep the finite values, as real numbers."""
    if values.dtype.kind in "fc" and not (finite := np.isfinite(values)).all():
        segments, values = segments.where(finite), values[finite]
    if values.dtype.kind == "c":
        values = abs(values.astype(np.promote_types(values.dtype, np.complex128)))
        values = np.minimum(values, np.finfo(values.dtype).max)
    return segments, values
