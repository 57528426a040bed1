"""The readiness check, which answers at once even while storage is slow."""

import asyncio
import time
from collections.abc import Callable

from anyio import CapacityLimiter, to_thread

from treevault_app.server.monitoring.logs import log
from treevault_schemas.errors import TreevaultError

_WAIT_SECONDS = 0.3


class Health:
    """Runs one `ping` at a time. The last result stands while a ping takes under `patience`."""

    def __init__(self, ping: Callable[[], None], patience: float) -> None:
        self._ping, self._patience = ping, patience
        self._running: asyncio.Task[None] | None = None
        self._began, self._reached = 0.0, True

    async def is_good(self) -> bool:
        if self._running is None or self._running.done():
            self._running, self._began = asyncio.create_task(self._try()), time.monotonic()
        overdue = self._began + self._patience
        done, _ = await asyncio.wait([self._running], timeout=_WAIT_SECONDS)
        if not done and time.monotonic() > overdue:
            log.error("the health check has had no answer for %g s", self._patience)
            return False
        return self._reached

    async def _try(self) -> None:
        try:
            await to_thread.run_sync(self._ping, limiter=CapacityLimiter(1), abandon_on_cancel=True)
        except Exception as error:
            self._reached = False
            unforeseen = not isinstance(error, TreevaultError)
            log.error("the health check failed: %s", error, exc_info=unforeseen)
        else:
            self._reached = True
