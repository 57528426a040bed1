"""A copy of a tree's bytes, in memory that is kept from one asynchronous save to the next.

Training stands still while the copy is made, so an array that lies ready in host memory costs one
`memmove` and nothing else. Its `Source` is made later, in the background.
"""

from collections import deque
from collections.abc import Mapping
from ctypes import memmove
from functools import cache
from itertools import accumulate, starmap

import numpy as np

from treevault.objects.codecs import Shards
from treevault.objects.flatten import Live
from treevault.saving.capture import Captured, Captures
from treevault.transfer.sources import Source
from treevault.transfer.threads import cores, settle, workers
from treevault_schemas.chunks.chunk import SMALL_LEAF
from treevault_schemas.limits import MiB
from treevault_schemas.tree.arrays import Form
from treevault_schemas.tree.dtypes import NDArray

_Move = tuple[int, int, int]
"""The arguments of `memmove`: the address to copy to, the address to copy from, and the size."""


class Snapshots:
    """The memory is kept, because faulting in fresh pages costs several times the copy itself."""

    def __init__(self) -> None:
        self._memory: NDArray = np.empty(0, np.uint8)

    def take(self, lazy: Mapping[Live, Captured]) -> Mapping[Live, Captured]:
        """Copy the bytes, so that later changes do not count. This overwrites the last snapshot."""
        ready = {live: live.dense for live in lazy if live.dense and live.dense.on_host}
        others = {live: lazy[live] for live in lazy if live not in ready}
        sizes = [dense.nbytes for dense in ready.values()]
        self._used = sum(sizes)
        total = self._used + sum(_size(live.form, held) for live, held in others.items())
        if not total <= self._memory.size <= 4 * total + SMALL_LEAF:
            self.free()
            self._memory = np.empty(total, np.uint8)
        goals = accumulate(sizes, initial=self._memory.ctypes.data)
        addresses = [dense.address_of(live.value) for live, dense in ready.items()]
        moves = list(zip(goals, addresses, sizes, strict=False))
        kept = {live: self._keep_all(live.form, held, moves) for live, held in others.items()}
        _move_in_parallel(moves)
        for live in lazy:
            live.value = None  # The program may free its arrays now.
        memory = self._memory.data

        @cache
        def starts() -> dict[Live, int]:
            return dict(zip(ready, accumulate(sizes, initial=0), strict=False))

        def copy_of(live: Live) -> Captured:
            if live in kept:
                return kept[live]
            start = starts()[live]
            return Source((memory[start : start + ready[live].nbytes],), True, True)

        return Captures(list(lazy), copy_of)

    def free(self) -> None:
        self._memory = np.empty(0, np.uint8)

    def _keep_all(self, form: Form, held: Captured, moves: list[_Move]) -> Captured:
        if not isinstance(held, Shards):
            return self._keep(held, form.nbytes, moves)
        shards = [
            (start, shape, self._keep(source, form._replace(shape=shape).nbytes, moves))
            for start, shape, source in held.held
        ]
        return Shards(held.layout, shards)

    def _keep(self, source: Source, size: int, moves: list[_Move]) -> Source:
        """Give a source its place in the memory. Borrowed bytes are left for `moves` to copy."""
        if source.origin:
            return source
        goal, filled = self._memory[self._used : self._used + size], 0
        self._used += size
        if source.download:
            source.download(goal)
            return Source((goal.data,), borrowed=True, stable=True)
        for buffer in source.buffers:
            data = np.frombuffer(buffer, np.uint8)
            part, filled = goal[filled : filled + data.size], filled + data.size
            if source.borrowed and type(source.buffers) is tuple and part.size == data.size > MiB:
                moves.append((part.ctypes.data, data.ctypes.data, data.size))
            else:
                part[...] = data
        return Source((goal[:filled].data,), borrowed=True, stable=True)


def _size(form: Form, held: Captured) -> int:
    if isinstance(held, Shards):
        return sum(form._replace(shape=shape).nbytes for _, shape, s in held.held if not s.origin)
    return 0 if held.origin else form.nbytes


def _move_in_parallel(moves: list[_Move]) -> None:
    # Threads that shared the small moves would only wait for the GIL.
    large = [move for move in moves if move[2] > MiB]
    count = min(cores(), 8) if large else 1  # More threads only share the same memory bandwidth.

    def move(share: int) -> None:
        for goal, address, size in large:
            start, end = size * share // count, size * (share + 1) // count
            memmove(goal + start, address + start, end - start)

    futures = [workers().submit(move, share) for share in range(1, count)]
    try:
        move(0)
        deque(starmap(memmove, [move for move in moves if move[2] <= MiB] if large else moves), 0)
        for future in futures:
            future.result()
    finally:
        settle(futures)
