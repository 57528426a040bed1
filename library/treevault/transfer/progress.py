"""A progress bar for long work on a terminal. Elsewhere, and for short work, nothing."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

DELAY_SECONDS = 1.0


@contextmanager
def progress(label: str, total_bytes: int | None) -> Iterator[Callable[[int], None]]:
    """Gives a function that any thread calls with the bytes that it has finished."""
    # A background save must not draw over the program's own output.
    in_view = (
        threading.current_thread() is threading.main_thread()
        and sys.stderr is not None
        and sys.stderr.isatty()
    )
    if not in_view:
        yield lambda _: None
        return
    bar = _Bar(label, total_bytes)
    try:
        yield bar.advance
    finally:
        bar.close()


class _Bar:
    def __init__(self, label: str, total: int | None) -> None:
        self._label, self._total, self._done = label, total, 0
        self._due = time.monotonic() + DELAY_SECONDS
        self._lock = threading.Lock()
        self._shown: Any = None

    def advance(self, count: int) -> None:
        with self._lock:
            self._done += count
            if time.monotonic() >= self._due:
                self._due = time.monotonic() + 0.1
                self._shown = self._shown or self._show()
                self._shown.update(self._shown.task_ids[0], completed=self._done, refresh=True)

    def close(self) -> None:
        if self._shown:
            self._shown.stop()

    def _show(self) -> Any:
        from rich import progress as bars
        from rich.console import Console

        shown = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.DownloadColumn(),
            bars.TransferSpeedColumn(),
            bars.TimeRemainingColumn(),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        shown.add_task(self._label, total=self._total, completed=self._done)
        shown.start()
        return shown
