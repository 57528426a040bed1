"""How an array is split over a mesh, in JAX's terms and without needing JAX."""

import math
from collections.abc import Iterable, Iterator, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, final, overload

from treevault_schemas.errors import InvalidInput, Unsupported

if TYPE_CHECKING:
    import jax
    from torch.distributed.tensor import Placement


class Unconstrained(Enum):
    """The partition of an array axis whose layout the compiler may choose."""

    UNCONSTRAINED = "UNCONSTRAINED"

    def __repr__(self) -> str:
        return self.name


Partition: TypeAlias = str | tuple[str, ...] | Unconstrained | None
PartitionLike: TypeAlias = Partition | list[str]


@final
@dataclass(frozen=True, slots=True, init=False, repr=False)
class PartitionSpec:
    """For each array axis, the mesh axes that split it, the outermost first.

    Args:
        partitions: For each array axis: None, a mesh axis, a tuple of them, or `UNCONSTRAINED`.
        unreduced: The mesh axes along which the array is the sum of its parts.
        reduced: The mesh axes along which the array is replicated and its cotangent is unreduced.

    >>> PartitionSpec(("data",), (), ["x", "y"])
    PartitionSpec('data', None, ('x', 'y'))
    """

    UNCONSTRAINED: ClassVar[Unconstrained] = Unconstrained.UNCONSTRAINED

    partitions: tuple[Partition, ...]
    unreduced: frozenset[str]
    reduced: frozenset[str]

    def __init__(
        self,
        *partitions: PartitionLike,
        unreduced: AbstractSet[str] = frozenset(),
        reduced: AbstractSet[str] = frozenset(),
    ) -> None:
        object.__setattr__(self, "partitions", tuple(map(_canonical, partitions)))
        holders = {name: "partitions" for part in self.partitions for name in _axes(part)}
        for role, names in (("unreduced", unreduced), ("reduced", reduced)):
            if not isinstance(names, AbstractSet):
                raise TypeError(f"{role} is a set of axis names, not {names!r:.80}")
            for name in names:
                if not isinstance(name, str):
                    raise InvalidInput(f"{role} holds axis names, not {name!r:.80}")
                if holders.setdefault(name, role) != role:
                    raise InvalidInput(f"{holders[name]} and {role} overlap: both have {name!r}")
            object.__setattr__(self, role, frozenset(names))

    def __repr__(self) -> str:
        sets = [
            f"{role}={{{', '.join(map(repr, sorted(names)))}}}"
            for role, names in (("unreduced", self.unreduced), ("reduced", self.reduced))
            if names
        ]
        return f"PartitionSpec({', '.join([*map(repr, self.partitions), *sets])})"

    def __len__(self) -> int:
        return len(self.partitions)

    def __iter__(self) -> Iterator[Partition]:
        return iter(self.partitions)

    @overload
    def __getitem__(self, index: int) -> Partition: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[Partition, ...]: ...
    def __getitem__(self, index: int | slice) -> Partition | tuple[Partition, ...]:
        return self.partitions[index]

    def __add__(self, other: "PartitionSpec | tuple[PartitionLike, ...]") -> "PartitionSpec":
        if isinstance(other, PartitionSpec):
            unreduced, reduced = self.unreduced | other.unreduced, self.reduced | other.reduced
            return PartitionSpec(*self, *other, unreduced=unreduced, reduced=reduced)
        return PartitionSpec(*self, *other) if self._joins(other) else NotImplemented

    def __radd__(self, other: tuple[PartitionLike, ...]) -> "PartitionSpec":
        return PartitionSpec(*other, *self) if self._joins(other) else NotImplemented

    def _joins(self, other: object) -> bool:
        if isinstance(other, tuple) and (self.unreduced or self.reduced):
            raise TypeError(f"add a PartitionSpec to {self}; a tuple has no unreduced or reduced")
        return isinstance(other, tuple)

    def index(self, partition: PartitionLike) -> int:
        """Return the first array axis that has `partition`, as `tuple.index` does.

        Raises:
            ValueError: No axis has that partition.

        >>> PartitionSpec(None, "model").index("model")
        1
        """
        return self.partitions.index(_canonical(partition))

    def count(self, partition: PartitionLike) -> int:
        """Return the number of array axes that have `partition`.

        >>> PartitionSpec(None, "model", None).count(None)
        2
        """
        return self.partitions.count(_canonical(partition))

    def update(
        self,
        partitions: Iterable[PartitionLike] | None = None,
        unreduced: AbstractSet[str] | None = None,
        reduced: AbstractSet[str] | None = None,
    ) -> "PartitionSpec":
        """Return a copy with some parts replaced.

        Args:
            partitions, unreduced, reduced: As for the constructor. A part that is left out stays.

        Raises:
            InvalidInput: A mesh axis would be in two of the parts.

        >>> PartitionSpec("model").update(unreduced={"data"})
        PartitionSpec('model', unreduced={'data'})
        """
        return PartitionSpec(
            *(self.partitions if partitions is None else partitions),
            unreduced=self.unreduced if unreduced is None else unreduced,
            reduced=self.reduced if reduced is None else reduced,
        )

    def padded(self, rank: int) -> "PartitionSpec":
        """Return the same layout with one partition for each axis of an array.

        Args:
            rank: The array's number of axes.

        Raises:
            InvalidInput: The spec has more partitions than that.

        >>> PartitionSpec("data").padded(3)
        PartitionSpec('data', None, None)
        """
        if rank < len(self):
            raise InvalidInput(f"{self} needs an array of {len(self)} axes or more, not {rank}")
        return self.update([*self, *[None] * (rank - len(self))])

    @classmethod
    def from_jax(cls, spec: "jax.sharding.PartitionSpec") -> "PartitionSpec":
        """Return the spec that means the same as JAX's `spec`.

        >>> import jax
        >>> PartitionSpec.from_jax(jax.sharding.PartitionSpec("data", None))
        PartitionSpec('data', None)
        """
        # JAX 0.10 refuses to iterate over a spec with unreduced or reduced axes.
        bare = spec.update(unreduced=frozenset(), reduced=frozenset())  # type: ignore[no-untyped-call]
        parts = [cls.UNCONSTRAINED if part is spec.UNCONSTRAINED else part for part in bare]
        return cls(*parts, unreduced=spec.unreduced, reduced=spec.reduced)

    def to_jax(self) -> "jax.sharding.PartitionSpec":
        """Return JAX's spec of the same meaning.

        >>> tuple(PartitionSpec("data", None).to_jax())
        ('data', None)
        """
        import jax

        theirs: Any = jax.sharding.PartitionSpec
        parts = [theirs.UNCONSTRAINED if part is self.UNCONSTRAINED else part for part in self]
        spec: jax.sharding.PartitionSpec = theirs(
            *parts, unreduced=self.unreduced, reduced=self.reduced
        )
        return spec

    @classmethod
    def from_placements(
        cls,
        placements: Sequence["Placement"],
        mesh_dim_names: Sequence[str],
        mesh_shape: Sequence[int] | None = None,
    ) -> "PartitionSpec":
        """Return the spec of a DTensor.

        Args:
            placements: The DTensor's placement on each mesh axis.
            mesh_dim_names: The names of the mesh axes.
            mesh_shape: Their sizes. Only strided shards need them, as FSDP2 makes over tensor
                parallelism.

        Raises:
            Unsupported: A placement has no equal in a spec, such as a partial maximum.

        >>> from torch.distributed.tensor import Replicate, Shard
        >>> PartitionSpec.from_placements([Replicate(), Shard(0)], ["data", "model"])
        PartitionSpec('model')
        """
        from torch.distributed.tensor import Partial, Replicate, Shard
        from torch.distributed.tensor.placement_types import _StridedShard

        sizes = _sizes(mesh_dim_names, mesh_shape)
        if len(placements) != len(sizes):
            raise InvalidInput(f"{len(placements)} placements for the mesh axes {list(sizes)}")
        split: dict[int, list[str]] = {}
        unreduced = set()
        for name, placement in reversed(list(zip(sizes, placements, strict=True))):
            if isinstance(placement, Shard | _StridedShard) and placement.dim >= 0:
                later = split.setdefault(placement.dim, [])
                # A split factor is the number of parts that later mesh axes have made first.
                factor = getattr(placement, "split_factor", 1)
                parts = [_parts(later[:count], sizes) for count in range(len(later) + 1)]
                if factor not in parts:
                    hint = "; pass mesh_shape" * (mesh_shape is None)
                    raise Unsupported(
                        f"no order of mesh axes gives {placement!r} on {name!r}{hint}"
                    )
                later.insert(parts.index(factor), name)
            elif type(placement) is Partial and placement.reduce_op == "sum":
                unreduced.add(name)
            elif type(placement) is not Replicate:
                raise Unsupported(f"a PartitionSpec cannot say {placement!r}, on {name!r}")
        rank = max(split, default=-1) + 1
        return cls(*[split.get(axis) for axis in range(rank)], unreduced=unreduced)

    def to_placements(
        self, mesh_dim_names: Sequence[str], mesh_shape: Sequence[int] | None = None
    ) -> tuple["Placement", ...]:
        """Return one DTensor placement for each mesh axis. A reduced axis is replicated.

        Args:
            mesh_dim_names: The names of the mesh axes.
            mesh_shape: Their sizes. Only axes that split against the mesh's order need them,
                since those become strided shards.

        Raises:
            InvalidInput: The spec uses an axis twice, or one that the mesh lacks.
            Unsupported: An axis is unconstrained, or `mesh_shape` is needed and not given.

        >>> PartitionSpec("model").to_placements(["data", "model"])
        (Replicate(), Shard(dim=0))
        """
        from torch.distributed.tensor import Partial, Replicate, Shard
        from torch.distributed.tensor.placement_types import _StridedShard

        sizes = _sizes(mesh_dim_names, mesh_shape)
        order = list(sizes)
        used = [name for part in self for name in _axes(part)] + [*self.unreduced, *self.reduced]
        if self.UNCONSTRAINED in self.partitions:
            raise Unsupported(f"torch has no placement for the unconstrained axis of {self}")
        if len(set(used)) < len(used) or not set(used) <= set(order):
            raise InvalidInput(f"{self} must use only the mesh axes {order}, each at most once")
        placements: dict[str, Placement] = dict.fromkeys(self.unreduced, Partial())
        for axis, names in enumerate(map(_axes, self)):
            for place, name in enumerate(names):
                first = [outer for outer in names[:place] if order.index(outer) > order.index(name)]
                if first and mesh_shape is None:
                    raise Unsupported(f"{self} splits against the order {order}; pass mesh_shape")
                placements[name] = (
                    _StridedShard(axis, split_factor=_parts(first, sizes)) if first else Shard(axis)
                )
        return tuple(placements.get(name, Replicate()) for name in order)


