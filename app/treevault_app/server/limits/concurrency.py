"""Limits on a worker's concurrent requests. A request waits for its turn, or gets a 503."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from typing import Any, TypeVar

from anyio import CapacityLimiter, to_thread

from treevault_app.server.settings import Settings
from treevault_schemas import budget
from treevault_schemas.errors import Unavailable
from treevault_schemas.limits import KiB

T = TypeVar("T")

SMALL_BODY = 256 * KiB
"""A connection buffers this much anyway, so a body of this size never waits for a turn."""
SLOW_SECONDS = 0.5
"""A transfer of chunks gives up its turn after this time, so a slow link blocks no other."""
_LONG_JOBS = 4


class Budget:
    """A quantity that requests borrow from, first come, first served."""

    def __init__(self, what: str, total: int, patience: float, free_up_to: int = 0) -> None:
        self._what, self._total, self._patience = what, total, patience
        self._free_up_to, self._left = free_up_to, total
        self._waiting: deque[tuple[int, asyncio.Event]] = deque()

    @asynccontextmanager
    async def take(self, amount: int = 1, seconds: float | None = None) -> AsyncIterator[None]:
        """Borrow `amount`, or at most the total, for the block or for its first `seconds`."""
        if amount <= self._free_up_to:
            yield
            return
        amount, granted = min(amount, self._total), asyncio.Event()
        self._waiting.append((amount, granted))
        self._grant()

        def give_back() -> None:
            if granted.is_set():
                self._left += amount
            else:
                self._waiting.remove((amount, granted))
            self._grant()

        with ExitStack() as exits:
            exits.callback(give_back)
            try:
                async with asyncio.timeout(self._patience):
                    await granted.wait()
            except TimeoutError:
                raise Unavailable(f"the server is busy with {self._what}; try again") from None
            if seconds is not None:
                exits.callback(asyncio.get_running_loop().call_later(seconds, exits.close).cancel)
            yield

    def _grant(self) -> None:
        while self._waiting and self._waiting[0][0] <= self._left:
            amount, granted = self._waiting.popleft()
            self._left -= amount
            granted.set()


class Capacity:
    def __init__(self, settings: Settings) -> None:
        patience = settings.queue_seconds
        self.uploads = Budget("other uploads", settings.max_uploads, patience)
        self.downloads = Budget("other downloads", settings.max_downloads, patience)
        self.heads = Budget("other HEAD requests", settings.max_downloads, patience)
        self.chunks_in = Budget("other saves", settings.blob_memory, patience, SMALL_BODY)
        self.chunks_out = Budget("other loads", settings.blob_memory, patience, SMALL_BODY)
        # Decoding takes a few hundred times a body's size, and the GIL.
        self.small_bodies = Budget("other bodies", 2 * SMALL_BODY, patience, 4 * KiB)
        self._long = Budget("other long jobs", _LONG_JOBS, patience)
        self._transfer_threads = CapacityLimiter(math.inf)
        self._parser_thread = CapacityLimiter(1)

    async def reserve(self, nbytes: int) -> None:
        """Reserve memory for the request. If that means waiting, a thread does it."""
        try:
            budget.reserve(nbytes)
        except Unavailable:
            await self.transfer(budget.reserve, nbytes)

    async def transfer(self, function: Callable[..., T], *args: Any) -> T:
        """Run work in a thread of its own. The caller holds a turn, which bounds the threads."""
        return await to_thread.run_sync(function, *args, limiter=self._transfer_threads)

    async def small(self, function: Callable[..., T], *args: Any) -> T:
        """Run brief work in the threads that small requests share."""
        return await to_thread.run_sync(function, *args)

    async def parse(self, function: Callable[..., T], *args: Any) -> T:
        """Run work that holds the GIL throughout. More threads than one would gain nothing."""
        return await to_thread.run_sync(function, *args, limiter=self._parser_thread)

    async def long(self, function: Callable[..., T], *args: Any) -> T:
        """Run a job that may read whole checkpoints."""
        async with self._long.take():
            return await self.transfer(function, *args)
