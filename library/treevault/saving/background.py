"""Asynchronous saves: one at a time, in order, and no failure goes unheard."""

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait

from treevault.saving.save import Prepared
from treevault.saving.snapshot import Snapshots
from treevault.transfer.cycle_collector import collector_paused
from treevault.transfer.files import read_now
from treevault.transfer.threads import workers
from treevault_schemas.checkpoints import Checkpoint

_unheard: dict["Pending", int] = {}
"""Failed saves whose error nobody has seen, with the process that they belong to."""


class Pending(Future[Checkpoint]):
    """Asking for its result or its exception counts as having heard of a failure."""

    def __init__(self, run: str) -> None:
        super().__init__()
        self.run, self.pid = run, os.getpid()

    def result(self, timeout: float | None = None) -> Checkpoint:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        _unheard.pop(self, None)
        return error


class Background:
    def __init__(self) -> None:
        self._last: Pending | None = None
        self._snapshots = Snapshots()
        self._turn = threading.Lock()

    def start(
        self, run: str, prepare: Callable[[], Prepared], save: Callable[[Prepared], Checkpoint]
    ) -> Pending:
        """Wait for the save before, snapshot what `prepare` gives, and `save` it in a thread."""
        with self._turn:
            self.finish()
            with collector_paused():
                prepared = prepare()
                prepared.captured = self._snapshots.take(prepared.captured)
                prepared.files = read_now(prepared.files)
            self._last = self._launch(run, lambda: save(prepared))
            return self._last

    def close(self) -> None:
        try:
            self.finish()
        finally:
            self._snapshots.free()

    def _launch(self, run: str, save: Callable[[], Checkpoint]) -> Pending:
        pending = Pending(run)
        pending.set_running_or_notify_cancel()

        def work() -> None:
            try:
                checkpoint = save()
            except BaseException as error:
                error.add_note(f"This is the failure of an asynchronous save to the run {run!r}.")
                _unheard[pending] = pending.pid
                pending.set_exception(error)
            else:
                pending.set_result(checkpoint)

        workers()  # No thread can be started once the interpreter is exiting.
        # It is no daemon, so the interpreter waits for it before it runs any exit handler.
        threading.Thread(target=work, name="treevault-save", daemon=False).start()
        return pending

    def wait(self, run: str | None = None) -> None:
        """Until a save under way, to this run or to any, has ended one way or the other."""
        last = self._last
        if last and last.pid == os.getpid() and run in (None, last.run):
            wait([last])

    def finish(self) -> None:
        """Wait, and raise a failure that nobody has heard of."""
        last = self._last
        self.wait()
        if last and _unheard.get(last) == os.getpid():
            last.result()


@atexit.register
def _report_unheard() -> None:
    failures = [
        pending.exception() for pending, pid in list(_unheard.items()) if pid == os.getpid()
    ]
    for error in failures:
        traceback.print_exception(error)
    if failures:
        # Nothing else in an exit handler keeps a job that lost its last save from exiting with 0.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