def _canonical(partition: PartitionLike) -> Partition:
    if partition is None or isinstance(partition, str | Unconstrained):
        return partition
    if isinstance(partition, tuple | list) and all(isinstance(name, str) for name in partition):
        return tuple(partition) if len(partition) > 1 else next(iter(partition), None)
    raise InvalidInput(
        "a partition is None, an axis name, a tuple of names or PartitionSpec.UNCONSTRAINED, "
        f"not {partition!r:.80}"
    )


def _axes(partition: Partition) -> tuple[str, ...]:
    if isinstance(partition, str):
        return (partition,)
    return partition if isinstance(partition, tuple) else ()


def _sizes(names: Sequence[str], shape: Sequence[int] | None) -> dict[str, int]:
    """Map each mesh axis to its size. An unknown size is 0, which equals no split factor."""
    if not isinstance(names, tuple | list) or len(set(names)) < len(names):
        raise InvalidInput(f"a mesh needs a name of its own for each axis, not {names!r:.200}")
    if shape is not None and len(shape) != len(names):
        raise InvalidInput(f"the mesh shape {list(shape)} does not fit the axes {list(names)}")
    return dict(zip(names, shape or [0] * len(names), strict=True))


def _parts(names: Iterable[str], sizes: dict[str, int]) -> int:
    return math.prod(sizes[name] for name in names)
