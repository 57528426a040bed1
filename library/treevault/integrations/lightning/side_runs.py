"""The checkpoints behind Lightning's paths, in a run and its side runs.

A step holds one tree, and two paths may have different ones at a step, such as a whole checkpoint
and a weights-only one. The second goes to the side run `run~1`, the third to `run~2`.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, TypeAlias

from treevault.integrations.destination import DestinationRun
from treevault.integrations.lightning.pointers import PATH_TAG, read_pointer, tag_for, write_pointer
from treevault.vault import Location, Vault
from treevault_schemas.errors import Conflict, NotFound, PathNotFound
from treevault_schemas.runs.checkpoints import Checkpoint

Save: TypeAlias = Callable[..., Checkpoint]
"""`Vault.save`, or a function that calls it on all ranks."""

_OUTSIDE_FIT = "outside_fit"
"""The key in `meta` that marks a checkpoint of a side run which is no part of the training."""


class LightningRuns(DestinationRun):
    def __init__(self, vault: Vault | Location, run: str, overwrite: bool) -> None:
        super().__init__(vault, run, overwrite, PATH_TAG)

    def holds(self, checkpoint: Checkpoint) -> bool:
        return self._is_ours(checkpoint.run)

    def checkpoints(self) -> list[Checkpoint]:
        """List the checkpoints of the run and its side runs, oldest first."""
        saved = [item for run in self._names() for item in self.vault.checkpoints(run)]
        return sorted(saved, key=lambda checkpoint: checkpoint.created)

    def newest_resumable(self) -> Checkpoint | None:
        latest = self.latest()
        if latest is None:
            return None
        for checkpoint in reversed(self.checkpoints()):
            # A side run keeps its later steps when the run itself is rolled back by hand.
            is_current = checkpoint.step <= latest.step and not checkpoint.meta.get(_OUTSIDE_FIT)
            if is_current and self._has_training_state(checkpoint):
                return checkpoint
        return latest  # Lightning says what it lacks.

    def behind(self, path: str | Path) -> Checkpoint | None:
        """Find a path's checkpoint by its pointer or, failing that, by its tag."""
        pointer = read_pointer(path)
        if pointer and (found := self.find(pointer.ref)) and found.id == pointer.id:
            return found
        return max(self._tagged(path), key=lambda checkpoint: checkpoint.created, default=None)

    def save(
        self,
        save: Save,
        tree: Any,
        path: str | Path,
        metrics: dict[str, float],
        fitting: bool,
        aside: bool,
    ) -> Checkpoint:
        """Save in the first run that has room at this step, skipping the run itself if `aside`."""
        step, tag, previous = tree.get("global_step"), tag_for(path), self._tagged(path)
        meta = {"epoch": tree["epoch"]} if "epoch" in tree else {}
        for number in count(int(aside)):
            run = f"{self.run}~{number}" if number else self.run
            replaces = (run, step, (tag,)) in [(old.run, old.step, old.tags) for old in previous]
            try:
                saved = save(
                    run,
                    tree,
                    step=step,
                    metrics=metrics,
                    meta=meta | {_OUTSIDE_FIT: True} if number and not fitting else meta,
                    tags=[tag],
                    overwrite=replaces,
                    force=replaces,
                )
                break
            except Conflict:
                if self.find(f"{run}@{step}") is None:
                    raise
        # A save that goes aside does not release the checkpoint that the job resumes from.
        held = {saved.ref, *(old.ref for old in previous if aside and old.run == self.run)}
        if number and fitting and metrics:
            # The run's own checkpoint of this step has the same weights, and `run@best` needs it.
            held.add(self.vault.tag(f"{self.run}@{step}", tag).ref)
            self.vault.label(f"{self.run}@{step}", metrics=metrics)
        write_pointer(path, saved)
        # The path's earlier checkpoints go last, so that the path has a checkpoint at every moment.
        self._release([old for old in previous if old.ref not in held], tag)
        return saved

    def release(self, path: str | Path) -> None:
        """Delete a path's checkpoint, unless another path or a tag of the user's holds it."""
        self._release(self._tagged(path), tag_for(path))

    def _release(self, checkpoints: list[Checkpoint], tag: str) -> None:
        for checkpoint in checkpoints:
            with suppress(NotFound, Conflict):  # A Conflict means that another tag is on it.
                holder = self.find(f"{checkpoint.run}@{tag}")
                if holder and holder.ref == checkpoint.ref:
                    self.vault.untag(checkpoint.run, tag)
                self.vault.delete(checkpoint.ref, trash=False)

    def _tagged(self, path: str | Path) -> list[Checkpoint]:
        return [item for run in self._names() if (item := self.find(f"{run}@{tag_for(path)}"))]

    def _go_back(self, step: int) -> None:
        self.abandoned(step)
        later = [item for item in self.checkpoints() if item.run != self.run and item.step > step]
        if refs := [c.ref for c in later if not (c.meta.get(_OUTSIDE_FIT) or self.users_tags(c))]:
            self.vault.delete(refs, force=True)
        super()._go_back(step)

    def _has_training_state(self, checkpoint: Checkpoint) -> bool:
        try:
            self.vault.load(checkpoint.ref, path="['lr_schedulers']", device="cpu")
        except PathNotFound:
            return False
        return True

    def _names(self) -> list[str]:
        return [run.name for run in self.vault.runs() if self._is_ours(run.name)]

    def _is_ours(self, run: str) -> bool:
        return bool(re.fullmatch(re.escape(self.run) + "(~[0-9]+)?", run))
