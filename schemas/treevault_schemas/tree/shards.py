"""Boxes within an array, and whether a set of them covers it exactly once."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import product

from treevault_schemas.errors import InvalidInput, TooLarge
from treevault_schemas.tree.arrays import Shape

MAX_SHARDED_AXES = 8


def check_cover(shape: Shape, boxes: Sequence[tuple[Shape, Shape]]) -> None:
    """Refuse (start, shape) boxes that leave a gap in `shape`, overlap, or stick out of it.

    A box's indicator function is fixed by its signed corners, so boxes add up to the whole exactly
    when their corners do. That takes linear time, where comparing pairs would not.

    >>> check_cover((4, 2), [((0, 0), (3, 2)), ((3, 0), (1, 2))])
    """
    for start, size in boxes:
        if not len(start) == len(size) == len(shape) or any(
            a + n > whole for a, n, whole in zip(start, size, shape, strict=True)
        ):
            raise InvalidInput(
                f"a shard of shape {list(size)} at {list(start)} lies outside {list(shape)}"
            )
    filled = [(start, size) for start, size in boxes if math.prod(size)]
    covered = sum(math.prod(size) for _, size in filled)
    if covered != math.prod(shape):
        raise InvalidInput(f"the shards hold {covered} of the array's {math.prod(shape)} elements")
    axes = [
        axis for axis, whole in enumerate(shape) if any(size[axis] != whole for _, size in filled)
    ]
    if len(axes) > MAX_SHARDED_AXES:
        raise TooLarge(f"an array can be sharded along at most {MAX_SHARDED_AXES} axes")
    corners: Counter[Shape] = Counter()
    whole = [(((0,) * len(shape), shape), -1)] if filled else []
    for (start, size), weight in [(box, 1) for box in filled] + whole:
        for far in product((0, 1), repeat=len(axes)):
            corner = tuple(
                start[axis] + size[axis] * end for axis, end in zip(axes, far, strict=True)
            )
            corners[corner] += weight * (-1) ** sum(far)
    if any(corners.values()):
        raise InvalidInput("the shards overlap")
