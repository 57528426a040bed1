"""How a worker's memory is managed: what glibc holds on to, and how often Python collects."""

import ctypes
import gc
import platform

_M_ARENA_MAX = -8


def share_one_arena() -> None:
    """glibc keeps what each thread frees for that thread. Blob-sized buffers pass through dozens
    of threads here, so each would sit on its own spare megabytes. Call this before they start."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def collect_less_often() -> None:
    """Requests make many objects and few cycles. What start-up made is never garbage."""
    gc.freeze()
    gc.set_threshold(10_000)
