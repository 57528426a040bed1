"""Targets that share memory without being the same array, such as `w` and `w.T`.

Such targets can be filled only if their saved values agree where the memory overlaps. The load is
tried out in scratch memory first, so that a conflict changes nothing.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from treevault.objects.codecs import Region
from treevault.transfer.sources import as_raw
from treevault_schemas.tree.arrays import Form
from treevault_schemas.tree.dtypes import NDArray, numpy_dtype


class Written(NamedTuple):
    """An array that a load will write into."""

    path: str
    form: Form
    region: Region
    fill: Callable[[NDArray], None]
    """Reads the array's saved values into other memory."""

    def bounds(self) -> tuple[int, int]:
        reaches = [
            (n - 1) * step for n, step in zip(self.form.shape, self.region.strides, strict=True)
        ]
        start = self.region.address + sum(reach for reach in reaches if reach < 0)
        return start, start + sum(map(abs, reaches)) + numpy_dtype(self.form.dtype).itemsize


def conflicts(targets: Iterable[Written]) -> Iterator[tuple[str, str]]:
    """Yield (path, cause) for each target that would not end up with its saved values."""
    for group in _overlapping(targets):
        start = group[0].bounds()[0]
        scratch = np.empty(max(target.bounds()[1] for target in group) - start, np.uint8)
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


def _overlapping(targets: Iterable[Written]) -> Iterator[list[Written]]:
    """Group the targets whose memory overlaps. Each group is sorted by address."""
    group: list[Written] = []
    end = 0
    for target in sorted(targets, key=lambda target: (target.region.device, target.bounds())):
        start, stop = target.bounds()
        if group and (start >= end or target.region.device != group[0].region.device):
            yield from _if_crowded(group, end)
            group, end = [], 0
        group.append(target)
        end = max(end, stop)
    yield from _if_crowded(group, end)


def _if_crowded(group: list[Written], end: int) -> Iterator[list[Written]]:
    # A single array overlaps itself if its items need more bytes than it spans.
    if len(group) > 1 or (group and group[0].form.nbytes > end - group[0].bounds()[0]):
        yield group


def _view(scratch: NDArray, start: int, target: Written) -> NDArray:
    form, region = target.form, target.region
    return np.ndarray(
        form.shape, numpy_dtype(form.dtype), scratch, region.address - start, region.strides
    )
