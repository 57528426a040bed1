"""The verified chunks that a follower holds, from which a load needs no store.

A chunk is held as memory and the few words that have yet to be written into that memory. Where a
target's own memory can serve, the follower keeps no copy, and a load writes only those words. Every
other chunk has memory of its own, on which the next checkpoint's patches are applied.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple, TypeAlias

import numpy as np

from treevault.transfer.plan import Target, steps
from treevault.transfer.reader import Reader
from treevault.transfer.threads import settle, workers
from treevault_schemas.chunks.chunk import CHUNK_SIZE, SMALL_LEAF, Chunk, chunk_hash, scratch
from treevault_schemas.chunks.encodings import apply_patches
from treevault_schemas.chunks.reading import fetch_ranges
from treevault_schemas.errors import Conflict, InvalidInput
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.dtypes import NDArray, numpy_dtype

_Place: TypeAlias = tuple[str, int]
"""An array's path, and the number of a chunk among those that are read from the array."""
_BATCH_BYTES = 4 * CHUNK_SIZE
_SAMPLE_BYTES = 2048
_CHANGED = "the target has changed since this update was fetched; fetch again"


class _Edits(NamedTuple):
    """Words to write into memory. Writing them twice does no harm."""

    indexes: NDArray
    words: NDArray


class _Held:
    """One chunk. `target` is the program's memory that the chunk is meant for, if there is any."""

    def __init__(
        self, hash: str, target: memoryview | None, memory: memoryview, edits: _Edits | None
    ) -> None:
        self.hash, self.target = hash, target
        # One attribute, since the next fetch may read it while a load changes it.
        self.state = memory, edits
        start, end = _untouched(len(memory), edits) if memory is target else (0, 0)
        self.sample = start, bytes(memory[start : min(end, start + _SAMPLE_BYTES)])
        """An offset and the bytes there, which the target is relied on to keep."""

    def write_to(self, into: memoryview) -> None:
        memory, edits = self.state
        is_target = self.target is not None and _address(into) == _address(self.target)
        if memory is self.target and not is_target:
            if chunk_hash(_edited(_copy(memory, into), edits)) != self.hash:
                raise Conflict(_CHANGED)
            return
        _edited(memory, edits)
        if memory is not self.target:
            _copy(memory, into)
        self.state = self.target if is_target and self.target else memory, None


class _Need(NamedTuple):
    place: _Place
    array: Array
    chunk: Chunk
    target: memoryview | None


