"""A copy of a tree's bytes, in memory that is kept from one asynchronous save to the next."""

from collections.abc import Mapping
from concurrent.futures import Future

import numpy as np

from treevault.objects.codecs import Shards
from treevault.objects.flatten import Live
from treevault.saving.capture import Captured
from treevault.transfer.sources import Source
from treevault.transfer.threads import cores, settle, workers
from treevault_schemas.chunks.chunk import SMALL_LEAF
from treevault_schemas.tree.arrays import Form
from treevault_schemas.tree.dtypes import NDArray

_Copies = list[tuple[NDArray, NDArray]]


class Snapshots:
    """The memory is kept, because faulting in fresh pages costs several times the copy itself."""

    def __init__(self) -> None:
        self._memory: NDArray = np.empty(0, np.uint8)
        self._used = 0

    def take(self, lazy: Mapping[Live, Captured]) -> dict[Live, Captured]:
        """Copy the bytes, so that later changes do not count. This overwrites the last snapshot."""
        captured = dict(lazy)
        sizes = [size for live, held in captured.items() for size in _sizes(live.form, held)]
        total = sum(size for size in sizes if size >= SMALL_LEAF)
        if not total <= self._memory.size <= 4 * total + SMALL_LEAF:
            self.free()
            self._memory = np.empty(total, np.uint8)
        self._used = 0
        copies: _Copies = []
        snapshot: dict[Live, Captured] = {}
        for live, held in captured.items():
            if isinstance(held, Shards):
                shards = [
                    (
                        start,
                        shape,
                        self._keep(source, live.form._replace(shape=shape).nbytes, copies),
                    )
                    for start, shape, source in held.held
                ]
                snapshot[live] = Shards(held.layout, shards)
            else:
                snapshot[live] = self._keep(held, live.form.nbytes, copies)
        _copy_in_parallel(copies)
        for live in captured:
            live.value = None  # The program may free its arrays now.
        return snapshot

    def free(self) -> None:
        self._memory = np.empty(0, np.uint8)

    def _keep(self, source: Source, size: int, copies: _Copies) -> Source:
        if source.origin:
            return source
        if size < SMALL_LEAF:
            return Source((b"".join(source.buffers),), borrowed=True)
        start = self._used
        for buffer in source.buffers:
            data = np.frombuffer(buffer, np.uint8)
            goal = self._memory[self._used : self._used + data.size]
            self._used += data.size
            if source.borrowed:
                copies.append((goal, data))
            else:
                goal[...] = data
        return Source((self._memory[start : self._used].data,), borrowed=True, stable=True)


def _sizes(form: Form, held: Captured) -> list[int]:
    if isinstance(held, Shards):
        return [form._replace(shape=shape).nbytes for _, shape, s in held.held if not s.origin]
    return [] if held.origin else [form.nbytes]


def _copy_in_parallel(copies: _Copies) -> None:
    count = min(cores(), 8)  # More than these only share the same memory bandwidth.
    if sum(data.size for _, data in copies) < 64 * SMALL_LEAF:
        count = 1

    def copy(share: int) -> None:
        for goal, data in copies:
            cut = slice(data.size * share // count, data.size * (share + 1) // count)
            goal[cut] = data[cut]

    futures: list[Future[None]] = [workers().submit(copy, share) for share in range(1, count)]
    try:
        copy(0)
        for future in futures:
            future.result()
    finally:
        settle(futures)
