"""Targets that share memory without being the same array, such as `w` and `w.T`.

Such targets can be filled only if their saved values agree where the memory overlaps. The load is
tried out in scratch memory first, so that a conflict changes nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from treevault.objects.codecs import Region
from treevault.transfer.sources import as_raw
from treevault_schemas.tree.arrays import Form
from treevault_schemas.tree.dtypes import NDArray, numpy_dtype

Span: TypeAlias = tuple[str, int, int, bool]
"""An array's device, the start and the end of its memory, and whether its items overlap."""


class Written(NamedTuple):
    """An array that a load will write into."""

    path: str
    form: Form
    region: Region
    fill: Callable[[NDArray], None]
    """Reads the array's saved values into other memory."""

    def span(self) -> Span:
        reaches = [
            (n - 1) * step for n, step in zip(self.form.shape, self.region.strides, strict=True)
        ]
        start = self.region.address + sum(reach for reach in reaches if reach < 0)
        size = sum(map(abs, reaches)) + numpy_dtype(self.form.dtype).itemsize
        return self.region.device, start, start + size, self.form.nbytes > size


def overlapping(spans: Sequence[Span]) -> Iterator[list[int]]:
    """Yield the numbers of each group of spans that overlap, and of a span that overlaps itself."""
    groups: list[list[int]] = []
    on, end = "", 0
    for number in sorted(range(len(spans)), key=spans.__getitem__):
        device, start, stop, _ = spans[number]
        if device != on or start >= end:
            groups.append([])
            on, end = device, stop
        groups[-1].append(number)
        end = max(end, stop)
    return (group for group in groups if len(group) > 1 or spans[group[0]][3])


def conflicts(group: Sequence[Written]) -> Iterator[tuple[str, str]]:
    """Yield (path, cause) for each of these overlapping targets that would get wrong values."""
    start = min(target.span()[1] for target in group)
    scratch = np.empty(max(target.span()[2] for target in group) - start, np.uint8)
    views = [_view(scratch, start, target) for target in group]
    for target, view in zip(group, views, strict=True):
        as_raw(view)[...] = _in_memory(target)
    for target, view in zip(group, views, strict=True):
        survives = np.array_equal(_in_memory(target), as_raw(view))
        # A big-endian array is swapped after the read, which would swap the other too.
        if survives and not target.form.big_endian:
            continue
        sharing = (
            other.path
            for other, theirs in zip(group, views, strict=True)
            if other is not target and np.shares_memory(view, theirs)
        )
        other = next(sharing, None)
        if other is not None or not survives:
            tie = "its items share memory" if other is None else f"it is tied to {other}"
            cause = "is big-endian" if survives else "their saved values differ"
            yield target.path, f"{tie} in the target, but {cause}"


def _in_memory(target: Written) -> NDArray:
    """Read the items that the target's memory is to hold."""
    values = np.empty(target.form.shape, numpy_dtype(target.form.dtype))
    target.fill(values)
    if target.region.conjugate:
        np.conjugate(values, out=values)
    if target.region.negative:
        np.negative(values, out=values)
    return as_raw(values)


def _view(scratch: NDArray, start: int, target: Written) -> NDArray:
    form, region = target.form, target.region
    return np.ndarray(
        form.shape, numpy_dtype(form.dtype), scratch, region.address - start, region.strides
    )
