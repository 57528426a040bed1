"""A checkpoint compared with a tree in this process's memory.

The tree's arrays are cut into chunks and hashed as a save would do it. A stored chunk with the same
hash is then taken from memory, so only the chunks that differ are read from the store.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from treevault.analysis.blocks import in_workers
from treevault.analysis.differences import compare_trees
from treevault.analysis.places import align
from treevault.analysis.results import Diff
from treevault.objects.codecs import Shards
from treevault.objects.flatten import Live, flatten
from treevault.objects.job import rank_and_size
from treevault.transfer.boxes import box
from treevault.transfer.plan import Target
from treevault.transfer.reader import Reader
from treevault.transfer.sources import Source
from treevault_schemas.chunks.chunk import CHUNK_SIZE, SMALL_LEAF, Chunk, chunk_hash
from treevault_schemas.errors import Unsupported
from treevault_schemas.manifest.parts import PartedShards
from treevault_schemas.runs.refs import Ref
from treevault_schemas.store import Store
from treevault_schemas.tree.arrays import Array, Shard, Sharded
from treevault_schemas.tree.nodes import DICT, ORDERED_DICT, Node, Tree, map_leaves
from treevault_schemas.tree.paths import locate

LIVE_TREE = "the live tree"


def compare_live(store: Store, ref: Ref, tree: Any, path: str, path_b: str, layers: bool) -> Diff:
    """Compare the checkpoint's subtree at `path` with the live tree's at `path_b`."""
    flat = flatten(tree)
    if flat.faults:
        raise Unsupported.at_each("the live tree cannot be compared", flat.faults)
    with _LiveReader(store, ref) as reader:
        place, stored = locate(reader.content.tree, path)
        below, live = locate(flat.tree, path_b)
        per_rank = {place + at.removeprefix(below) for at in flat.per_rank if at.startswith(below)}
        stored, live = reader.line_up(stored, live, place, per_rank)
        changes, unchanged, moved = compare_trees(reader, reader, stored, live, place, layers)
    return Diff(reader.checkpoint.ref, LIVE_TREE, changes, unchanged, moved)


class _LiveReader(Reader):
    """Reads the arrays of both sides. It holds the bytes of only those that are being read."""

    def __init__(self, store: Store, ref: Ref) -> None:
        super().__init__(store, ref)
        self._hashed: dict[Live, Array] = {}
        self._sources: dict[Array, Live] = {}
        """For each array of either side that differs, the live array that may have its chunks."""
        self._pieces: dict[Live, dict[str, memoryview]] = {}
        self._at_hand: dict[str, memoryview] = {}

    def line_up(self, stored: Tree, live: Tree, path: str, per_rank: set[str]) -> tuple[Tree, Tree]:
        """Return both trees as this rank holds them. An array that hashes equal is in both."""
        rank, size = rank_and_size()
        own = {a: each[rank] for a, each in self.content.by_rank.items() if len(each) == size}
        stored = map_leaves(lambda x: own.get(x, x) if type(x) is Array else x, stored)
        live = map_leaves(lambda x: self._hash(x) if type(x) is Live else x, live)
        equal: dict[str, Array] = {}
        # `align` reads a node's children after it has yielded the node, so it sees these changes.
        for place, (old, new) in align([stored, live], path):
            if type(old) is type(new) is Node:
                if place in per_rank and len(old.children) == size:
                    old.children = [old.children[rank]]
                if {old.type, new.type} <= {DICT, ORDERED_DICT}:  # A file has no OrderedDict.
                    old.type, old.context = new.type, new.context
            elif type(old) is type(new) is Array:
                self._sources[old] = self._sources[new]
                if _has_shards_of(old, new):
                    equal[place] = old
        places = (at for at, (new,) in align([live], path) if type(new) is not Node)
        return stored, map_leaves(lambda leaf: equal.get(next(places), leaf), live)

    def fill(self, targets: Iterable[Target], in_place: bool = False) -> None:
        targets = list(targets)
        wanted = {self._sources[t.array] for t in targets if t.array in self._sources}
        self._pieces = {live: self._pieces.get(live) or self._cut(live) for live in wanted}
        self._at_hand = {k: v for pieces in self._pieces.values() for k, v in pieces.items()}
        super().fill(targets)

    def read_chunks(
        self, reads: Sequence[tuple[Chunk, memoryview]], lasting: Sequence[bool] = ()
    ) -> set[Chunk]:
        for chunk, into in reads:
            if chunk.hash in self._at_hand:
                into[:] = self._at_hand[chunk.hash]
        absent = [read for read in reads if read[0].hash not in self._at_hand]
        return super().read_chunks(absent) if absent else set()

    def _hash(self, live: Live) -> Array:
        if live not in self._hashed:
            shards = []
            for start, shape, source in _held(live).held:
                if source.origin:  # A lazy array's hashes are known.
                    shards.append(Shard(start, shape, source.origin.chunks))
                    continue
                pieces = _pieces(source)
                hashes = (
                    [chunk_hash(piece) for piece in pieces]
                    if live.form.nbytes < 16 * SMALL_LEAF
                    else [digest for _, digest in in_workers(pieces, chunk_hash)]
                )
                chunks = (
                    Chunk(h, len(p), "", 0, len(p)) for h, p in zip(hashes, pieces, strict=True)
                )
                shards.append(Shard(start, shape, tuple(chunks)))
            is_whole = [shard.shape for shard in shards] == [live.form.shape]
            self._hashed[live] = Array(live.form, shards[0].data if is_whole else Sharded(shards))
            self._sources[self._hashed[live]] = live
        return self._hashed[live]

    def _cut(self, live: Live) -> dict[str, memoryview]:
        pieces = [piece for _, _, source in _held(live).held for piece in _pieces(source)]
        return {c.hash: piece for c, piece in zip(self._hashed[live].chunks(), pieces, strict=True)}


def _held(live: Live) -> Shards:
    """List all that this process holds of an array, also where other ranks hold the same."""
    held = live.framework.capture(live.value, True) if live.framework else Source((live.value,))
    if isinstance(held, Shards):
        return held
    return Shards(Sharded(()), [((0,) * len(live.form.shape), live.form.shape, held)])


def _pieces(source: Source) -> list[memoryview]:
    buffers = list(source.buffers)
    data = memoryview(buffers[0] if len(buffers) == 1 else b"".join(buffers))
    return [data[start : start + CHUNK_SIZE] for start in range(0, len(data), CHUNK_SIZE)]


def _has_shards_of(stored: Array, live: Array) -> bool:
    """Whether each shard that this process holds is stored as the same box with the same hashes."""
    if stored.form[:2] != live.form[:2]:
        return False
    for shard in live.shards:
        near: Iterable[Shard] = stored.shards
        if type(near) is PartedShards:  # Only the manifest's parts that have these are read.
            near = near.take(near.layout.touching(box(shard.start, shard.shape)))
        hashes = [chunk.hash for chunk in shard.data]
        if not any(s[:2] == shard[:2] and [c.hash for c in s.data] == hashes for s in near):
            return False
    return True
