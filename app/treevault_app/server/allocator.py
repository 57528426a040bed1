"""Keeping the memory that a worker holds close to the memory that it uses."""

import ctypes
import platform

_M_ARENA_MAX = -8


def share_one_arena() -> None:
    """glibc keeps what each thread frees for that thread. Blob-sized buffers pass through dozens
    of threads here, so each would sit on its own spare megabytes. Call this before they start."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
