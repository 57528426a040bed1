"""Keeping Python's cycle collector out of the work on one checkpoint."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """A tree of many leaves sets off full collections that find nothing and double the time.

    Only the main thread pauses it: calls that overlap in others could keep it off for good.
    """
    pause = gc.isenabled() and threading.current_thread() is threading.main_thread()
    try:
        if pause:
            gc.disable()
        yield
    finally:
        if pause:
            gc.enable()
