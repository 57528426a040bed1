"""Slots: names for the places of large chunks that stay the same from checkpoint to checkpoint.

A writer meets an array's bytes before it knows the array's path, or even its dtype. So a slot is
the array's size, its rank among the arrays of that size, and the chunk's number within it.
"""

import math
from collections import Counter
from collections.abc import Iterable

from treevault_schemas.chunks.chunk import SMALL_LEAF, Chunk
from treevault_schemas.manifest.parts import PartedShards
from treevault_schemas.tree.arrays import Array, Shape, Shard, Sharded

MAX_SLOT_LENGTH = 2000


class Slots:
    def __init__(self) -> None:
        self._seen: Counter[str] = Counter()

    def next(self, nbytes: int, start: Shape = ()) -> str:
        """Name the next array or shard. A chunk's slot is that name and its number.

        >>> slots = Slots()
        >>> slots.next(70_000), slots.next(70_000), slots.next(70_000, (8, 0))
        ('70000#1.', '70000#2.', '70000(8, 0)#1.')
        """
        kind = f"{nbytes}{start if any(start) else ''}"
        self._seen[kind] += 1
        return f"{kind}#{self._seen[kind]}."


def shards_in(array: Array, part: int | None) -> Iterable[Shard]:
    """Return the array's shards, leaving out those in another part of the manifest."""
    shards = array.shards
    if part is None or type(shards) is not PartedShards:
        return shards
    return shards.take(shards.layout.by_part.get(part, []))


def chunks_by_slot(arrays: Iterable[Array], part: int | None = None) -> dict[str, Chunk]:
    """Find the chunk in each slot of the rank with this part or, with no part, in every slot."""
    slots, found = Slots(), dict[str, Chunk]()
    for array in sorted(arrays, key=_place_in_writing):
        for shard in shards_in(array, part) if array.form.nbytes >= SMALL_LEAF else ():
            if (nbytes := sum(chunk.size for chunk in shard.data)) >= SMALL_LEAF:
                name = slots.next(nbytes, shard.start)
                found |= {f"{name}{number}": chunk for number, chunk in enumerate(shard.data)}
    return found


def _place_in_writing(array: Array) -> float:
    """A rank writes its shards first, by their arrays' numbers."""
    shards = array.data.shards if type(array.data) is Sharded else None
    return shards.number if type(shards) is PartedShards else math.inf
