"""A copy that makes the destination's runs equal to the source's, through its trash."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from typing import cast

from treevault.transfer.copy import Copy, by_step
from treevault_schemas.errors import InvalidInput
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.refs import Ref
from treevault_schemas.runs.retention import Rules
from treevault_schemas.store import every_item


class Mirror(Copy):
    """Replaces a step only in the commit of its successor, and deletes steps only at the end."""

    def carry_out(self, refs: Sequence[Ref] | None) -> list[Checkpoint]:
        if refs is not None:
            raise InvalidInput("a mirror is of the whole vault; leave out the refs")
        if not self.source.runs(limit=1).items and self.destination.runs(limit=1).items:
            raise InvalidInput(
                "the source has no runs, so a mirror would empty the destination; "
                "are the two the right way round?"
            )
        return super().carry_out(None)

    def merged(self, original: Checkpoint, present: Checkpoint) -> Checkpoint:
        if present.id == original.id and present.source is None:  # The destination made it.
            return replace(original, source=None, source_run=None)
        return self.as_copy(original)

    def is_of_same_run(self, original: Checkpoint, present: Checkpoint) -> bool:
        return True

    def as_archived(self, original: Checkpoint, present: Checkpoint) -> Checkpoint:
        return original

    def may_replace(self, present: object) -> bool:
        return True

    def tags_to_set(self, original: Checkpoint, tags: Iterable[str]) -> tuple[str, ...]:
        return tuple(tags)

    def may_untag(self, present: Checkpoint, tag: str) -> bool:
        return True

    def copy_runs(self, runs: Sequence[str]) -> None:
        super().copy_runs(runs)
        # A run that is gone may have been renamed to one that has just failed.
        if not self.failures:
            for name in sorted({run.name for run in every_item(self.destination.runs)} - {*runs}):
                with self.going_on(name):
                    self.destination.delete_run(name, force=True)

    def copy_run(self, run: str) -> None:
        listed, present = by_step(self.source, run), by_step(self.destination, run)
        policy, failed = self.source.retention(run), len(self.failures)
        originals = self.bring_all(listed, present)
        arrived = by_step(self.destination, run)
        if not originals:
            return
        if len(self.failures) == failed and (gone := arrived.keys() - {o.step for o in originals}):
            self.destination.delete([Ref(run, step) for step in sorted(gone)], force=True)
        self.follow_tags(run, originals)
        if len(self.failures) == failed and self.destination.retention(run) != policy:
            # The source, too, applies its policy only at its next save.
            self.destination.set_retention(run, cast(Rules, asdict(policy)), apply=False)
