"""Which checkpoints a run's policy lets go, at a save and when the policy changes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from heapq import nlargest, nsmallest
from operator import attrgetter
from typing import NamedTuple

from treevault_schemas.errors import InvalidInput, PathNotFound, did_you_mean
from treevault_schemas.json.dataclasses import encode
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.retention import Retention, Rules
from treevault_schemas.tree.nodes import Tree, leaves
from treevault_schemas.tree.paths import locate
from treevault_schemas.tree.scalars import decode_meta
from treevault_storage.runs import purge, trash
from treevault_storage.runs.change import Change
from treevault_storage.runs.resolve import check_id
from treevault_storage.runs.state import Entry, RunState, score


class Standing(NamedTuple):
    """All that a policy asks about a checkpoint."""

    step: int
    sequence: int
    score: float | None = None
    unthinned: tuple[str, ...] = ()
    """The paths of the policy's `thin` that are yet to be applied to the checkpoint."""


def leaders(standings: Sequence[Standing], policy: Retention) -> set[int]:
    """Return the steps that stay by their rank: the last saved, the highest and the best.

    The highest count too, so that saving old steps again never pushes out the recent ones.

    >>> run = [Standing(400, 1), Standing(500, 2), Standing(100, 3), Standing(200, 4)]
    >>> sorted(leaders(run, Retention(keep_last=1)))
    [200, 500]
    """
    last = nlargest(policy.keep_last or 1, standings, key=attrgetter("sequence"))
    highest = nlargest(policy.keep_last or 1, standings, key=attrgetter("step"))
    ranked = [item for item in standings if item.score is not None]
    best = nsmallest(policy.keep_best or 0, ranked, key=attrgetter("score", "sequence"))
    return {item.step for item in (*last, *highest, *best)}


def lacking(tree: Tree, policy: Retention) -> list[str]:
    """List the paths of `thin` where this tree holds nothing, so that it counts toward none."""

    def holds(path: str) -> bool:
        try:
            return any(leaf is not None for leaf in leaves(locate(tree, path)[1]))
        except (PathNotFound, InvalidInput):  # The latter is a path with several meanings.
            return False

    return [path for path in policy.thin if not holds(path)]


def after_new_step(change: Change, run: RunState, step: int, undoable: bool) -> list[str]:
    """Remove what the standing policy no longer keeps. Returns any warning for the user."""
    policy = run.policy
    change.has_thinning = bool(policy.thin)
    if not (policy.has_rules or policy.thin):
        return []
    if _ranks_nothing(run, policy):
        run.contenders = None
        return [_no_rank(run, policy)]
    if run.contenders is not None:
        run.contenders = sorted({*run.contenders, step})
    standings = _standings(_contenders(run), policy)
    leading = leaders(standings, policy)
    gone = _unkept(run, standings, policy, leading)
    for spared in {*gone, *due_for_thinning(run)} if undoable else ():
        run.spare(spared)
    purge.retire(change, run, gone)
    # Where checkpoints pile up without bound, the next save looks only at those still in play.
    if every := policy.keep_every if policy.has_rules else 1:
        in_play = {s.step for s in standings if s.step in leading or s.step % every or s.unthinned}
        run.contenders = sorted(in_play.difference(gone))
    return [
        f"retention cannot thin {run.name!r}, where no checkpoint has {path}"
        for path in policy.thin
        if not any(path in item.unthinned for item in standings)
    ]


def due_for_thinning(run: RunState) -> dict[int, tuple[str, ...]]:
    """Map each step that the policy no longer keeps whole to the paths that it has to lose."""
    return _due(run, run.policy, _contenders(run))


def _due(run: RunState, policy: Retention, entries: Iterable[Entry]) -> dict[int, tuple[str, ...]]:
    standings, tagged = _standings(entries, policy) if policy.thin else [], set(run.tags.values())
    whole = {
        path: leaders([item for item in standings if path in item.unthinned], Retention(count))
        for path, count in policy.thin.items()
    }
    due = {
        item.step: tuple(path for path in item.unthinned if item.step not in whole[path])
        for item in standings
    }
    return {step: paths for step, paths in due.items() if paths and step not in tagged}


