"""Index arithmetic on C-order arrays: selections, and the boxes that a run of elements makes."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias, cast

from treevault_schemas.errors import InvalidInput
from treevault_schemas.tree.arrays import Shape
from treevault_schemas.tree.dtypes import NDArray

Selection: TypeAlias = tuple[range, ...]
"""The indexes taken along each axis."""
Slices: TypeAlias = tuple[slice, ...]

_INDEX = r"\s*([+-]?[0-9]{1,19})?\s*"
_SLICE = re.compile(f"{_INDEX}:{_INDEX}(?::{_INDEX})?")


def whole(shape: Shape) -> Selection:
    return tuple(map(range, shape))


def box(start: Shape, shape: Shape) -> Selection:
    return tuple(range(a, a + n) for a, n in zip(start, shape, strict=True))


def view(array: NDArray, index: Iterable[slice]) -> NDArray:
    """Return `array[index]` as a view, even if the array has no axes."""
    part: NDArray = array[cast(Any, (*index, ...))]
    return part


def shape_of(selection: Selection) -> Shape:
    return tuple(map(len, selection))


def parse_slice(text: str, shape: Shape) -> tuple[Selection, Shape]:
    """Parse a NumPy index of integers and slices. Returns the selection and the result's shape.

    >>> parse_slice("-1, ::4", (3, 10))
    ((range(2, 3), range(0, 10, 4)), (3,))
    """
    parts = [part.strip() for part in text.strip().removeprefix("[").removesuffix("]").split(",")]
    parts = parts[:-1] if len(parts) > 1 and not parts[-1] else parts
    given = sum(part not in ("...", "None") for part in parts)
    if given > len(shape) or parts.count("...") > 1 or len(parts) - given + len(shape) > 64:
        raise InvalidInput(
            f"the slice {text!r:.80} has too many indexes for the shape {list(shape)}"
        )
    at = parts.index("...") if "..." in parts else len(parts)
    parts[at : at + 1] = [":"] * (len(shape) - given)
    selection: list[range] = []
    result: list[int] = []
    for part in parts:
        if part == "None":
            result.append(1)
            continue
        axis = range(shape[len(selection)])
        if (match := _SLICE.fullmatch(part)) and int(match[3] or 1):
            taken = axis[slice(*(None if n is None else int(n) for n in match.groups()))]
            # A step that is never taken may be too large for NumPy.
            selection.append(
                taken if len(taken) > 1 else range(taken.start, taken.start + len(taken))
            )
            result.append(len(taken))
        elif part and re.fullmatch(_INDEX, part):
            if not -len(axis) <= int(part) < len(axis):
                raise InvalidInput(f"the index {part} is outside an axis of size {len(axis)}")
            selection.append(range(axis[int(part)], axis[int(part)] + 1))
        else:
            raise InvalidInput(f"{part!r:.40} is no index or slice; a slice looks like 0:2,::4")
    return tuple(selection), tuple(result)


def boxes_between(shape: Shape, first: int, end: int) -> Iterator[Selection]:
    """Yield boxes that hold exactly the elements `first` to `end - 1`, in order.

    >>> list(boxes_between((3, 4), 2, 12))
    [(range(0, 1), range(2, 4)), (range(1, 3), range(0, 4))]
    """
    if first >= end:
        return
    if not shape:
        yield ()
        return
    row = math.prod(shape[1:])
    while first < end:
        index, within = divmod(first, row)
        if within or end - first < row:
            stop = min(row, within + end - first)
            for inner in boxes_between(shape[1:], within, stop):
                yield (range(index, index + 1), *inner)
            first += stop - within
        else:
            rows = (end - first) // row
            yield (range(index, index + rows), *whole(shape[1:]))
            first += rows * row


def pieces(shape: Shape, elements: int) -> Iterator[Slices]:
    """Cut an array into boxes of at most so many elements, in C order."""
    size, elements = math.prod(shape), max(1, elements)
    for first in range(0, size, elements):
        for part in boxes_between(shape, first, min(size, first + elements)):
            yield tuple(slice(axis.start, axis.stop) for axis in part)


def overlap(selection: Selection, within: Selection) -> tuple[Selection, Slices] | None:
    """Intersect an ascending selection with a box. Returns indexes into the box and the result."""
    taken, placed = [], []
    for axis, bounds in zip(selection, within, strict=True):
        low = max(0, -((axis.start - bounds.start) // axis.step))
        high = max(0, -((axis.start - bounds.stop) // axis.step))
        part = axis[low:high]
        if not part:
            return None
        taken.append(range(part[0] - bounds.start, part[-1] - bounds.start + 1, part.step))
        placed.append(slice(low, low + len(part)))
    return tuple(taken), tuple(placed)


def span(selection: Selection, shape: Shape) -> tuple[int, int]:
    """Return the flat positions of an ascending selection's first element and past its last."""
    first = last = 0
    for axis, size in zip(selection, shape, strict=True):
        first, last = first * size + axis[0], last * size + axis[-1]
    return first, last + 1
