"""Copying checkpoints from one store to another, with their labels, tags and order.

A plain copy removes no checkpoint, and changes only what the destination got from this source.
`mirror.py` builds on it to make the two equal.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from treevault.transfer.past import Past
from treevault.transfer.reader import Reader
from treevault.transfer.resend import resend
from treevault.transfer.writer import Writer
from treevault_schemas.cycle_collector import collector_paused
from treevault_schemas.errors import (
    Conflict,
    Damaged,
    Forbidden,
    InvalidInput,
    NotFound,
    TreevaultError,
)
from treevault_schemas.limits import UNLIMITED
from treevault_schemas.runs.checkpoints import Checkpoint, Commit
from treevault_schemas.runs.refs import Ref, parse_ref
from treevault_schemas.runs.retention import Rules
from treevault_schemas.store import Store, every_item

_FAILURES_SHOWN = 50


def ref_of(checkpoint: Checkpoint) -> Ref:
    return Ref(checkpoint.run, checkpoint.step)


def by_step(store: Store, run: str) -> dict[int, Checkpoint]:
    return {found.step: found for found in every_item(partial(store.checkpoints, run))}


def is_up_to_date(copy: Checkpoint, wanted: Checkpoint) -> bool:
    """Compare all that a copy keeps but its tags, as text, so that a NaN equals itself."""

    def kept(checkpoint: Checkpoint) -> str:
        labels = [sorted(map(repr, each.items())) for each in (checkpoint.metrics, checkpoint.meta)]
        rest = replace(checkpoint, metrics={}, meta={}, tags=(), new_bytes=0, warnings=())
        # Whether an ancestor's ref is pinned depends on what else the vault holds.
        ancestors = [parse_ref(ref).unpinned()[0] for ref in (*rest.parents, *rest.descent)]
        return repr((labels, ancestors, replace(rest, parents=(), descent=())))

    return kept(copy) == kept(wanted)


class Copy:
    """One call of `Vault.copy`. It goes on past failures, and raises them as one at the end."""

    def __init__(self, source: Store, destination: Store, compress: bool) -> None:
        self.source, self.destination, self._compress = source, destination, compress
        self.source_id, self._past = source.summary().id, Past(source)
        self._destination_id = destination.create()
        self.failures: dict[str, TreevaultError] = {}
        self._copied: dict[str, Checkpoint] = {}
        self._damaged: set[str] = set()
        self._run_ids: dict[str, str] = {}

    def carry_out(self, refs: Sequence[Ref] | None) -> list[Checkpoint]:
        """Copy these checkpoints, or all. Returns them as the destination has them."""
        return self._everything() if refs is None else self._some(refs)

    def _some(self, refs: Sequence[Ref]) -> list[Checkpoint]:
        originals = [self.source.checkpoint(ref) for ref in refs]
        self._damaged.update(self.destination.damaged(list(map(ref_of, originals))))
        with self._reporting():
            for original in originals:
                with self.going_on(original.ref):
                    self.bring(original, self._find(ref_of(original)))
        return [self._copied[original.ref] for original in originals]

    def _everything(self) -> list[Checkpoint]:
        with self._reporting():
            with self.going_on("the types"):
                present = self.destination.types()
                for name, description in self.source.types().items():
                    if present.get(name) != description and self.may_replace(present.get(name)):
                        self.destination.put_type(name, description)
            self.copy_runs([run.name for run in every_item(self.source.runs)])
        return list(self._copied.values())

    def copy_runs(self, runs: Sequence[str]) -> None:
        # Parents go first, so that a fork's link follows a later rename in the destination.
        for run in sorted(runs, key=self._generation):
            with self.going_on(run):
                self.copy_run(run)

    def copy_run(self, run: str) -> None:
        originals = self.bring_all(by_step(self.source, run), by_step(self.destination, run))
        if originals:
            self.follow_tags(run, originals)
            self._follow_latest(run, originals)
            self._follow_ranking(run)

    def bring_all(
        self, originals: Mapping[int, Checkpoint], present: Mapping[int, Checkpoint]
    ) -> list[Checkpoint]:
        """Copy a run's checkpoints in the order of their commits. Returns all that were tried."""
        found = []
        both = [ref_of(present[step]) for step in originals.keys() & present.keys()]
        self._damaged.update(self.destination.damaged(both))
        ordered = sorted(originals.values(), key=lambda original: original.sequence)
        for original in ordered:
            with self.going_on(original.ref), suppress(NotFound):  # It went after it was listed.
                found.append(original)
                self.bring(original, present.get(original.step))
        # A run whose retention outpaces the copy still arrives, with its latest.
        with suppress(NotFound):
            latest = self.source.checkpoint(Ref(ordered[0].run)) if ordered else None
            if latest and latest.id != ordered[-1].id:
                found.append(latest)
                with self.going_on(latest.ref), suppress(NotFound):
                    self.bring(latest, self._find(ref_of(latest)))
        return found

    @collector_paused()
    def bring(self, original: Checkpoint, present: Checkpoint | None) -> None:
        """Copy one checkpoint. `present` is what the destination has at its step."""
        original = self.as_archived(original, present) if present else original
        if present and present.id == original.id and present.ref not in self._damaged:
            copied = self.update(present, self.merged(original, present))
        else:
            with Reader(self.source, ref_of(original)) as reader:
                # Both sides are looked at anew, since either may have changed after it was listed.
                commit = self._commit_for(reader, self._find(ref_of(original)))
                commit = replace(commit, tags=self.tags_to_set(original, commit.tags))
                copied = resend(reader, self.destination, commit, self._compress)
        for tag in self.tags_to_set(original, set(original.tags) - set(copied.tags)):
            copied = self.destination.tag(ref_of(copied), tag)
        self._copied[copied.ref] = copied

    def update(self, present: Checkpoint, wanted: Checkpoint) -> Checkpoint:
        """Give a checkpoint of the destination other labels or another place. No chunk moves."""
        if is_up_to_date(present, wanted):
            return present
        with (
            Reader(self.destination, ref_of(present)) as reader,
            Writer(self.destination, limits=UNLIMITED) as writer,
        ):
            return writer.commit(_commit(replace(wanted, tags=()), present), reader.content)

    def as_copy(self, original: Checkpoint) -> Checkpoint:
        """Record where the checkpoint comes from, which alone decides who may replace the copy."""
        if original.run not in self._run_ids:
            self._run_ids[original.run] = self.source.run(original.run).id
        return replace(original, source=self.source_id, source_run=self._run_ids[original.run])

    def as_archived(self, original: Checkpoint, present: Checkpoint) -> Checkpoint:
        """Leave each side's thinning to that side, so that an archive stays whole."""
        is_same_save = original.pinned == present.pinned and self.may_replace(present)
        if not is_same_save or original.thinned == present.thinned:
            return original
        return replace(original, id=present.id, nbytes=present.nbytes, thinned=present.thinned)

    def merged(self, original: Checkpoint, present: Checkpoint) -> Checkpoint:
        """Return the labels and order that the destination's equal checkpoint is to have."""

        def labels(kind: str) -> dict[Any, Any]:
            theirs, ours = getattr(original, kind), getattr(present, kind)
            if not is_copy:
                return {**theirs, **ours}
            was_removed = partial(self._past.changed_label, original.run, original.step, kind)
            kept = {k: v for k, v in ours.items() if k in theirs or not was_removed(k)}
            return {**kept, **theirs}

        # A checkpoint that did not come from this source keeps its place and its labels.
        is_copy = present.source == self.source_id
        base = self.as_copy(original) if is_copy else present
        return replace(base, metrics=labels("metrics"), meta=labels("meta"))

    def may_replace(self, present: object) -> bool:
        """Tell whether the destination's checkpoint or type, if any, gives way to the source's."""
        if not isinstance(present, Checkpoint):
            return present is None
        return present.source == self.source_id

    def is_of_same_run(self, original: Checkpoint, present: Checkpoint) -> bool:
        # A copy that was stored in format 2 does not say which run it came from.
        return (
            present.source_run in (None, original.source_run) or present.pinned == original.pinned
        )

    def tags_to_set(self, original: Checkpoint, tags: Iterable[str]) -> tuple[str, ...]:
        """When restoring from a backup, leave out the tags that the vault has moved since."""

        def has_moved(tag: str) -> bool:
            with suppress(NotFound):
                return self.destination.checkpoint(Ref(original.run, tag)).source is None
            return False

        is_restored = original.source == self._destination_id
        return tuple(tag for tag in tags if not (is_restored and has_moved(tag)))

    def may_untag(self, present: Checkpoint, tag: str) -> bool:
        return self.may_replace(present) and self._past.had_tag(present.run, tag)

    def follow_tags(self, run: str, originals: Sequence[Checkpoint]) -> None:
        """Remove the tags that the source has withdrawn."""
        current = {tag for original in originals for tag in original.tags}
        for present in by_step(self.destination, run).values():
            gone = [t for t in present.tags if t not in current and self.may_untag(present, t)]
            for tag in gone:
                self.destination.untag(run, tag)
            if present.ref in self._copied:
                tags = tuple(tag for tag in present.tags if tag not in gone)
                self._copied[present.ref] = replace(present, tags=tags)

    @contextmanager
    def going_on(self, what: str) -> Iterator[None]:
        """Record a failure and carry on. An outage or a full disk ends the whole copy."""
        try:
            yield
        except (Conflict, Damaged, Forbidden, InvalidInput, NotFound) as error:
            self.failures[what] = error

    def _commit_for(self, reader: Reader, present: Checkpoint | None) -> Commit:
        original = self.as_copy(reader.checkpoint)
        if present is None:
            return _commit(original)
        is_same = present.id == original.id
        with suppress(Damaged):
            digest = self.destination.manifest(ref_of(present)).content.digest
            is_same = digest == reader.content.digest
        if is_same:
            return _commit(self.merged(reader.checkpoint, present), present)
        if not self.may_replace(present):
            raise Conflict(
                "the destination has another checkpoint there, and it is no unchanged copy from "
                "this source; delete that checkpoint, or rename its run"
            )
        if not self.is_of_same_run(original, present):
            raise Conflict(
                "the destination has this step from an earlier run of that name; rename that run "
                "in the destination to keep both, or mirror"
            )
        # An overwrite leaves a step's tags, which would then vouch for other weights.
        for tag in set(present.tags) - set(original.tags):
            if not self.may_untag(present, tag):
                raise Conflict(f"the source has replaced it, but the destination tagged it {tag!r}")
        return _commit(original, present)

    def _follow_latest(self, run: str, originals: Sequence[Checkpoint]) -> None:
        """Keep the steps that the source has deleted from being the destination's latest."""
        steps, latest = {original.step for original in originals}, originals[-1]
        ahead = [
            present
            for present in by_step(self.destination, run).values()
            if present.step not in steps and present.sequence >= latest.sequence
        ]
        for present in filter(self.may_replace, ahead):
            self.update(present, replace(present, sequence=latest.sequence - 1))

    def _follow_ranking(self, run: str) -> None:
        """Copy the metric and mode for `run@best`, but no rule, which would thin out a backup."""
        policy, own = self.source.retention(run), self.destination.retention(run)
        if policy.metric is None or (policy.metric, policy.mode) == (own.metric, own.mode):
            return
        if own.metric is None or (
            not own.keep_best and self._past.had_ranking(run, own.metric, own.mode)
        ):
            ranking = Rules(metric=policy.metric, mode=policy.mode)
            self.destination.set_retention(run, ranking, apply=False)

    def _generation(self, run: str) -> int:
        with suppress(NotFound):
            return len(self.source.checkpoint(Ref(run)).descent)
        return 0

    def _find(self, ref: Ref) -> Checkpoint | None:
        # A NotFound would cost a scan of the run, or of the runs' names, for its hint.
        step = int(ref.at)
        page = self.destination.checkpoints(ref.run, str(step - 1) if step else None, limit=1)
        return next((found for found in page.items if found.step == step), None)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except TreevaultError as error:
            if not self.failures:
                raise
            self.failures = {"the rest": error} | self.failures
        if self.failures:
            lines = [f"{what}: {error}" for what, error in self.failures.items()]
            more = len(lines) - _FAILURES_SHOWN
            lines[_FAILURES_SHOWN:] = [f"and {more} more"] * (more > 0)
            headline = f"the destination has {len(self._copied)} of the checkpoints, but not these:"
            first = next(iter(self.failures.values()))
            raise type(first)("\n  ".join([headline, *lines])) from first


def _commit(original: Checkpoint, replaces: Checkpoint | None = None) -> Commit:
    return Commit(
        original.run,
        original.step,
        original.metrics,
        original.meta,
        original.tags,
        overwrite=bool(replaces),
        force=bool(replaces),
        original=original,
        replaces=replaces.id if replaces else None,
    )
