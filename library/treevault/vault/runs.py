"""The methods of a vault that list, label, fork, delete and retain checkpoints."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

from treevault.saving.labels import commit_for, label_changes
from treevault.transfer.cycle_collector import collector_paused
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.events import Event
from treevault_schemas.runs.labels import Mode
from treevault_schemas.runs.listing import Run, Search
from treevault_schemas.runs.refs import (
    check_run,
    check_tag,
    parse_checkpoint_ref,
)
from treevault_schemas.runs.retention import Retention, Rules, check_rules
from treevault_schemas.runs.trash import Deletion
from treevault_schemas.store import ANYWHERE, every_item

if TYPE_CHECKING:
    pass

from treevault.vault.handle import Handle


class Runs(Handle):
    def runs(self) -> list[Run]:
        self._background.wait()
        return every_item(self.store.runs)

    def checkpoints(self, run: str) -> list[Checkpoint]:
        """List a run's checkpoints by step. A run that does not exist has none."""
        return every_item(partial(self.store.checkpoints, self._run(run)))

    def find(
        self,
        pattern: str = "*",
        *,
        metric: str | None = None,
        mode: Mode = "min",
        tag: str | None = None,
        meta: Mapping[str, Any] | None = None,
        limit: int | None = None,
    ) -> list[Checkpoint]:
        """List the checkpoints of matching runs: best first by `metric`, or else newest first."""
        self._background.wait()
        wanted = label_changes(None, meta)[1]
        with collector_paused():
            return self.store.find(Search(pattern, metric, mode, tag, wanted, limit))

    def history(self, run: str | None = None) -> list[Event]:
        """The changes to one run, also one that is gone, or to all, oldest first."""
        return every_item(partial(self.store.events, self._optional(run)))

    def tag(self, ref: str, tag: str, *, expect: int | None = ANYWHERE) -> Checkpoint:
        """Point a tag at this checkpoint, moving it if the run has it already.

        With `expect`, the tag moves only from that step or, for None, only if it is new.
        """
        step = expect if expect in (None, ANYWHERE) else commit_for("run", expect).step
        return self.store.tag(self._ref(ref), check_tag(tag), step)

    def untag(self, run: str, tag: str) -> None:
        self.store.untag(self._run(run), check_tag(tag))

    def label(
        self,
        ref: str,
        *,
        metrics: Mapping[str, Any] | None = None,
        meta: Mapping[str, Any] | None = None,
    ) -> Checkpoint:
        """Merge metrics and meta into a checkpoint's own. None removes a key."""
        return self.store.label(self._ref(ref), *label_changes(metrics, meta))

    def fork(self, ref: str, run: str) -> Checkpoint:
        """Start a new run with this checkpoint, at the same step. No array is copied."""
        return self.store.fork(self._ref(ref), self._run(run))

    def rollback(self, ref: str, *, force: bool = False) -> list[Checkpoint]:
        """Make this checkpoint its run's latest. Returns the later steps, now in the trash."""
        return self.store.rollback(self._ref(ref), force)

    def rename(self, run: str, name: str) -> None:
        self.store.rename(self._run(run), self._run(name))

    def delete(
        self, ref: str | Iterable[str], *, force: bool = False, trash: bool = True
    ) -> list[Checkpoint]:
        """Put a checkpoint, or several at once, in the trash. A tagged one needs `force`."""
        given = list(ref) if isinstance(ref, Iterable) and not isinstance(ref, str) else [ref]
        refs = list(map(parse_checkpoint_ref, given))
        self._background.wait()
        return self.store.delete(refs, force, trash=trash)

    def delete_run(self, run: str, *, force: bool = False) -> list[Checkpoint]:
        """Put a run in the trash, with its tags and its policy. One with tags needs `force`."""
        return self.store.delete_run(self._run(run), force)

    def trash(self, run: str | None = None) -> list[Deletion]:
        """The deletions that `undelete` can bring back, oldest first."""
        return self.store.trash(self._optional(run))

    def undelete(self, ref: str, *, force: bool = False) -> list[Checkpoint]:
        """Bring back a checkpoint or, for a run's name, all of its last deletion.

        If the step has been saved again, `force` puts that one in the trash instead.
        """
        return self.store.undelete(self._ref(ref), force)

    def retention(self, run: str) -> Retention:
        return self.store.retention(check_run(run))

    def set_retention(
        self, run: str, *, dry_run: bool = False, **rules: Unpack[Rules]
    ) -> list[Checkpoint]:
        """Change the run's policy: a rule that is not given stays, and None drops one.

        Returns the checkpoints that it removed, or would remove.
        """
        return self.store.set_retention(self._run(run), check_rules(rules), dry_run)