def preview(run: RunState, rules: Rules, id: str | None) -> list[Checkpoint]:
    """List what a change of the policy would put in the trash: removed, and then thinned.

    A checkpoint that stays in its run, thinned, has a warning that says so.
    """
    check_id(run, id)
    policy = run.policy.changed(rules)
    gone = _all_unkept(run, policy)
    if gone and _ranks_nothing(run, policy):
        if not any(policy.metric in decode_meta(entry["metrics"]) for entry in run.entries()):
            raise InvalidInput(
                f"no checkpoint of this run has the metric {policy.metric!r}, so keep_best would "
                f"keep none of the {len(gone)} that this policy removes"
                + did_you_mean(str(policy.metric), run.best)
            )
        gone = []
    leaving = set(gone)
    due = _due(run, policy, (entry for entry in run.entries() if entry["step"] not in leaving))
    return [
        found
        if found.step in leaving
        else replace(found, warnings=(f"thinned of {', '.join(due[found.step])}",))
        for found in trash.describe(run, map(run.entry, [*gone, *due]), {})
    ]


def set_rules(
    change: Change, name: str, rules: Rules, id: str | None, expect: str | None, apply: bool
) -> list[Checkpoint]:
    """Change the run's policy, and put what the new policy does not keep in the trash."""
    run = change.run(name)
    check_id(run, id)
    removed = preview(run, rules, id) if apply else []
    trash.check_expected((checkpoint.id for checkpoint in removed), expect)
    before, policy = run.policy, run.policy.changed(rules)
    if policy != before:
        run.rules = {} if policy == Retention() else encode(policy)
        run.contenders = None
        change.event("policy_changed", run, **{"from": encode(before), "to": encode(policy)})
    trash.put(change, run, [found.step for found in removed if not found.warnings], "retention")
    # What the new policy removes or thins only at a later save has to go to the trash too.
    later = _all_unkept(run, policy) if not apply or _ranks_nothing(run, policy) else []
    for step in {*later, *due_for_thinning(run)}:
        run.spare(step)
    return removed


def _contenders(run: RunState) -> Iterable[Entry]:
    return run.entries() if run.contenders is None else map(run.entry, run.contenders)


def _standings(entries: Iterable[Entry], policy: Retention) -> list[Standing]:
    return [
        Standing(
            entry["step"],
            entry["sequence"],
            score(entry, policy.metric, policy.mode),
            tuple(path for path in policy.thin if path not in entry.get("thin_rules", ())),
        )
        for entry in entries
    ]


def _all_unkept(run: RunState, policy: Retention) -> list[int]:
    standings = _standings(run.entries(), policy) if policy.has_rules else []
    return _unkept(run, standings, policy, leaders(standings, policy))


def _unkept(
    run: RunState, standings: Iterable[Standing], policy: Retention, leading: set[int]
) -> list[int]:
    if not policy.has_rules:
        return []
    kept, every = leading | set(run.tags.values()), policy.keep_every
    steps = (item.step for item in standings)
    return [step for step in steps if step not in kept and not (every and step % every == 0)]


def _ranks_nothing(run: RunState, policy: Retention) -> bool:
    """A mistyped metric, or one that is all NaN, would remove the very checkpoints to be kept."""
    return bool(policy.keep_best) and policy.metric not in run.best


def _no_rank(run: RunState, policy: Retention) -> str:
    names = ", ".join(map(repr, sorted(run.best)[:20]))
    return (
        f"no checkpoint of {run.name!r} has a number for {policy.metric!r}, which keep_best ranks "
        f"by ({f'its metrics are {names}' if names else 'it has no metrics'}); "
        "retention removes nothing until one has"
    )