class HeldChunks:
    """The chunks of one checkpoint. Set it as a reader's `held` to load from these chunks alone."""

    def __init__(self) -> None:
        self.targets: dict[_Place, tuple[int, int]] = {}
        """The address and the size of each piece of the program's memory that holds a chunk."""
        self._by_place: dict[_Place, _Held] = {}
        self._by_hash: dict[str, _Held] = {}
        self._by_address: dict[tuple[str, int], _Held] = {}

    def advance(
        self, reader: Reader, reads: Iterable[tuple[Target, bool]], paths: Mapping[Array, str]
    ) -> "HeldChunks":
        """Download and verify what these reads need and is not held yet. No target is written.

        Each read comes with whether its memory is the program's own, and outlasts the load.
        """
        new, counts, size = HeldChunks(), Counter[str](), 0
        batches: list[list[_Need]] = [[]]
        for read, lasts in reads:
            for array, chunk, to in steps(read):
                counts[path := paths.get(array, "")] += 1
                place, target = (path, counts[path]), None
                if lasts and isinstance(to, memoryview) and chunk.size >= SMALL_LEAF:
                    target, new.targets[place] = to, (_address(to), len(to))
                if (size := size + chunk.size) > _BATCH_BYTES:
                    batches.append([])
                    size = chunk.size
                batches[-1].append(_Need(place, array, chunk, target))
        futures = [workers().submit(self._fetch, reader, batch, new) for batch in batches]
        try:
            if damaged := [array for future in futures for array in future.result()]:
                raise reader.damage(damaged)
        finally:
            settle(futures)
        return new

    def check_targets(self) -> None:
        """Refuse a target that was overwritten. Hashing it would take longer than a whole copy."""
        for held in self._by_address.values():
            start, sample = held.sample
            if held.target and bytes(held.target[start : start + len(sample)]) != sample:
                raise Conflict(_CHANGED)

    def __call__(self, reads: Sequence[tuple[Chunk, memoryview]]) -> None:
        """Fill each buffer with its chunk."""
        for chunk, into in reads:
            hash = chunk.hash
            if not (
                held := self._by_address.get((hash, _address(into))) or self._by_hash.get(hash)
            ):
                raise InvalidInput(
                    "this update was fetched for a template that takes only a part of the tree or "
                    "of an array; follow a path= without a template to get whole tensors"
                )
            held.write_to(into)

    def _fetch(self, reader: Reader, batch: list[_Need], new: "HeldChunks") -> list[Array]:
        """Add the chunks to `new`. Returns the arrays that are damaged."""
        patched: list[tuple[_Need, memoryview, _Edits | None, memoryview, list[Chunk]]] = []
        whole: list[tuple[_Need, memoryview]] = []
        for need in batch:
            place, _, chunk, target = need
            before = self._by_place.get(place)
            if before and self.targets.get(place) == new.targets.get(place):
                memory, edits = before.state
                memory = target if target and memory is before.target else memory
            else:
                memory, edits = target or scratch(0), None
            data = scratch(chunk.size)
            if len(memory) != chunk.size:
                whole.append((need, data))
                continue
            # The program may have changed its own memory, so that is hashed.
            held = before.hash if before and memory is not target else ""
            if held != chunk.hash:
                held = held or chunk_hash(_edited(_copy(memory, data), edits))
            if held == chunk.hash:
                new._add(need, memory, edits)
            elif patches := _patches_since(chunk, held, bool(before and before.hash == held)):
                if memory is not target:
                    _edited(_copy(memory, data), edits)
                patched.append((need, memory, edits, data, patches))
            else:
                whole.append((need, data))
        stored = iter(fetch_ranges(reader.store.fetch, [p for item in patched for p in item[-1]]))
        for need, memory, edits, data, patches in patched:
            applied = apply_patches([next(stored) for _ in patches], data)
            if applied and chunk_hash(data) == need.chunk.hash:
                new._add(need, *_as_edits(data, memory, edits))
            else:
                whole.append((need, data))
        bad = reader.read_chunks([(need.chunk, data) for need, data in whole])
        for need, data in whole:
            new._add(need, data, None)
        return [need.array for need, _ in whole if need.chunk in bad]

    def _add(self, need: _Need, memory: memoryview, edits: _Edits | None) -> None:
        hash = need.chunk.hash
        self._by_place[need.place] = held = _Held(hash, need.target, memory, edits)
        if need.target:
            self._by_address[hash, _address(need.target)] = held
            self._by_hash.setdefault(hash, held)
        else:
            self._by_hash[hash] = held


def whole_reads(arrays: Iterable[Array]) -> Iterator[tuple[Target, bool]]:
    """Give a read of each array for `HeldChunks.advance`. Its memory is never touched."""
    for array in arrays:
        yield Target(array, np.empty(array.form.shape, numpy_dtype(array.form.dtype))), False


def _patches_since(chunk: Chunk, held: str, is_last_seen: bool) -> list[Chunk]:
    """List the patches that lead from bytes with the hash `held` to the chunk, oldest first.

    A shortcut does not name its base, which is likely to be the chunk that the follower saw last.
    """
    oldest, *later = list(takewhile(lambda link: link.hash != held, chunk.links()))[::-1]
    first = oldest if oldest.base else oldest.shortcut if is_last_seen else None
    return [first, *later] if first else []


def _as_edits(
    data: memoryview, memory: memoryview, pending: _Edits | None
) -> tuple[memoryview, _Edits | None]:
    """Express `data` as edits of `memory`, unless many words differ."""
    word = np.dtype(f"u{math.gcd(len(data), 8)}")
    words = np.frombuffer(data, word)
    differs = words != np.frombuffer(memory, word)
    if pending:
        differs[pending.indexes] = True  # An earlier update may yet be written into the memory.
    indexes = np.flatnonzero(differs)
    return (
        (memory, _Edits(indexes, words[indexes])) if len(indexes) < len(words) / 4 else (data, None)
    )


def _untouched(size: int, edits: _Edits | None) -> tuple[int, int]:
    """Find the longest range of a chunk's bytes without an edit."""
    if not edits:
        return 0, size
    width = edits.words.itemsize
    bounds = np.concatenate([[-1], edits.indexes, [size // width]])
    longest = np.diff(bounds).argmax()
    return int(bounds[longest] + 1) * width, int(bounds[longest + 1]) * width


def _edited(memory: memoryview, edits: _Edits | None) -> memoryview:
    if edits:
        np.frombuffer(memory, edits.words.dtype)[edits.indexes] = edits.words
    return memory


def _copy(data: memoryview, into: memoryview) -> memoryview:
    np.copyto(np.frombuffer(into, np.uint8), np.frombuffer(data, np.uint8))  # Without the GIL.
    return into


def _address(memory: memoryview) -> int:
    return np.frombuffer(memory, np.uint8).ctypes.data
