import math

import pytest

from tests.storage.places import save, steps
from treevault_schemas.checkpoints import Retention
from treevault_schemas.errors import InvalidInput, NotFound
from treevault_schemas.refs import Ref

LOSSES = [5.0, 1.0, math.nan, 2.0, None, 9.0, 3.0, 4.0]


def train(repository, run="r"):
    for step, loss in enumerate(LOSSES):
        metrics = {} if loss is None else {"loss": loss}
        save(repository, run, {"w": b"%d" % step}, step, metrics=metrics, inline=True)


@pytest.mark.parametrize(
    ("policy", "kept"),
    [
        (Retention(metric="loss"), [0, 1, 2, 3, 4, 5, 6, 7]),
        (Retention(keep_last=3), [5, 6, 7]),
        (Retention(keep_every=3), [0, 3, 6, 7]),
        (Retention(keep_best=2, metric="loss"), [1, 3, 7]),
        (Retention(keep_best=2, metric="loss", mode="max"), [0, 5, 7]),
        (Retention(keep_last=2, keep_every=3, keep_best=2, metric="loss"), [0, 1, 3, 6, 7]),
    ],
)
def test_a_policy_keeps_the_same_whether_set_before_or_after(repository, policy, kept):
    assert repository.set_retention("before", policy) == []
    train(repository, "before")
    train(repository, "after")
    planned = repository.set_retention("after", policy, dry_run=True)
    assert (len(steps(repository, "after")), repository.retention("after")) == (8, Retention())
    assert repository.set_retention("after", policy) == planned
    assert sorted([checkpoint.step for checkpoint in planned] + kept) == list(range(8))
    assert steps(repository, "before") == steps(repository, "after") == kept
    assert repository.retention("after") == policy


def test_the_latest_the_highest_and_the_tagged_always_stay(repository):
    repository.set_retention("r", Retention(keep_last=1))
    for step, tags in [(10, ("prod",)), (30, ()), (20, ()), (15, ())]:
        save(repository, "r", {"w": b"w"}, step, tags=tags)
    assert steps(repository, "r") == [10, 15, 30]


def test_best_follows_the_policy(repository):
    train(repository)
    with pytest.raises(InvalidInput, match="needs a metric"):
        repository.checkpoint(Ref("r", "best"))
    for mode, best in [("min", 1), ("max", 5)]:
        repository.set_retention("r", Retention(metric="loss", mode=mode))
        assert repository.checkpoint(Ref("r", "best")).step == best
    repository.set_retention("r", Retention(metric="los"))
    with pytest.raises(NotFound, match="did you mean 'loss'"):
        repository.checkpoint(Ref("r", "best"))
