"""The future of a background save. If nobody asks for its error, the process exits with one."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from treevault_schemas.runs.checkpoints import Checkpoint

_unheard: dict["Pending", None] = {}
"""The saves that are under way, and the failed saves whose errors nobody has seen."""
_watched_children: set[int] = set()


class Pending(Future[Checkpoint]):
    """A background save. Its failure counts as seen once `result` or `exception` is called."""

    def __init__(self, run: str) -> None:
        super().__init__()
        self.run, self.pid = run, os.getpid()
        self.set_running_or_notify_cancel()
        _unheard[self] = None
        if multiprocessing.parent_process() and self.pid not in _watched_children:
            # A forked child of multiprocessing runs no exit handlers but these.
            _watched_children.add(self.pid)
            multiprocessing.util.Finalize(None, _report, (lambda: True,), exitpriority=-1000)

    @property
    def unheard(self) -> bool:
        """True if this process began the save, and the save is under way or failed unseen."""
        return self.pid == os.getpid() and self in _unheard

    def set_result(self, result: Checkpoint) -> None:
        del _unheard[self]
        super().set_result(result)

    def result(self, timeout: float | None = None) -> Checkpoint:
        """Wait for the save, and raise its error if it failed.

        Args:
            timeout: The seconds to wait. By default, until the save ends.

        Returns:
            The checkpoint, which is now durable.

        Raises:
            TimeoutError: The save is still under way.

        >>> vault.save_async("gpt2", {"step": 500}, step=500).result().ref
        'gpt2@500'
        """
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait for the save, and return its error instead of raising it.

        Args:
            timeout: The seconds to wait. By default, until the save ends.

        Returns:
            The error, or None if the save succeeded.

        Raises:
            TimeoutError: The save is still under way.

        >>> vault.save_async("gpt2", {"step": 500}, step=500).exception() is None
        True
        """
        error = super().exception(timeout)
        _unheard.pop(self, None)
        return error


class _FailsLastFlush:
    """Standard error, except that the flush with which the process ends fails.

    An exit handler cannot set the exit status, and `os._exit` would skip the other handlers. But
    Python exits with status 120 if it cannot flush its standard streams after them.
    """

    def __init__(self, stream: Any, is_last: Callable[[], bool]) -> None:
        self._stream, self._is_last = stream, is_last

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        if self._stream is not None:
            self._stream.flush()
        if self._is_last():
            self._is_last = lambda: False
            raise OSError("a background save was lost")


def _report(is_last_flush: Callable[[], bool]) -> None:
    mine = [pending for pending in list(_unheard) if pending.unheard]
    wait(mine)
    failures = [error for pending in mine if (error := pending.exception())]
    for error in failures:
        traceback.print_exception(error)
    if failures:
        sys.stderr = _FailsLastFlush(sys.stderr, is_last_flush)


atexit.register(_report, sys.is_finalizing)
