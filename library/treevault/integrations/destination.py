"""The run that a trainer saves to, and what the start of a training does to it.

A training from step 0 needs an empty run. A resume from another run forks that run. A resume from
an earlier step rolls the run back, but only when the training has new work to save.
"""

import os
import re
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from treevault.vault import Location, Vault, open
from treevault_schemas.errors import Conflict, Forbidden, InvalidInput, NotFound
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.labels import Mode
from treevault_schemas.runs.refs import Ref, check_run, parse_ref

_BEFORE_ALL_STEPS = -1


class DestinationRun:
    """A run in a vault. A vault given by location is reopened after `close` and after a spawn.

    `own_tags` is a pattern for the tags that the hook sets itself, which never stop a rollback.
    """

    def __init__(self, vault: Vault | Location, run: str, overwrite: bool, own_tags: str) -> None:
        self.run, self.overwrite, self._own_tags = check_run(run), overwrite, re.compile(own_tags)
        self._vault = vault if isinstance(vault, Vault) else None
        self._location = "" if isinstance(vault, Vault) else _absolute(vault)
        self._back_to: int | None = None
        self.latest()  # A wrong address or token fails now, not at the first save.

    @property
    def vault(self) -> Vault:
        if self._vault is None:
            self._vault = open(self._location)
        return self._vault

    def find(self, ref: object) -> Checkpoint | None:
        """Look a ref up. Text that is no ref names no checkpoint."""
        try:
            parsed = parse_ref(str(ref))
        except InvalidInput:
            return None
        try:
            return self.vault.store.checkpoint(parsed)
        except NotFound:
            return None

    def latest(self) -> Checkpoint | None:
        return self.find(Ref(self.run))

    def holds(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.run == self.run

    def users_tags(self, checkpoint: Checkpoint) -> list[str]:
        return [tag for tag in checkpoint.tags if not self._own_tags.fullmatch(tag)]

    def start_anew(self, how_to_resume: str) -> None:
        """Note that a training starts from step 0, or refuse it."""
        self._back_to = None
        if self.latest():
            self._start_over(f"starts from step 0; {how_to_resume}")

    def resume(self, step: int, origin: Checkpoint | None, may_write: bool) -> None:
        """Note that a training resumes at `step`, from `origin` if that is in the vault."""
        self._back_to = step
        if origin and not self.holds(origin):
            saved = self.vault.checkpoints(self.run)
            if not any(checkpoint.parent == origin.ref for checkpoint in saved):
                if saved:
                    self._start_over(f"starts from {origin.ref}; resume from the run's latest")
                if may_write:
                    self.roll_back()
                    self.vault.fork(origin.ref, self.run)
                self._back_to = step
                return
        self.abandoned(step)

    def roll_back(self) -> None:
        """Move the steps that the training has left behind to the trash. Call it before a save."""
        if self._back_to is not None:
            self._go_back(self._back_to)
            self._back_to = None

    def abandoned(self, step: int) -> list[Checkpoint]:
        """List the checkpoints after `step`. Raises Conflict if the user has tagged one."""
        later = [item for item in self.vault.checkpoints(self.run) if item.step > step]
        for checkpoint in later:
            if tags := self.users_tags(checkpoint):
                raise Conflict(
                    f"this training goes back past {checkpoint.ref}, which has the tag "
                    f"{tags[0]!r}; name another run to keep both, or remove the tag"
                )
        return later

    def rank_by(self, metric: str, mode: Mode) -> None:
        """Set the metric that `run@best` ranks by, unless one is set. This removes nothing."""
        if self.vault.retention(self.run).metric is None:
            with suppress(Forbidden):  # A token that may only save cannot set a policy.
                self.vault.set_retention(self.run, metric=metric, mode=mode)

    def close(self) -> None:
        """Close the vault, unless the user opened it."""
        if self._location and self._vault is not None:
            vault, self._vault = self._vault, None
            vault.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_vault": None if self._location else self._vault}

    def _start_over(self, cause: str) -> None:
        if not self.overwrite:
            raise Conflict(
                f"the run {self.run} has checkpoints, and this training {cause}, name another "
                "run, or give the hook overwrite=True to move them to the trash"
            )
        self.abandoned(_BEFORE_ALL_STEPS)
        self._back_to = _BEFORE_ALL_STEPS

    def _go_back(self, step: int) -> None:
        if not self.abandoned(step):
            return
        if kept := [item for item in self.vault.checkpoints(self.run) if item.step <= step]:
            self.vault.rollback(kept[-1].ref, force=True)
        else:
            policy = self.vault.retention(self.run)
            self.vault.delete_run(self.run, force=True)
            self.vault.set_retention(self.run, **asdict(policy))


def _absolute(location: Location) -> str:
    """Spell a location so that it survives a change of the working directory."""
    text = os.fspath(location)
    return text if "://" in text else os.path.abspath(os.path.expanduser(text))
