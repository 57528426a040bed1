"""Reading a lazy tree's next arrays in the background, once a program takes them in turn."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from treevault.objects.codecs import Destination
from treevault.transfer.plan import Target
from treevault.transfer.reader import Reader
from treevault_schemas.errors import TreevaultError
from treevault_schemas.limits import KiB, MiB
from treevault_schemas.tree.arrays import Array

Allocate: TypeAlias = Callable[[int], Destination]
"""Gives the memory for the array with this number."""

_FIRST_BYTES, _MOST_BYTES = 1 * MiB, 80 * MiB
"""A window grows between these sizes while the program goes on in turn. At most two are held."""
_OVERHEAD_BYTES = 2 * KiB
"""What each array counts for beside its bytes."""
_MOST_SKIPPED = 4
"""A program that passes over so many arrays, such as biases, still reads in turn."""


class _Window:
    """Consecutive arrays that one thread reads straight into the memory that the program gets."""

    def __init__(self, numbers: range, ready: dict[int, Destination], fill: Callable[[], None]):
        self.numbers, self._ready, self._sound = numbers, ready, False
        self._thread = threading.Thread(target=self._read, args=[fill], name="treevault-ahead")
        self._thread.daemon = True
        self._thread.start()

    def take(self, number: int) -> Destination | None:
        """Hand an array over once, since the program may change it. None means to read it anew."""
        if number not in self._ready:
            return None
        self.wait()
        return self._ready.pop(number, None) if self._sound else None

    def wait(self) -> None:
        if not self._sound:
            self._thread.join()

    def _read(self, fill: Callable[[], None]) -> None:
        # The failure may concern another array. The one that it does concern will raise it again.
        with suppress(Exception):
            fill()
            self._sound = True


class ReadAhead:
    """Reads whole arrays by number, from any thread."""

    def __init__(self, reader: Reader, arrays: Sequence[Array]) -> None:
        self._reader, self._arrays = reader, arrays
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._windows: list[_Window] = []
        self._last, self._kind, self._size = sys.maxsize, "", _FIRST_BYTES

    def read(self, number: int, kind: str, allocate: Allocate) -> Any:
        """Return one array. Only calls of the same `kind` share what `allocate` has made."""
        window = None
        if self._pid == os.getpid():  # A forked child has none of the threads.
            with self._lock:
                window = self._move_to(number, kind, allocate)
        if not (destination := window and window.take(number)):
            destination = allocate(number)
            self._reader.fill(self._targets(number, destination))
        return destination.finish()

    def stop(self) -> None:
        while self._windows:
            self._windows.pop().wait()

    def _move_to(self, number: int, kind: str, allocate: Allocate) -> _Window | None:
        """Drop the windows that the program has passed, start the next, and find the array's."""
        windows, in_turn = self._windows, 0 < number - self._last <= _MOST_SKIPPED + 1
        if kind != self._kind:
            self.stop()
        self._last, self._kind = number, kind
        while windows and number not in windows[0].numbers:
            windows.pop(0).wait()
        current = windows[0] if windows else None
        start = windows[-1].numbers.stop if windows else number + 1
        if not (current or in_turn):
            self._size = _FIRST_BYTES
        elif len(windows) < 2 and start < len(self._arrays):
            windows.append(self._window(start, allocate))
            self._size = min(4 * self._size, _MOST_BYTES)
        return current

    def _window(self, start: int, allocate: Allocate) -> _Window:
        # The memory is allocated in the caller's thread, whose device and JAX settings apply.
        ready, targets, stop, nbytes = {}, [], start, 0
        while stop < len(self._arrays) and nbytes < self._size:
            nbytes += self._arrays[stop].form.nbytes + _OVERHEAD_BYTES
            if nbytes > _MOST_BYTES:
                break
            with suppress(TreevaultError):  # It is raised if the program asks for that array.
                ready[stop] = allocate(stop)
                targets += self._targets(stop, ready[stop])
            stop += 1
        reader = self._reader
        return _Window(range(start, max(stop, start + 1)), ready, lambda: reader.fill(targets))

    def _targets(self, number: int, destination: Destination) -> list[Target]:
        return [Target(self._arrays[number], out, part) for out, part in destination.parts]
