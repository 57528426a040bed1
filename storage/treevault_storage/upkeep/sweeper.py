"""The thread that runs gc for a process's open repositories, so that space comes back by itself."""

import atexit
import logging
import os
import threading
import time
import weakref
from contextlib import suppress
from typing import Protocol

SOON_SECONDS = 10
"""A sweep follows this long after a delete, or the like, in this process."""
PERIOD_SECONDS = 30
"""This often, a sweep looks for what other processes left, and for holds that expired."""


class Swept(Protocol):
    def sweep(self) -> None:
        """Free what is due. This raises no TreevaultError."""


_watched: weakref.WeakKeyDictionary[Swept, float] = weakref.WeakKeyDictionary()
"""The time of each repository's next sweep."""
_owed: set[Swept] = set()
"""The repositories that are known to hold garbage, kept alive until it is gone."""
_threads: dict[int, threading.Thread] = {}


def watch(repository: Swept) -> None:
    _watched[repository] = time.monotonic() + PERIOD_SECONDS
    _start()


def sweep_soon(repository: Swept) -> None:
    if (due := _watched.get(repository)) is not None:
        _watched[repository] = min(due, time.monotonic() + SOON_SECONDS)
        _owed.add(repository)
        _start()


def forget(repository: Swept) -> None:
    _watched.pop(repository, None)
    _owed.discard(repository)


def _start() -> None:
    if os.getpid() not in _threads:  # A forked child has none of its parent's threads.
        thread = threading.Thread(target=_run, name="treevault-gc", daemon=True)
        if _threads.setdefault(os.getpid(), thread) is thread:
            with suppress(RuntimeError):  # The interpreter is exiting, and `close` sweeps.
                thread.start()


def _run() -> None:
    while True:
        time.sleep(1)
        try:
            sweep_due(time.monotonic())
        except Exception:  # The other repositories still need this thread.
            logging.getLogger("treevault").exception("a sweep failed")


def sweep_due(moment: float) -> None:
    for reference in _watched.keyrefs():
        repository = reference()
        if repository is not None and _watched.get(repository, moment) < moment:
            _watched[repository] = time.monotonic() + PERIOD_SECONDS
            _owed.discard(repository)
            repository.sweep()


@atexit.register
def _sweep_owed() -> None:
    for repository in list(_owed):
        repository.sweep()


os.register_at_fork(after_in_child=_owed.clear)
