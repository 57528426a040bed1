"""Which checkpoints a run's policy lets go."""

from collections.abc import Iterable, Sequence
from heapq import nlargest, nsmallest
from typing import NamedTuple

from treevault_schemas.errors import InvalidInput, did_you_mean
from treevault_schemas.json.dataclasses import encode
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.retention import Retention, Rules
from treevault_schemas.tree.scalars import decode_meta
from treevault_storage.runs import trash
from treevault_storage.runs.change import Change
from treevault_storage.runs.state import Entry, RunState, score


class Standing(NamedTuple):
    """All that a policy asks about a checkpoint."""

    step: int
    sequence: int
    score: float | None = None


def leaders(
    standings: Sequence[Standing], policy: Retention, returned: Sequence[int] | None = None
) -> set[int]:
    """Give the steps that stay by their rank: the last, the best and the highest.

    `returned` is the step that the job went back to, with the sequence of its next save. That step
    counts as saved just before then, and stays for as long as an abandoned higher step does.

    >>> run = [Standing(300, 1), Standing(400, 2), Standing(500, 3), Standing(310, 4)]
    >>> sorted(leaders(run, Retention(keep_last=3), returned=(300, 4)))
    [300, 310, 500]
    """
    origin, since = returned or (None, 0)

    def recency(item: Standing) -> tuple[int, bool]:
        counted = since if item.step == origin and item.sequence < since else item.sequence
        return counted, counted == item.sequence

    last = nlargest(policy.keep_last or 1, standings, key=recency)
    ranked = [item for item in standings if item.score is not None]
    best = nsmallest(policy.keep_best or 0, ranked, key=lambda item: (item.score, item.sequence))
    kept = {*last, *best, *nlargest(1, standings)}
    abandoned = origin is not None and any(
        item.step > origin and item.sequence < since for item in (*last, *nlargest(1, standings))
    )
    return {item.step for item in kept} | ({origin} if abandoned and origin is not None else set())


def apply(change: Change, run: RunState) -> tuple[list[Checkpoint], list[str]]:
    """Remove what the run's policy lets go. Returns that, and any warning for the user."""
    policy = run.policy
    if not policy.has_rules:
        return [], []
    if _ranks_nothing(run, policy):
        run.contenders = None
        return [], [_no_rank(run, policy) + "; retention removes nothing until one has"]
    # Milestones pile up without bound, and matter only while they lead a ranking.
    known = run.contenders if policy.keep_every else None
    entries = list(run.entries() if known is None else filter(None, map(run.get, known)))
    leading = _leaders(run, entries, policy)
    gone = _expired(run, entries, policy, leading)
    removed = trash.remove(change, run, gone, "retention", trash=False)
    if policy.keep_every:
        steps = {entry["step"] for entry in entries} - {entry["step"] for entry in gone}
        run.contenders = sorted(s for s in steps if s in leading or s % policy.keep_every)
    return removed, []


def preview(run: RunState, rules: Rules) -> list[Checkpoint]:
    """List what the changed policy would remove."""
    policy = _changed(run.policy, rules)
    entries = list(run.entries()) if policy.has_rules else []
    gone = _expired(run, entries, policy, _leaders(run, entries, policy))
    if gone and _ranks_nothing(run, policy):
        if any(policy.metric in decode_meta(entry["metrics"]) for entry in entries):
            return []
        raise InvalidInput(
            f"no checkpoint of this run has the metric {policy.metric!r}, so keep_best would keep "
            f"none of the {len(gone)} that this policy removes"
            + did_you_mean(str(policy.metric), run.best)
        )
    return list(map(run.checkpoint, gone))


def set_rules(change: Change, name: str, rules: Rules) -> list[Checkpoint]:
    """Change the run's policy. Returns the checkpoints that it removed."""
    run = change.run(name)
    preview(run, rules)
    before, policy = run.policy, _changed(run.policy, rules)
    if policy != before:
        run.rules = {} if policy == Retention() else encode(policy)
        run.contenders = None
        change.event("policy_changed", run, **{"from": encode(before), "to": encode(policy)})
    return apply(change, run)[0]


def _changed(policy: Retention, rules: Rules) -> Retention:
    # The old mode belongs to the old metric: with the new one it could keep the very worst.
    if policy.metric and rules.get("metric", policy.metric) != policy.metric:
        rules = {"mode": None, **rules}
    return policy.changed(rules)


def _leaders(run: RunState, entries: Iterable[Entry], policy: Retention) -> set[int]:
    standings = [
        Standing(entry["step"], entry["sequence"], score(entry, policy.metric, policy.mode))
        for entry in entries
    ]
    return leaders(standings, policy, run.returned)


def _expired(
    run: RunState, entries: Iterable[Entry], policy: Retention, leading: set[int]
) -> list[Entry]:
    kept, every = leading | set(run.tags.values()), policy.keep_every
    return [e for e in entries if e["step"] not in kept and not (every and e["step"] % every == 0)]


def _ranks_nothing(run: RunState, policy: Retention) -> bool:
    """A mistyped metric, or one that is all NaN, would remove the very checkpoints to be kept."""
    return bool(policy.keep_best) and policy.metric not in run.best


def _no_rank(run: RunState, policy: Retention) -> str:
    names = ", ".join(map(repr, sorted(run.best)[:20]))
    return (
        f"no checkpoint of {run.name!r} has a number for {policy.metric!r}, which keep_best ranks "
        f"by ({f'its metrics are {names}' if names else 'it has no metrics'})"
    )
