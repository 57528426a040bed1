"""The methods of a vault that list, label, fork, delete and retain checkpoints."""

from collections.abc import Iterable, Mapping
from functools import partial
from types import EllipsisType
from typing import Any, cast

from treevault.saving.labels import commit_for, label_changes
from treevault.vault.handle import Handle
from treevault_schemas.cycle_collector import collector_paused
from treevault_schemas.errors import InvalidInput
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.events import Event
from treevault_schemas.runs.labels import Mode
from treevault_schemas.runs.listing import Run, Search, check_limit
from treevault_schemas.runs.refs import Ref, check_run, check_tag, parse_checkpoint_ref
from treevault_schemas.runs.retention import Retention, Rules, check_rules
from treevault_schemas.runs.trash import Deletion, digest_of
from treevault_schemas.store import ANYWHERE, every_item
from treevault_schemas.tree.paths import TreePath, path_text


class Runs(Handle):
    def runs(self) -> list[Run]:
        """List the runs that have a checkpoint.

        Returns:
            The runs by name, each with its totals, its settings (`meta`) and its policy.

        >>> [(run.name, run.latest_step) for run in vault.runs()]
        [('gpt2', 400)]
        """
        self._background.wait()
        return every_item(self.store.runs)

    def run(self, name: str) -> Run:
        """Describe one run.

        Args:
            name: The run's name, or a name that it had before a rename and that is still free.

        Returns:
            The run, as `runs` lists it.

        Raises:
            NotFound: The name leads to no run.

        >>> vault.rename("gpt2", "base")
        >>> vault.run("gpt2").name
        'base'
        """
        return self.store.run(self._run(name))

    def checkpoints(self, run: str) -> list[Checkpoint]:
        """List a run's checkpoints.

        Args:
            run: The run's name.

        Returns:
            The checkpoints by step. A run that does not exist has none.

        >>> [checkpoint.step for checkpoint in vault.checkpoints("gpt2")]
        [100, 200, 300, 400]
        """
        return every_item(partial(self.store.checkpoints, self._run(run)))

    def find(
        self,
        pattern: str = "*",
        *,
        metric: str | None = None,
        mode: Mode | None = None,
        tag: str | None = None,
        meta: Mapping[str, Any] | None = None,
        limit: int | None = None,
    ) -> list[Checkpoint]:
        """Search the checkpoints of many runs.

        Args:
            pattern: The runs' names, with the shell's `*`, `?` and `[…]`.
            metric: The metric to rank by. Checkpoints without a number for it are left out.
            mode: Whether "min" or "max" is best. Left out, the runs' retention policies decide,
                then the metric's name, as with "accuracy"; otherwise the lowest is first.
            tag: Only checkpoints with this tag.
            meta: Only checkpoints whose meta has these keys and values.
            limit: The most checkpoints to return.

        Returns:
            The checkpoints that match, best first, or newest first without a metric.

        Raises:
            TooLarge: The matches would take too much memory.

        >>> [found.ref for found in vault.find("gpt*", metric="loss", limit=2)]
        ['gpt2@300', 'gpt2@400']
        """
        self._background.wait()
        wanted = label_changes(None, meta)[1]
        with collector_paused():
            return self.store.find(Search(pattern, metric, mode, tag, wanted, limit))

    def history(
        self,
        run: str | None = None,
        *,
        kind: str | None = None,
        actor: str | None = None,
        limit: int | None = None,
    ) -> list[Event]:
        """List the changes that were made to the vault.

        Args:
            run: Only the events of this run, which may be gone.
            kind: Only events of this kind, such as "tagged", "deleted" or "purged".
            actor: Only the changes made with the token of this name.
            limit: Only this many of the newest events.

        Returns:
            The events, oldest first.

        >>> [(event.kind, event.step) for event in vault.history("gpt2", limit=2)]
        [('saved', 300), ('saved', 400)]
        """
        events = partial(self.store.events, self._optional(run), kind=kind, actor=actor)
        if limit is None:
            return every_item(events)
        page = partial(events, limit=min(check_limit(limit), 1000), newest_first=True)
        return every_item(page, limit)[::-1]

    def tag(self, ref: str | Checkpoint, tag: str, *, expect: int | None = ANYWHERE) -> Checkpoint:
        """Point a tag at a checkpoint. A tag that the run has already moves.

        Args:
            ref: The checkpoint to tag.
            tag: A name such as "prod". Retention keeps a tagged checkpoint.
            expect: Move the tag only from this step or, for None, set it only if it is new.

        Returns:
            The checkpoint, with its tags.

        Raises:
            NotFound: There is no such checkpoint.
            Conflict: The tag is not where `expect` says.

        >>> vault.tag("gpt2@300", "prod").tags
        ('prod',)
        """
        return self.store.tag(self._ref(ref), check_tag(tag), _step_or_anywhere(expect))

    def untag(self, run: str, tag: str, *, expect: int = ANYWHERE) -> None:
        """Remove a tag, but not its checkpoint.

        Args:
            run: The run's name.
            tag: The tag to remove.
            expect: Remove the tag only if it is at this step.

        Raises:
            NotFound: The run has no such tag.
            Conflict: The tag is not where `expect` says.

        >>> _ = vault.tag("gpt2@300", "prod")
        >>> vault.untag("gpt2", "prod", expect=300)
        """
        step = _step_or_anywhere(expect)
        self.store.untag(self._run(run), check_tag(tag), ANYWHERE if step is None else step)

    def label(
        self,
        ref: str | Checkpoint,
        *,
        metrics: Mapping[str, Any] | None = None,
        meta: Mapping[str, Any] | None = None,
    ) -> Checkpoint:
        """Merge metrics and meta into a checkpoint's own. The history keeps what they replace.

        Args:
            ref: The checkpoint to label.
            metrics: Numbers by name. None as a value removes that metric.
            meta: Plain data by key. None as a value removes that key.

        Returns:
            The checkpoint, with its new labels.

        Raises:
            NotFound: There is no such checkpoint.

        >>> vault.label("gpt2@400", metrics={"mmlu": 0.31}).metrics
        {'loss': 2.25, 'mmlu': 0.31}
        """
        return self.store.label(self._ref(ref), *label_changes(metrics, meta))

    def fork(self, ref: str | Checkpoint, run: str, *, path: TreePath = "") -> Checkpoint:
        """Start a new run from a checkpoint, without copying its arrays.

        Args:
            ref: The checkpoint to start from.
            run: The new run's name.
            path: Take only this subtree, such as "['model']", with the checkpoint's files.

        Returns:
            The new run's first checkpoint, at the same step.

        Raises:
            Conflict: A run of that name exists.
            PathNotFound: The checkpoint has no such subtree.
            Damaged: The checkpoint has lost stored bytes.

        >>> vault.fork("gpt2@400", "gpt2-lr2").parent
        'gpt2@400'
        """
        return self.store.fork(self._ref(ref), self._run(run), path_text(path))

    def rollback(
        self,
        ref: str | Checkpoint,
        *,
        force: bool = False,
        expect: Iterable[Checkpoint] | None = None,
    ) -> list[Checkpoint]:
        """Make a checkpoint its run's latest, and put the higher steps in the trash.

        Args:
            ref: The checkpoint to go back to.
            force: Put tagged checkpoints in the trash too, or go back to a thinned checkpoint.
            expect: Go ahead only if exactly these checkpoints would go.

        Returns:
            The checkpoints that went to the trash.

        Raises:
            Conflict: It needs `force`, or others would go than `expect` lists.

        >>> [gone.step for gone in vault.rollback("gpt2@200")]
        [300, 400]
        """
        return self.store.rollback(self._ref(ref), force, expect=digest(expect))

    def rename(self, run: str | Run, name: str) -> None:
        """Give a run another name. Its tags, policy, trash, history and forks follow.

        Args:
            run: The run's name, or a Run to mean that very run.
            name: A name that no run has.

        Raises:
            Conflict: The name is taken, or another run has taken the place of `run`.

        >>> vault.rename("gpt2", "gpt2-base")
        """
        old, id = self._name_and_id(run)
        self.store.rename(old, self._run(name), id=id)

    def delete(
        self,
        ref: str | Checkpoint | Iterable[str | Checkpoint],
        *,
        force: bool = False,
        trash: bool = True,
    ) -> list[Checkpoint]:
        """Put checkpoints in the trash: all that are named, or none.

        Args:
            ref: One checkpoint or several. A bare run name is refused; write "run@latest".
            force: Delete tagged checkpoints too.
            trash: With False, the checkpoints are gone for good.

        Returns:
            The checkpoints that were deleted.

        Raises:
            NotFound: One of them does not exist.
            Conflict: One is tagged, or a Checkpoint's step has been saved again.

        >>> [gone.step for gone in vault.delete(vault.checkpoints("gpt2")[:2])]
        [100, 200]
        """
        given = list(ref) if isinstance(ref, Iterable) and not isinstance(ref, str) else [ref]
        texts = [each.pinned if isinstance(each, Checkpoint) else each for each in given]
        refs = list(map(parse_checkpoint_ref, texts))
        self._background.wait()
        return self.store.delete(refs, force, trash=trash)

    def delete_run(
        self, run: str | Run, *, force: bool = False, expect: Iterable[Checkpoint] | None = None
    ) -> list[Checkpoint]:
        """Put a run in the trash, with its tags and its policy.

        Args:
            run: The run's name, or a Run to mean that very run.
            force: Delete the run even if it has tags.
            expect: Go ahead only if the run has exactly these checkpoints.

        Returns:
            The run's checkpoints.

        Raises:
            Conflict: The run has tags, or is not the run or the list that was given.

        >>> len(vault.delete_run("gpt2"))
        4
        """
        name, id = self._name_and_id(run)
        return self.store.delete_run(name, force, id=id, expect=digest(expect))

    def trash(self, run: str | None = None) -> list[Deletion]:
        """List the deletions that `undelete` can bring back.

        Args:
            run: Only the deletions of this run.

        Returns:
            The deletions, oldest first. Each says what was deleted, by whom, and when.

        >>> _ = vault.delete("gpt2@100")
        >>> [(each.cause, each.checkpoints[0].ref) for each in vault.trash()]
        [('delete', 'gpt2@100')]
        """
        return self.store.trash(self._optional(run))

    def undelete(
        self, ref: str | Checkpoint | Deletion, *, force: bool = False, name: str | None = None
    ) -> list[Checkpoint]:
        """Bring checkpoints back from the trash, with their labels and tags.

        A deleted run joins a new run of its name if all of the new run's steps are higher.

        Args:
            ref: A checkpoint, a Deletion from `trash`, or a run's name for its last deletion.
            force: Where a step has been saved again, put that checkpoint in the trash instead.
            name: Restore them as a run of this name, which no run may have.

        Returns:
            The checkpoints that are back.

        Raises:
            NotFound: The trash does not have them.
            Conflict: A step or the run's name is taken.

        >>> _ = vault.delete_run("gpt2")
        >>> vault.undelete("gpt2", name="first-try")[-1].ref
        'first-try@400'
        """
        name = name and self._run(name)
        if isinstance(ref, Deletion):
            return self.store.undelete(Ref(self._run(ref.run)), force, deletion=ref.id, name=name)
        return self.store.undelete(self._ref(ref), force, name=name)

    def retention(self, run: str) -> Retention:
        """Read a run's retention policy.

        Args:
            run: The run's name. The run need not exist yet.

        Returns:
            The policy. One that was never set keeps everything.

        >>> vault.retention("gpt2").has_rules
        False
        """
        return self.store.retention(check_run(run))

    def set_retention(
        self,
        run: str | Run,
        *,
        keep_last: int | EllipsisType | None = ...,
        keep_every: int | EllipsisType | None = ...,
        keep_best: int | EllipsisType | None = ...,
        metric: str | EllipsisType | None = ...,
        mode: Mode | EllipsisType | None = ...,
        thin: Mapping[TreePath, int] | EllipsisType | None = ...,
        dry_run: bool = False,
        expect: Iterable[Checkpoint] | None = None,
    ) -> list[Checkpoint]:
        """Change which checkpoints a run keeps. A rule that is not given stays; None drops one.

        A checkpoint stays if any rule keeps it. What this call removes goes to the trash. From then
        on, each new step removes for good what the policy no longer keeps.

        Args:
            run: The run's name, or a Run to mean that very run. The run need not exist yet.
            keep_last: Keep this many of the last saved, and this many of the highest steps.
            keep_every: Keep the steps that are multiples of this.
            keep_best: Keep this many of the best by `metric`.
            metric: The metric that `keep_best` and `run@best` rank by.
            mode: Whether "min" or "max" is best. A new metric starts with "min".
            thin: For each path, how many of the newest checkpoints keep that subtree, as in
                `{"['opt']": 2}`. Older ones lose it, unless they are tagged.
            dry_run: Change nothing, and only return what would go.
            expect: Go ahead only if exactly these checkpoints would go, as a dry run listed them.

        Returns:
            The checkpoints that went to the trash, or would go. Where a thinned one stays in its
            place, the checkpoint's `warnings` say so.

        Raises:
            InvalidInput: No rule is given, no checkpoint has the metric, or a metric such as
                "accuracy" has no `mode`.
            PathNotFound: The latest checkpoint lacks a path of `thin`.
            Conflict: Others would go than `expect` lists.

        >>> [gone.step for gone in vault.set_retention("gpt2", keep_best=1, metric="loss")]
        [100, 200]
        """
        given = {
            "keep_last": keep_last,
            "keep_every": keep_every,
            "keep_best": keep_best,
            "metric": metric,
            "mode": mode,
            "thin": {path_text(p): n for p, n in thin.items()}
            if isinstance(thin, Mapping)
            else thin,
        }
        rules = check_rules(cast(Rules, {k: v for k, v in given.items() if v is not ...}))
        name, id = self._name_and_id(run)
        return self.store.set_retention(name, rules, dry_run, id=id, expect=digest(expect))

    def _name_and_id(self, run: str | Run) -> tuple[str, str | None]:
        return (self._run(run.name), run.id) if isinstance(run, Run) else (self._run(run), None)


def digest(expect: Iterable[Checkpoint | Deletion] | None) -> str | None:
    """Turn an `expect=` into the digest that a store takes."""
    if expect is None:
        return None
    items = list(expect) if isinstance(expect, Iterable) else [expect]
    found = [c for i in items for c in (i.checkpoints if isinstance(i, Deletion) else [i])]
    if not all(isinstance(checkpoint, Checkpoint) for checkpoint in found):
        raise InvalidInput("expect is a list of Checkpoints, since a ref does not say which save")
    return digest_of(checkpoint.id for checkpoint in found)


def _step_or_anywhere(expect: int | None) -> int | None:
    return expect if expect in (None, ANYWHERE) else commit_for("run", expect).step
