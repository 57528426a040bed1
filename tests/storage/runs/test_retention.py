import math

import pytest

import treevault
from tests.storage.places import save, steps
from treevault_schemas.errors import InvalidInput, NotFound
from treevault_schemas.json.dataclasses import encode
from treevault_schemas.runs.refs import Ref
from treevault_schemas.runs.retention import Retention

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
    assert repository.set_retention("before", encode(policy)) == []
    train(repository, "before")
    train(repository, "after")
    planned = repository.set_retention("after", encode(policy), dry_run=True)
    assert (len(steps(repository, "after")), repository.retention("after")) == (8, Retention())
    assert repository.set_retention("after", encode(policy)) == planned
    assert sorted([checkpoint.step for checkpoint in planned] + kept) == list(range(8))
    assert steps(repository, "before") == steps(repository, "after") == kept
    assert repository.retention("after") == policy


def test_the_latest_the_highest_and_the_tagged_always_stay(repository):
    repository.set_retention("r", {"keep_last": 1})
    for step, tags in [(10, ("prod",)), (30, ()), (20, ()), (15, ())]:
        save(repository, "r", {"w": b"w"}, step, tags=tags)
    assert steps(repository, "r") == [10, 15, 30]


def test_best_follows_the_policy(repository):
    train(repository)
    with pytest.raises(InvalidInput, match="needs a metric"):
        repository.checkpoint(Ref("r", "best"))
    for mode, best in [("min", 1), ("max", 5)]:
        repository.set_retention("r", {"metric": "loss", "mode": mode})
        assert repository.checkpoint(Ref("r", "best")).step == best
    repository.set_retention("r", {"metric": "los", "mode": "min"})
    with pytest.raises(NotFound, match="did you mean 'loss'"):
        repository.checkpoint(Ref("r", "best"))


def test_the_best_by_any_metric_needs_no_policy_and_follows_labels(repository):
    train(repository)
    assert [repository.checkpoint(Ref("r", at)).step for at in ("min:loss", "max:loss")] == [1, 5]
    repository.label(Ref("r", 1), {"loss": None}, {})
    repository.label(Ref("r", 4), {"loss": 99.0}, {})
    assert [repository.checkpoint(Ref("r", at)).step for at in ("min:loss", "max:loss")] == [3, 4]


@pytest.mark.parametrize("metrics", [{"val_loss": 1.0}, {"val_los": math.nan, "val_loss": 1.0}])
def test_nothing_is_removed_until_the_metric_ranks_a_checkpoint(repository, metrics):
    repository.set_retention(
        "r", {"keep_best": 1, "keep_last": 1, "metric": "val_los", "mode": "min"}
    )
    for step in range(4):
        (warning,) = save(repository, "r", {"w": b"%d" % step}, metrics=metrics).warnings
        assert "'val_los'" in warning and "its metrics are 'val_loss'" in warning
    assert steps(repository, "r") == [0, 1, 2, 3]
    assert save(repository, "r", {"w": b"w"}, metrics={"val_los": 1.0}).warnings == ()
    assert steps(repository, "r") == [4]


def test_a_new_policy_whose_metric_is_all_nan_removes_nothing_and_a_typo_is_refused(repository):
    for step in range(4):
        save(repository, "r", {"w": b"%d" % step}, metrics={"loss": math.nan, "acc": 1.0})
    with pytest.raises(InvalidInput, match="did you mean 'acc'"):
        repository.set_retention("r", {"keep_best": 1, "metric": "accc", "mode": "min"})
    assert repository.set_retention("r", {"keep_best": 1, "metric": "loss"}) == []
    assert steps(repository, "r") == [0, 1, 2, 3]


def test_rules_that_are_not_given_stay_and_none_drops_one(repository):
    repository.set_retention("r", {"keep_last": 2, "keep_best": 1, "metric": "loss"})
    train(repository)
    assert [c.step for c in repository.set_retention("r", {"keep_last": 1})] == [6]
    assert [c.step for c in repository.set_retention("r", {"keep_best": None})] == [1]
    assert repository.retention("r") == Retention(keep_last=1, metric="loss")


def test_a_new_metric_does_not_inherit_the_mode_of_the_old(repository):
    repository.set_retention("r", {"metric": "accuracy", "mode": "max"})
    train(repository)
    repository.set_retention("r", {"keep_best": 1, "metric": "loss"})
    assert steps(repository, "r") == [1, 7]


