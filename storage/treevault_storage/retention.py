"""Which checkpoints a run's policy lets go."""

from collections.abc import Sequence
from heapq import nlargest, nsmallest
from typing import NamedTuple

from treevault_schemas.checkpoints import Checkpoint, Retention
from treevault_schemas.errors import InvalidInput, did_you_mean
from treevault_storage import checkpoints
from treevault_storage.catalog import Transaction
from treevault_storage.documents import decode_record
from treevault_storage.layout import RUNS


class Standing(NamedTuple):
    """All that a policy asks about a checkpoint."""

    step: int
    sequence: int
    score: float | None
    tagged: bool
    id: str


def expired(standings: Sequence[Standing], policy: Retention) -> list[Standing]:
    """Those that no rule keeps. The latest, the highest step and the tagged are always kept.

    >>> run = [Standing(step, step, None, False, "") for step in range(1, 7)]
    >>> [gone.step for gone in expired(run, Retention(keep_last=2, keep_every=3))]
    [1, 2, 4]
    """
    if not _has_rules(policy):
        return []
    ranked = [item for item in standings if item.score is not None]
    kept = {
        *nlargest(1, standings, key=lambda item: item.step),
        *nlargest(policy.keep_last or 1, standings, key=lambda item: item.sequence),
        *nsmallest(policy.keep_best or 0, ranked, key=lambda item: (item.score, item.sequence)),
    }
    return [
        item
        for item in standings
        if not (item in kept or item.tagged or checkpoints.is_milestone(item.step, policy))
    ]


def apply(tx: Transaction, run: str, policy: Retention) -> bool:
    """Remove what the run's own policy lets go after a commit. Returns whether there was any."""
    if not _has_rules(policy):
        return False
    # Milestones pile up without bound, and matter only where they lead one of the three rankings.
    rows = tx.rows(
        """SELECT step, sequence, score,
        EXISTS (SELECT 1 FROM tags WHERE tags.run = :run AND tags.step = contenders.step), id
        FROM (
            SELECT step, sequence, score, id FROM checkpoints WHERE run = :run AND milestone = 0
            UNION SELECT * FROM (SELECT step, sequence, score, id FROM checkpoints
                WHERE run = :run ORDER BY step DESC LIMIT 1) AS highest
            UNION SELECT * FROM (SELECT step, sequence, score, id FROM checkpoints
                WHERE run = :run ORDER BY sequence DESC LIMIT :last) AS newest
            UNION SELECT * FROM (SELECT step, sequence, score, id FROM checkpoints
                WHERE run = :run AND score IS NOT NULL ORDER BY score, sequence LIMIT :best) AS best
        ) AS contenders""",
        run=run,
        last=policy.keep_last or 1,
        best=policy.keep_best or 0,
    )
    gone = expired([Standing(*row) for row in rows], policy)
    for item in gone:
        checkpoints.remove(tx, item.id)
    return bool(gone)


def preview(tx: Transaction, run: str, policy: Retention) -> list[Checkpoint]:
    found = _standings(tx, run, policy)
    return [found[item] for item in _expired_by_new(found, policy)]


def change(tx: Transaction, run: str, policy: Retention) -> list[Checkpoint]:
    """Make it the run's policy. Returns the checkpoints that it removed."""
    found, before = _standings(tx, run, policy), checkpoints.policy_of(tx, run)
    gone = [found.pop(item) for item in _expired_by_new(found, policy)]
    for checkpoint in gone:
        checkpoints.remove(tx, checkpoint.id)
    if any(getattr(before, n) != getattr(policy, n) for n in ("keep_every", "metric", "mode")):
        tx.run_for_each(
            "UPDATE checkpoints SET score = :score, milestone = :milestone WHERE id = :id",
            [
                {"id": id, "score": score, "milestone": int(checkpoints.is_milestone(step, policy))}
                for step, _, score, _, id in found
            ],
        )
    checkpoints.store_policy(tx, run, policy)
    checkpoints.mark_unmirrored(tx, RUNS, run)
    return gone


def _expired_by_new(found: dict[Standing, Checkpoint], policy: Retention) -> list[Standing]:
    """A mistyped metric would rank nothing, and so remove the very checkpoints to be kept."""
    gone = expired(list(found), policy)
    known = sorted({name for checkpoint in found.values() for name in checkpoint.metrics})
    if gone and policy.keep_best and policy.metric not in known:
        raise InvalidInput(
            f"no checkpoint of this run has the metric {policy.metric!r}, so keep_best would keep "
            f"none of the {len(gone)} that this policy removes"
            + did_you_mean(str(policy.metric), known)
        )
    return gone


def _standings(tx: Transaction, run: str, policy: Retention) -> dict[Standing, Checkpoint]:
    tagged = set(tx.column("SELECT step FROM tags WHERE run = :run", run=run))
    found = {}
    for step, sequence, record in tx.rows(
        "SELECT step, sequence, record FROM checkpoints WHERE run = :run ORDER BY step", run=run
    ):
        checkpoint = decode_record(record)
        score = checkpoints.score(checkpoint, policy)
        found[Standing(step, sequence, score, step in tagged, checkpoint.id)] = checkpoint
    return found


def _has_rules(policy: Retention) -> bool:
    return bool(policy.keep_last or policy.keep_every or policy.keep_best)
