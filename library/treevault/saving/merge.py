"""The parts that the ranks of a job made, joined into one content, if they agree."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import chain

from treevault_schemas.arrays import Array, Shape, Shard, Sharded
from treevault_schemas.content import Content
from treevault_schemas.descriptions import Description
from treevault_schemas.errors import InvalidInput, TreeMismatch
from treevault_schemas.nodes import DICT, Node, Tree
from treevault_schemas.paths import entry
from treevault_schemas.scalars import Scalar, encode_scalar, show
from treevault_schemas.shards import check_cover

_HINT = "; wrap state that is meant to differ in treevault.PerRank"


def merge(
    parts: Iterable[Content], per_rank: Collection[str] = (), *, union: bool = False
) -> Content:
    """Join the parts, taking one at a time so that only their shard records stay in memory.

    `per_rank` has the paths of the lists that get one item from each part. With `union`, each part
    is a dict that has only some of the keys. The files are the first part's.
    """
    remaining = iter(parts)
    first, second = next(remaining), next(remaining, None)
    if second is None:
        return first
    merger = _Merger(dict(first.types), set(per_rank), union)
    merger.add(first.tree, first.tree, "", 0)
    for rank, part in enumerate(chain([second], remaining), 1):
        for name, description in part.types.items():
            if merger.types.setdefault(name, description) != description:
                merger.faults.setdefault("", f"rank {rank} has another definition of {name}")
        merger.add(first.tree, part.tree, "", rank)
    if merger.faults:
        raise TreeMismatch.at_each(
            "nothing was saved: the ranks disagree", list(merger.faults.items())
        )
    merger.complete()
    tree = Node(DICT, list(merger.keys.values()), list(merger.keys)) if union else first.tree
    return Content(tree, merger.types, first.files)


class _Merger:
    """Adds each rank's tree to rank 0's, in place."""

    def __init__(self, types: dict[str, Description], per_rank: set[str], union: bool) -> None:
        self.types, self.per_rank, self.union = types, per_rank, union
        self.faults: dict[str, str] = {}
        self.keys: dict[Scalar, Tree] = {}
        """In a union, the keys of the root that have been seen so far."""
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
        if self.union and not path:
            self._add_keys(theirs, rank)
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

    def _add_keys(self, theirs: Node, rank: int) -> None:
        for index, (key, child) in enumerate(zip(theirs.keys or (), theirs.children, strict=True)):
            self.add(self.keys.setdefault(key, child), child, entry(theirs, index), rank)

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