def test_a_job_that_went_back_keeps_its_last_steps_beside_the_highest(repository):
    repository.set_retention("r", {"keep_last": 2})
    kept = {}
    for step in (300, 400, 500, 310, 320, 330, 510, 520):
        save(repository, "r", {"w": b"%d" % step}, step, inline=True)
        kept[step] = steps(repository, "r")
    assert (kept[330], kept[520]) == ([320, 330, 400, 500], [510, 520])


@pytest.mark.parametrize("old", [(100, 200, 300), (10, 20, 30)])
def test_overwriting_or_importing_old_steps_costs_no_recent_one(repository, old):
    repository.set_retention("r", {"keep_last": 3, "keep_every": 100})
    for step in (100, 200, 300, 310, 320, 330):
        save(repository, "r", {"w": b"%d" % step}, step, inline=True)
    for step in old:
        save(repository, "r", {"w": b"smaller"}, step, overwrite=True, inline=True)
    assert steps(repository, "r")[-3:] == [310, 320, 330]


def test_what_a_change_of_policy_removes_goes_to_the_trash(vault):
    vault.set_retention("r", keep_best=1, metric="accuracy", mode="max")
    for accuracy, loss in [(0.9, 0.5), (0.6, 0.3)]:
        vault.save("r", accuracy, metrics={"accuracy": accuracy, "loss": loss})
    (removed,) = vault.set_retention("r", metric="loss")
    for _ in range(5):
        vault.save("r", 0, step=1, overwrite=True), vault.save("r", 1, step=1, overwrite=True)
    assert vault.undelete("r@0") == [removed]


def test_a_policy_that_would_surprise_is_refused(vault):
    vault.set_retention("r", keep_last=1, metric="loss")
    with pytest.raises(InvalidInput, match="keep_last=None, keep_every=None, keep_best=None"):
        vault.set_retention("r")
    for run, rules in [("r", {}), ("new", {"keep_best": 1}), ("new", {"mode": None})]:
        with pytest.raises(InvalidInput, match="pass mode='max'"):
            vault.set_retention(run, metric="val/accuracy", **rules)
    vault.set_retention("r", metric="val/accuracy", mode="min")
    vault.set_retention("r", metric="val/accuracy", keep_best=2)
    assert vault.retention("r") == Retention(1, None, 2, "val/accuracy", "min")


@pytest.mark.parametrize(
    ("rules", "apply"), [({"keep_last": 1}, False), ({"keep_best": 1, "metric": "loss"}, True)]
)
def test_a_change_of_policy_that_acts_only_at_a_later_save_uses_the_trash_too(local, rules, apply):
    for step in range(3):
        local.save("r", step, metrics={"loss": math.nan})
    assert local.store.set_retention("r", rules, apply=apply) == []
    local.save("r", 3, metrics={"loss": 1})
    assert [found.step for found in local.undelete("r")] == [0, 1]


@pytest.mark.parametrize("metric", ["mIoU", "val/mAP", "psnr", "pass@1", "top1", "exact_match"])
def test_common_metrics_that_rise_need_a_mode(local, metric):
    with pytest.raises(InvalidInput, match="pass mode='max'"):
        local.set_retention("r", keep_best=1, metric=metric)


def test_a_policy_for_the_highest_turns_to_the_lowest_only_for_a_metric_known_to_fall(local):
    local.set_retention("r", keep_best=1, metric="ours", mode="max")
    with pytest.raises(InvalidInput, match="pass mode='max'"):
        local.set_retention("r", metric="theirs")
    local.set_retention("r", metric="loss")
    assert local.retention("r").mode == "min"


def test_a_person_s_tag_and_a_copy_send_a_checkpoint_to_the_trash_and_not_away(local, tmp_path):
    local.set_retention("r", keep_last=1)
    local.tag(local.save("r", 0), "prod")
    local.save("r", 1, tags=["prod"])
    assert local.undelete("r@0")
    with treevault.open(tmp_path / "copy") as copy:
        local.copy(copy)
        copy.set_retention("r", keep_last=2)
        copy.save("r", 2)
        assert copy.undelete("r@0")


def test_keep_best_by_a_metric_of_unknown_direction_needs_a_mode(local):
    with pytest.raises(InvalidInput, match="pass mode='max'"):
        local.set_retention("r", keep_best=1, metric="ours")
    local.set_retention("r", metric="ours")
    with pytest.raises(InvalidInput, match="pass mode='max'"):
        local.set_retention("r", keep_best=1)
    assert local.retention("r").keep_best is None
