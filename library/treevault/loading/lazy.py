"""A checkpoint that stays open, and its tree with a `LazyArray` in place of each array."""

import os
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from treevault.adapters.lazy import LazyArray
from treevault.loading.options import Options
from treevault.loading.pending import PendingArrays, fill_from
from treevault.loading.read_ahead import ReadAhead
from treevault.loading.rebuild import Rebuilder
from treevault.objects.codecs import Destination, Shards
from treevault.objects.flatten import Splitter
from treevault.objects.opaque import Opaque
from treevault.transfer.boxes import Selection, box
from treevault.transfer.indexing import read_index
from treevault.transfer.reader import Reader
from treevault.transfer.sources import Origin, Source, bytes_of
from treevault.transfer.threads import workers
from treevault_schemas.chunks.chunk import CHUNK_SIZE, SMALL_LEAF, Buffer
from treevault_schemas.errors import InvalidInput, Unsupported
from treevault_schemas.tree.arrays import Array, Chunks, Form, Sharded
from treevault_schemas.tree.dtypes import NDArray, numpy_dtype
from treevault_schemas.tree.nodes import Node, Tree, leaves
from treevault_schemas.tree.paths import TreePath, leaves_with_paths, locate
from treevault_schemas.tree.types import BUILT_IN


class OpenCheckpoint:
    """Owns a reader, and so a lease, until `close` or until the last lazy array is dropped.

    Nothing here refers back to a lazy array, so dropping the tree frees this object at once.
    """

    def __init__(self, reader: Reader, options: Options, owns_reader: bool = True) -> None:
        self.arrays: list[Array] = []
        self.used: set[Array] = set()
        """The arrays of which the program has read any part."""
        self._reader, self._ahead = reader, ReadAhead(reader, self.arrays)
        self._rebuilder = Rebuilder(reader.content.types, replace(options, unknown="opaque"))
        self._memory = PendingArrays(options.device)
        self._allocators: dict[Form, Callable[[Any], Destination]] = {}
        self._refusal: str | None = "it is being opened"
        owner = os.getpid() if owns_reader else None
        self._release = weakref.finalize(self, _release_soon, reader, owner)

    def tree(self, saved: Tree) -> Any:
        """Build the lazy tree of a stored subtree. Call this once."""
        tied: dict[Array, LazyArray] = {}
        built = self._build(saved, tied)
        self.arrays += tied
        self._refusal = None
        return built

    def close(self, reason: str) -> None:
        self._refusal = reason
        self._ahead.stop()
        self._release()

    def check_open(self) -> None:
        if self._refusal:
            ref = self._reader.checkpoint.ref
            raise InvalidInput(f"the lazy arrays of {ref} cannot be read: {self._refusal}")

    def form(self, number: int) -> Form:
        return self._rebuilder.converted(self.arrays[number].form)

    def read(self, number: int, index: Any) -> Any:
        array = self._use(number)
        if index is Ellipsis or (
            type(index) is slice and index == slice(None) and array.form.shape
        ):
            return self._ahead.read(number, "framework", self._allocate)
        values, (dtype, _, framework, *_) = (
            read_index(self._reader, array, index),
            self.form(number),
        )
        if framework == "numpy" and not isinstance(values, np.ndarray):
            return values
        values = np.asarray(values, numpy_dtype(dtype))
        form = Form(dtype, values.shape, framework)
        destination = self._memory.allocator(form)(None)
        fill_from(values, destination, form)
        return destination.finish()

    def read_numpy(self, number: int) -> NDArray:
        self._use(number)
        values: NDArray = self._ahead.read(number, "numpy", self._allocate_numpy)
        return values

    def capture(self, number: int) -> Source | Shards:
        """Give a save the array's chunks, and its bytes in case the save is to another vault."""
        array, content = self.arrays[number], self._reader.content
        if array in content.by_rank:
            place = next(path for path, leaf in leaves_with_paths(content.tree) if leaf is array)
            raise Unsupported(
                f"each rank has its own values of {place} in {self._reader.checkpoint.ref}, "
                "and a lazy array has only rank 0's; `fork` keeps them all, or read it with [...] "
                "to save rank 0's alone"
            )
        data = array.data
        if not isinstance(data, Sharded):
            return self._source(number, None, data)
        shards = [
            (start, shape, self._source(number, box(start, shape), chunks))
            for start, shape, chunks in data.shards
        ]
        return Shards(replace(data, shards=()), shards)

    def _source(self, number: int, selection: Selection | None, chunks: Chunks) -> Source:
        def buffers() -> Iterator[Buffer]:
            array = self._use(number)
            if selection is None and array.form.nbytes <= CHUNK_SIZE:
                yield bytes_of(self.read_numpy(number))  # Small arrays are fetched many at a time.
            else:
                yield from self._reader.stream(array, selection)

        return Source(buffers(), origin=Origin(self._reader.store, self._reader.checkpoint, chunks))

    def _use(self, number: int) -> Array:
        self.check_open()
        self.used.add(array := self.arrays[number])
        return array

    def _allocate(self, number: int) -> Destination:
        allocate = self._allocators.get(saved := self.arrays[number].form)
        if allocate is None:  # Whoever looks into a checkpoint need not have its GPU.
            form = self.form(number)._replace(device=None)
            allocate = self._allocators[saved] = self._memory.allocator(form)
        return allocate(None)

    def _allocate_numpy(self, number: int) -> Destination:
        form = self.arrays[number].form
        values = np.empty(form.shape, numpy_dtype(form.dtype))
        return Destination(((values, None),), lambda: values)

    def _read_now(self, saved: Node) -> Any:
        """Read a small node that programs use as one value, such as a PRNG key or a generator."""
        rebuilder = Rebuilder(self._rebuilder.types, Options())
        plan = rebuilder.rebuild(saved, "")
        if rebuilder.faults:
            raise rebuilder.faults[0][1]
        rebuilder.pending.read(self._reader)
        return plan()

    def _build(self, saved: Tree, tied: dict[Array, LazyArray]) -> Any:
        if type(saved) is Array:
            if (lazy := tied.get(saved)) is None:
                lazy = tied[saved] = LazyArray(self, len(tied))
            return lazy
        if type(saved) is not Node:
            return self._rebuilder.value(saved)
        children = [self._build(child, tied) for child in saved.children]
        # A class may be unknown, or need real arrays, as a sparse tensor does. Building such a node
        # fails, since no lazy array can be read yet, or loses one. The node then stays opaque.
        with suppress(Exception):
            codec, parts = self._rebuilder.open_node(saved)
            if not (codec.adopt or codec.context_from == "both"):
                built = codec.build(parts._replace(children=list(children)))
                if saved.type in BUILT_IN or _lazy(codec.split(built).children) == _lazy(children):
                    return built
            elif sum(a.form.nbytes for a in leaves(saved) if type(a) is Array) < SMALL_LEAF:
                return self._read_now(saved)
        return self._rebuilder.opaque(saved, children)


def at(tree: Any, path: TreePath) -> Any:
    """Return the part of a tree that a path names, such as a leaf of a lazy checkpoint.

    Args:
        tree: Any tree that could be saved.
        path: A path in any of the forms that `load` takes.

    Returns:
        The subtree or the leaf itself, not a copy.

    Raises:
        PathNotFound: The tree has no such path.

    >>> at({"model": {"layers": [5, 6]}}, "model.layers.1")
    6
    """
    splitter = Splitter()

    def as_node(value: Any) -> Tree:
        if type(value) is Opaque:
            return value.stored
        codec = splitter.node_codec(value)
        return codec and splitter.node(codec, codec.split(value))

    return locate(tree, path, as_node)[1]


def _lazy(children: list[Any]) -> set[int]:
    return {id(child) for child in children if type(child) is LazyArray}


def _release_soon(reader: Reader, owner: int | None) -> None:
    # The cycle collector may call this in a thread that holds one of the store's locks. A worker
    # can wait for that lock, where this thread could not. A forked child owns no lease.
    if owner == os.getpid():
        wait([workers().submit(reader.close)], timeout=2)
