"""How an array lies in memory and over a mesh, in terms that the frameworks share."""

from collections.abc import Mapping, Sequence

from treevault.objects.partition import PartitionSpec
from treevault_schemas.tree.arrays import Shape, Sharded


def dense_order(shape: Sequence[int], strides: Sequence[int], unit: int = 1) -> Shape | None:
    """List the axes, the outermost first, if the layout has no gaps and is not C order.

    >>> dense_order((2, 3), (1, 2)), dense_order((2, 3), (3, 1)), dense_order((2, 3), (1, 4))
    ((1, 0), None, None)
    """
    order = sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1))
    for axis in reversed(order):
        if shape[axis] == 0 or (shape[axis] > 1 and strides[axis] != unit):
            return None
        unit *= shape[axis]
    return None if order == sorted(order) else tuple(order)


def inverse(order: Shape) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def layout_of(spec: PartitionSpec, mesh: Mapping[str, int]) -> Sharded:
    """Make the record of a sharded array, as yet without shards."""
    axes = [(p,) if isinstance(p, str) else p if isinstance(p, tuple) else () for p in spec]
    return Sharded((), tuple(mesh.items()), tuple(axes))
