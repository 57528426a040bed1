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
"""A sweep follows this long after a change by this process."""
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


def sweep_soon(repository: Swept, at_once: bool = False) -> None:
    """Sweep the repository soon, and from then on regularly."""
    due = time.monotonic() + (0 if at_once else SOON_SECONDS)
    _watched[repository] = min(due, _watched.get(repository, due))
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
