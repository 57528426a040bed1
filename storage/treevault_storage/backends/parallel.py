"""Asking a backend for many things side by side, since each answer may take a round trip."""

import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")

_THREADS = 32
_MANY = 256
"""For fewer calls than this to a directory, threads cost more than they save."""


def ask_each(function: Callable[[K], V], keys: Iterable[K], remote: bool) -> dict[K, V]:
    """Call the function on each key, and give the results in the keys' order.

    A ThreadPoolExecutor would refuse once the script has ended, which is when its last background
    save commits and its last sweep runs.

    >>> ask_each(abs, range(-99, 0), remote=True)[-7]
    7
    """
    order = list(keys)
    waiting, results, errors = iter(order), dict[K, V](), list[BaseException]()

    def work() -> None:
        try:
            for key in waiting:
                if errors:
                    return
                results[key] = function(key)
        except BaseException as error:
            errors.append(error)

    helpers = []
    with suppress(RuntimeError):  # From Python 3.12, none may start while the interpreter exits.
        for _ in range(min(_THREADS, len(order)) - 1 if remote or len(order) > _MANY else 0):
            (thread := threading.Thread(target=work, name="treevault-ask", daemon=True)).start()
            helpers.append(thread)
    work()
    for thread in helpers:
        thread.join()
    if errors:
        raise errors[0]
    return {key: results[key] for key in order}


class Background:
    """Runs calls beside their caller, at most `limit` at a time. With a limit of 0, in turn."""

    def __init__(self, limit: int) -> None:
        self._limit = min(limit, _THREADS - 1)
        self._turns = threading.Semaphore(self._limit)
        self.errors: list[BaseException] = []

    def start(self, function: Callable[[], object]) -> None:
        """Wait for a turn, and start the call. Then raise the error of any earlier call."""

        def work() -> None:
            try:
                function()
            except BaseException as error:
                self.errors.append(error)
            finally:
                self._turns.release()

        if not self._limit:
            function()
            return
        self._turns.acquire()
        try:
            threading.Thread(target=work, name="treevault-send", daemon=True).start()
        except RuntimeError:  # The interpreter is exiting.
            work()
        if self.errors:
            raise self.errors[0]

    def wait(self) -> None:
        """Wait until no call is running."""
        with ExitStack() as turns:
            for _ in range(self._limit):
                turns.enter_context(self._turns)
