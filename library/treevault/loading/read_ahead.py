"""Reading a lazy tree's next arrays ahead, once a program takes them in turn."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

from treevault.objects.codecs import Destination
from treevault.transfer.plan import Target
from treevault.transfer.reader import Reader
from treevault_schemas.chunks.chunk import SMALL_LEAF
from treevault_schemas.cycle_collector import collector_paused
from treevault_schemas.errors import TreevaultError
from treevault_schemas.limits import MiB
from treevault_schemas.tree.arrays import Array

Allocate: TypeAlias = Callable[[int], Destination]
"""Gives the memory for the array with this number."""

_FIRST_BYTES, _MOST_BYTES = 1 * MiB, 80 * MiB
"""A window grows between these sizes while the program goes on in turn. At most two are held."""
_MOST_ARRAYS = 1024
_MOST_SKIPPED = 4
"""A program that passes over so many arrays, such as biases, still reads in turn."""


class _Window:
    """Consecutive arrays that are read together, straight into the memory that the program gets."""

    def __init__(
        self,
        numbers: range,
        destinations: dict[int, Destination],
        fill: Callable[[], None],
        in_background: bool,
    ) -> None:
        self.numbers = numbers
        self.arrays: dict[int, Any] = {}
        """Each is handed over once, since the program may change the array."""
        self._destinations, self._sound = destinations, False
        self._thread: threading.Thread | None = None
        if not in_background:
            self._read(fill)
            self.finish()
            return
        self._thread = threading.Thread(target=self._read, args=[fill], daemon=True)
        self._thread.start()

    def finish(self) -> None:
        self.wait()
        destinations, self._destinations = self._destinations, {}
        if self._sound:
            self.arrays |= {number: each.finish() for number, each in destinations.items()}

    def wait(self) -> None:
        if self._thread:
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
        self._current: tuple[str, dict[int, Any]] = "", {}
        """The kind of the last read, and the arrays that its window still holds."""
        self._last, self._size = sys.maxsize, _FIRST_BYTES

    def read(self, number: int, kind: str, allocate: Allocate) -> Any:
        """Return one array. Only calls of the same `kind` share what `allocate` has made."""
        ready_kind, ready = self._current
        array = ready.pop(number, None) if kind == ready_kind else None
        if array is None and self._pid == os.getpid():  # A forked child has none of the threads.
            with self._lock, collector_paused():
                array = self._move_to(number, kind, allocate)
        self._last = number
        if array is not None:
            return array
        destination = allocate(number)
        self._reader.fill(Target(self._arrays[number], *part) for part in destination.parts)
        return destination.finish()

    def stop(self) -> None:
        self._current = "", {}
        while self._windows:
            self._windows.pop().wait()

    def _move_to(self, number: int, kind: str, allocate: Allocate) -> Any:
        """Drop the windows that the program has passed, begin the next, and take the array."""
        windows, in_turn = self._windows, 0 < number - self._last <= _MOST_SKIPPED + 1
        if kind != self._current[0]:
            self.stop()
        self._current = kind, {}
        while windows and number not in windows[0].numbers:
            windows.pop(0).wait()
        current = windows[0] if windows else None
        start = windows[-1].numbers.stop if windows else number + 1
        if not (current or in_turn):
            self._size = _FIRST_BYTES
        elif len(windows) < 2 and start < len(self._arrays):
            windows.append(self._window(start, allocate))
            self._size = min(4 * self._size, _MOST_BYTES)
        if current is None:
            return None
        current.finish()
        self._current = kind, current.arrays
        return current.arrays.pop(number, None)

    def _window(self, start: int, allocate: Allocate) -> _Window:
        # The memory is allocated in the caller's thread, whose device and JAX settings apply.
        destinations: dict[int, Destination] = {}
        stop, nbytes = start, 0
        while stop < len(self._arrays) and nbytes < self._size and stop - start < _MOST_ARRAYS:
            nbytes += self._arrays[stop].form.nbytes
            if nbytes > _MOST_BYTES:
                break
            try:  # noqa: SIM105  # `suppress` would add a tenth to the cost of a small array.
                destinations[stop] = allocate(stop)
            except TreevaultError:
                pass  # It is raised if the program asks for that array.
            stop += 1
        targets = [
            Target(self._arrays[number], out, part)
            for number, destination in destinations.items()
            for out, part in destination.parts
        ]
        numbers = range(start, max(stop, start + 1))
        # With small arrays, a thread would only fight the program for the GIL.
        in_background = nbytes >= SMALL_LEAF * len(numbers)
        return _Window(numbers, destinations, partial(self._reader.fill, targets), in_background)
