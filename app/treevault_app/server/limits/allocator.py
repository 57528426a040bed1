"""How a worker is tuned: what glibc holds on to, and how often Python collects and switches."""

import ctypes
import gc
import platform
import sys

from treevault_schemas.limits import MiB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def share_one_arena() -> None:
    """Have all threads that start later share glibc's free memory.

    Chunks pass through dozens of threads, and each would otherwise keep its own spare megabytes.
    The one arena keeps enough for a transfer's buffers, which would else be faulted in each time.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_ARENA_MAX, 1)
        libc.mallopt(_M_MMAP_THRESHOLD, 8 * MiB)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * MiB)


def collect_less_often() -> None:
    """Look for cycles seldom, since requests make few, and never among what start-up made."""
    gc.freeze()
    gc.set_threshold(10_000)


def switch_threads_often() -> None:
    """Pass the GIL on sooner, since a small request waits for it dozens of times."""
    sys.setswitchinterval(0.001)
