"""Asking a backend for many things side by side, since each answer may take a round trip."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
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
