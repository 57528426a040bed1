"""The bytes of a flattened tree's arrays, and the content that they become in a writer."""

from collections.abc import Callable, Iterator, Mapping
from ctypes import string_at
from typing import Any, TypeAlias

from treevault.objects.codecs import Shards
from treevault.objects.flatten import Flat, Live, flatten
from treevault.transfer.sources import Source
from treevault.transfer.writer import Writer
from treevault_schemas.chunks.chunk import SMALL_LEAF
from treevault_schemas.errors import InvalidInput, Unsupported
from treevault_schemas.manifest.content import Content
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.nodes import map_leaves
from treevault_schemas.tree.paths import leaves_with_paths
from treevault_schemas.tree.shards import check_cover

Captured: TypeAlias = Source | Shards


def capture(live: Live) -> Captured:
    if (dense := live.dense) and dense.on_host and dense.nbytes < SMALL_LEAF:
        return Source((string_at(dense.address_of(live.value), dense.nbytes),), True, True)
    if live.framework is None:
        return Source((live.value,), borrowed=True)
    return live.framework.capture(live.value)


def is_spread(live: Live) -> bool:
    """Tell whether other processes hold parts of this array."""
    return (
        not live.dense and live.framework is not None and live.framework.spans_processes(live.value)
    )


class Captures(Mapping[Live, Captured]):
    """Captures each array only when it is asked for, since a view of an array takes a kilobyte."""

    def __init__(self, arrays: list[Live], capture: Callable[[Live], Captured]) -> None:
        self._arrays, self._capture = arrays, capture
        self.early: dict[Live, Captured] = {}

    def __getitem__(self, live: Live) -> Captured:
        return self.early.get(live) or self._capture(live)

    def __iter__(self) -> Iterator[Live]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


def capture_all(flat: Flat, alone: bool = True) -> Mapping[Live, Captured]:
    """Get the bytes of each array, uncopied. An array that is unfit is added to the faults.

    Capturing an array that spans processes may be collective, so that is done now, in this thread.
    `alone` says that no other process will add its shards.
    """
    captured, causes = Captures(flat.arrays, capture), {}
    for live in [live for live in flat.arrays if not live.dense]:
        try:
            if live.framework and is_spread(live):
                # Replicas are stored once, but every rank hashes its own, since they can drift.
                captured.early[live] = held = live.framework.capture(live.value, True)
                if alone and isinstance(held, Shards):
                    _check_whole(live, held)
        except InvalidInput as error:
            causes[live] = str(error)
    if causes:
        places = leaves_with_paths(flat.tree)
        flat.faults += [
            (path, causes[leaf]) for path, leaf in places if type(leaf) is Live and leaf in causes
        ]
    return captured


def _check_whole(live: Live, shards: Shards) -> None:
    try:
        check_cover(live.form.shape, [shard[:2] for shard in shards.held])
    except InvalidInput as gap:
        raise Unsupported(
            f"this is only one rank's share of a sharded array ({gap}); save from all ranks that "
            "hold it, before the process group is destroyed"
        ) from None


def write_array(writer: Writer, live: Live, captured: Captured) -> Array:
    if isinstance(captured, Shards):
        return writer.sharded(live.form, *captured)
    return writer.array(live.form, captured)


def content_of(flat: Flat, arrays: Mapping[Live, Array]) -> Content:
    return Content(
        map_leaves(lambda leaf: arrays[leaf] if type(leaf) is Live else leaf, flat.tree), flat.types
    )


def write_tree(writer: Writer, tree: Any, path: str = "") -> Content:
    """Write what this process holds of a tree, with no other rank. Errors name it as `path`."""
    flat = flatten(tree)
    captured = capture_all(flat)
    flat.faults = [(path + below, cause) for below, cause in flat.faults]
    flat.refuse_faults()
    arrays = {live: write_array(writer, live, held) for live, held in captured.items()}
    return content_of(flat, arrays)
