"""The process's worker threads, and the one that keeps uploads and leases alive.

They are daemons, all started at first use. `ThreadPoolExecutor` refuses work once the interpreter
begins to exit, which is when a pending asynchronous save still needs it.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from treevault_schemas.errors import TreevaultError
from treevault_schemas.store import HOLD_SECONDS, Store

T = TypeVar("T")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Workers:
    """Threads that take jobs in order. A job never waits for another job of the same workers."""

    def __init__(self, count: int, name: str) -> None:
        self.count = count
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        for _ in range(count):
            threading.Thread(target=self._work, name=name, daemon=True).start()

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((future, partial(function, *args)))
        return future

    def stop(self) -> None:
        for _ in range(self.count):
            self._jobs.put(None)

    def _work(self) -> None:
        while job := self._jobs.get():
            _run(*job)
            del job  # It holds the user's arrays.


def _run(future: Future[T], function: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


class _Shared:
    def __init__(self) -> None:
        # More threads than cores, since each often waits for a disk or a socket.
        self.workers = Workers(min(32, 2 * cores() + 4), "treevault")
        self.holds: dict[object, tuple[Store, str]] = {}
        threading.Thread(target=self._renew, name="treevault-renew", daemon=True).start()

    def _renew(self) -> None:
        while True:
            time.sleep(HOLD_SECONDS / 5)
            for store, hold in list(self.holds.values()):
                with suppress(TreevaultError):  # The work itself will meet and report an outage.
                    store.renew(hold)


_by_process: dict[int, _Shared] = {}


def _shared() -> _Shared:
    pid = os.getpid()  # A forked child has none of its parent's threads.
    return _by_process.get(pid) or _by_process.setdefault(pid, _Shared())


def workers() -> Workers:
    return _shared().workers


@contextmanager
def renewing(store: Store, hold: str) -> Iterator[None]:
    """Keep an upload or a lease from expiring."""
    holds, key = _shared().holds, object()
    holds[key] = (store, hold)
    try:
        yield
    finally:
        del holds[key]


def settle(futures: list[Future[Any]]) -> None:
    """Cancel what has not begun and wait for the rest, so that no job outlives its buffers."""
    for future in [future for future in futures if not future.cancel()]:
        future.exception()
