"""The parts that the ranks of a job made, joined into one content, if they agree."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from treevault_schemas.arrays import Array, Shape, Shard, Sharded
from treevault_schemas.content import Content
from treevault_schemas.descriptions import Description
from treevault_schemas.errors import InvalidInput, TreeMismatch
from treevault_schemas.nodes import Node, Tree
from treevault_schemas.paths import entry
from treevault_schemas.scalars import encode_scalar, show
from treevault_schemas.shards import check_cover

_HINT = "; wrap state that is meant to differ in treevault.PerRank"


def merge(parts: Iterable[Content], per_rank: Collection[str]) -> Content:
    """`per_rank` has the paths of the lists that get one item from each part.

    Parts are taken one at a time, so that only their shard records stay in memory.
    """
    remaining = iter(parts)
    first = next(remaining)
    merger = _Merger(dict(first.types), set(per_rank))
    merger.add(first.tree, first.tree, "", 0)
    for rank, part in enumerate(remaining, 1):
        for name, description in part.types.items():
            if merger.types.setdefault(name, description) != description:
                merger.faults.setdefault("", f"rank {rank} has another definition of {name}")
        merger.add(first.tree, part.tree, "", rank)
    if merger.faults:
        raise TreeMismatch.at_each(
            "nothing was saved: the ranks disagree", list(merger.faults.items())
        )
    merger.complete()
    return Content(first.tree, merger.types)


class _Merger:
    """Adds each rank's tree to rank 0's, in place."""

    def __init__(self, types: dict[str, Description], per_rank: set[str]) -> None:
        self.types, self.per_rank = types, per_rank
        self.faults: dict[str, str] = {}
        self._shards: dict[Array, tuple[str, dict[tuple[Shape, Shape], Shard]]] = {}

    def add(self, ours: Tree, theirs: Tree, path: str, rank: int) -> None:
        if type(ours) is Node and type(theirs) is Node:
            self._add_node(ours, theirs, path, rank)
        elif type(ours) is Array and type(theirs) is Array and ours.form[:2] == theirs.form[:2]:
            self._add_array(ours, theirs, path, rank)
        elif {type(ours), type(theirs)} & {Node, Array} or repr(encode_scalar(ours)) != repr(
            encode_scalar(theirs)
        ):
            self.faults.setdefault(
                path, f"rank 0 has {_shown(ours)}, rank {rank} has {_shown(theirs)}{_HINT}"
            )

    def complete(self) -> None:
        gaps = []
        for array, (path, shards) in self._shards.items():
            assert isinstance(array.data, Sharded)
            array.data = replace(array.data, shards=tuple(shards[box] for box in sorted(shards)))
            try:
                check_cover(array.form.shape, list(shards))
            except InvalidInput as error:
                gaps.append((path, str(error)))
        if gaps:
            raise TreeMismatch.at_each("nothing was saved: the ranks' shards do not add up", gaps)

    def _add_node(self, ours: Node, theirs: Node, path: str, rank: int) -> None:
        if path in self.per_rank:
            ours.children += theirs.children if rank else []
            return
        entries = [entry(ours, index) for index in range(len(ours.children))]
        others = {entry(theirs, index): child for index, child in enumerate(theirs.children)}
        if (ours.type, ours.context) != (theirs.type, theirs.context):
            self.faults.setdefault(
                path, f"rank 0 has {_shown(ours)}, rank {rank} has {_shown(theirs)}"
            )
        for text, child in zip(entries, ours.children, strict=True):
            if text in others:
                self.add(child, others.pop(text), path + text, rank)
            else:
                self.faults.setdefault(path + text, f"rank 0 has it, rank {rank} does not")
        for text in others:
            self.faults.setdefault(path + text, f"rank {rank} has it, rank 0 does not")

    def _add_array(self, ours: Array, theirs: Array, path: str, rank: int) -> None:
        if isinstance(ours.data, Sharded) and isinstance(theirs.data, Sharded):
            _, known = self._shards.setdefault(ours, (path, {}))
            for shard in theirs.data.shards:
                twin = known.setdefault((shard.start, shard.shape), shard)
                if twin is not shard and not Array(ours.form, twin.data).same_bytes(
                    Array(ours.form, shard.data)
                ):
                    self.faults.setdefault(
                        path, f"rank {rank} has other values for the shard at {list(shard.start)}"
                    )
        elif not ours.same_bytes(theirs):
            self.faults.setdefault(path, f"its values differ between rank 0 and rank {rank}{_HINT}")


def _shown(tree: Tree) -> str:
    if type(tree) is Node:
        return f"a {tree.type}" + (f" {tree.context!s:.80}" if tree.context else "")
    return str(tree.form) if type(tree) is Array else f"{show(tree):.80}"
