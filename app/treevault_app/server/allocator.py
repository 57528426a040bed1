"""How a worker is tuned: what glibc holds on to, and how often Python collects and switches."""

import ctypes
import gc
import platform
import sys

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


def return_free_memory() -> None:
    """Hand glibc's free pages back, since Python takes those for a tree's objects elsewhere."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def switch_threads_often() -> None:
    """A small request needs the GIL dozens of times, and waits each time for the busy threads."""
    sys.setswitchinterval(0.001)
