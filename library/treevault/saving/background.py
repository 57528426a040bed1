"""Asynchronous saves, which run one at a time and in order."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager

from treevault.saving.pending_save import Pending
from treevault.saving.prepare import Prepared
from treevault.saving.snapshot import Snapshots
from treevault.transfer.threads import workers
from treevault_schemas.cycle_collector import collector_paused
from treevault_schemas.runs.checkpoints import Checkpoint, Commit


class Background:
    def __init__(self) -> None:
        self._last: Pending | None = None
        self._snapshots = Snapshots()
        self._turn = threading.Lock()

    def start(
        self,
        commit: Commit,
        prepare: Callable[..., Prepared],
        save: Callable[[Prepared], Checkpoint],
    ) -> Pending:
        """Wait for the previous save, snapshot what `prepare` gives, and `save` in a thread."""
        with self._turn:
            self.wait()
            with collector_paused():
                prepared = prepare(read_files=True)
            with self.reporting(prepared):
                self._snapshot(prepared)
                workers()  # No thread can be started once the interpreter is exiting.
                if prepared.ranks and prepared.listing:
                    prepared.ranks.queue(commit.run, commit.step)
                self._last = _in_thread(commit.run, lambda: save(prepared))
            return self._last

    @contextmanager
    def reporting(self, prepared: Prepared) -> Iterator[None]:
        """Wrap a save, and raise the previous `save_async`'s error if the program has not seen it.

        A collective save completes first. The other ranks may have seen the error and gone on, and
        if this rank left out the save, its next save would be joined with theirs.
        """
        last = self._last
        if not prepared.listing:
            self.finish()
        yield
        if last and last.unheard:
            last.result()

    def wait(self, run: str | None = None) -> None:
        """Wait until the save under way, to this run or to any, has succeeded or failed."""
        last = self._last
        if last and last.pid == os.getpid() and run in (None, last.run):
            wait([last])

    def finish(self) -> None:
        """Wait for the save under way, and raise its error if the program has not seen it."""
        last = self._last
        self.wait()
        if last and last.unheard:
            last.result()

    def close(self) -> None:
        try:
            self.finish()
        finally:
            self._snapshots.free()

    def _snapshot(self, prepared: Prepared) -> None:
        try:
            with collector_paused():
                prepared.captured = self._snapshots.take(prepared.captured)
        except Exception as error:
            if not prepared.listing:
                raise
            prepared.refusal = error


def _in_thread(run: str, save: Callable[[], Checkpoint]) -> Pending:
    pending = Pending(run)

    def work() -> None:
        try:
            checkpoint = save()
        except BaseException as error:
            error.add_note(f"This is the failure of an asynchronous save to the run {run!r}.")
            pending.set_exception(error)
        else:
            pending.set_result(checkpoint)

    try:
        # It is no daemon, so the interpreter waits for it before it runs any exit handler.
        threading.Thread(target=work, name="treevault-save", daemon=False).start()
    except RuntimeError:  # From Python 3.12, an exit handler cannot start a thread.
        work()
    return pending
