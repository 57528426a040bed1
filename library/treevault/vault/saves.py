"""The methods of a vault that save a tree, or add files to a checkpoint."""

from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

from treevault.saving.labels import Labels, commit_or_refusal
from treevault.saving.prepare import prepare
from treevault.saving.save import save
from treevault.transfer.cycle_collector import collector_paused
from treevault.transfer.files import GivenFiles, add_files, list_files
from treevault_schemas.runs.checkpoints import (
    Checkpoint,
)

if TYPE_CHECKING:
    pass

from treevault.vault.handle import Handle


class Saves(Handle):
    def save(
        self, run: str, tree: Any, *, files: GivenFiles | None = None, **labels: Unpack[Labels]
    ) -> Checkpoint:
        """Save a tree as a checkpoint of the run, and return once that is durable."""
        commit, refusal = commit_or_refusal(run, labels)
        self._background.wait()
        with collector_paused():
            prepared = prepare(tree, files, refusal, self.rank_timeout)
            with self._background.reporting(prepared):
                return save(self.store, prepared, commit, self.compress)

    def save_async(
        self, run: str, tree: Any, *, files: GivenFiles | None = None, **labels: Unpack[Labels]
    ) -> Future[Checkpoint]:
        """Wait for the save before, copy the tree, and save the copy in the background."""
        commit, refusal = commit_or_refusal(run, labels)
        return self._background.start(
            run,
            partial(prepare, tree, files, refusal, self.rank_timeout),
            partial(save, self.store, commit=commit, compress=self.compress, repeats=True),
        )

    def add_files(
        self, ref: str, files: GivenFiles, *, overwrite: bool = False, force: bool = False
    ) -> Checkpoint:
        """Put more files beside a checkpoint's tree. Replacing one needs `overwrite`."""
        listed = list_files(files)
        return add_files(self.store, self._ref(ref), listed, self.compress, overwrite, force)
