"""The open repositories of projects. A thread closes each one that has become idle."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from treevault_storage.repository import Repository

log = logging.getLogger(__name__)

IDLE_SECONDS = 30
MOST_IDLE = 32


@dataclass
class _Open:
    repository: Repository
    users: int = 0
    last_used: float = 0


class Pool:
    """Shares one repository for each project's folder, which `open_folder` opens."""

    def __init__(self, open_folder: Callable[[str], Repository]) -> None:
        self._open_folder = open_folder
        self._open: dict[str, _Open] = {}
        self._changed = threading.Condition()
        self._closing = False
        self._closer = threading.Thread(target=self._close_idle, name="projects", daemon=True)
        self._closer.start()

    def take_if_open(self, folder: str) -> Repository | None:
        """Take the repository if it is open already. This never blocks."""
        with self._changed:
            if found := self._open.get(folder):
                found.users += 1
        return found.repository if found else None

    def take(self, folder: str) -> Repository:
        """Return the repository, which stays open until `give_back`."""
        if repository := self.take_if_open(folder):
            return repository
        # Outside the lock, so that a project that is slow to open holds up no other.
        ours = _Open(self._open_folder(folder))
        with self._changed:
            found = self._open.setdefault(folder, ours)
            found.users += 1
            self._changed.notify()
        if found is not ours:
            ours.repository.close()
        return found.repository

    def give_back(self, folder: str) -> None:
        with self._changed:
            found = self._open[folder]
            found.users, found.last_used = found.users - 1, time.monotonic()

    @contextmanager
    def borrowed(self, folder: str) -> Iterator[Repository]:
        repository = self.take(folder)
        try:
            yield repository
        finally:
            self.give_back(folder)

    def close_if_idle(self, folder: str) -> None:
        with self._changed:
            if not (found := self._open.get(folder)) or found.users:
                return
            del self._open[folder]
        found.repository.close()

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._closer.join()
        for found in self._open.values():
            found.repository.close()

    def _close_idle(self) -> None:
        while repository := self._next_to_close():
            try:
                repository.close()
            except Exception:  # The other projects still need this thread.
                log.exception("closing %r failed", repository)

    def _next_to_close(self) -> Repository | None:
        with self._changed:
            while not self._closing:
                idle = [(o.last_used, folder) for folder, o in self._open.items() if not o.users]
                if len(idle) > MOST_IDLE or (
                    idle and min(idle)[0] + IDLE_SECONDS < time.monotonic()
                ):
                    return self._open.pop(min(idle)[1]).repository
                self._changed.wait(1 if self._open else None)
        return None
