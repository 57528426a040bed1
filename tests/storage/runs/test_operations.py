"""A run's whole life, the same on a directory and through a server."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest

from tests.storage.places import (
    chunk_of,
    commit,
    contents,
    delete,
    large,
    load,
    new_id,
    save,
    send,
    steps,
)
from treevault import Conflict, Forbidden, InvalidInput, NotFound, StorageFull
from treevault_schemas.manifest.content import Content
from treevault_schemas.manifest.files import file_form
from treevault_schemas.runs.listing import Search
from treevault_schemas.runs.refs import Ref
from treevault_schemas.tree.arrays import Array
from treevault_storage.runs import change, trash


def train(vault, run="gpt2", at=(300, 400, 500)):
    for step in at:
        vault.save(run, {"w": np.full(3, step)}, step=step, metrics={"loss": 1000 / step})


def listed(vault, run):
    return [(found.step, found.tags) for found in vault.checkpoints(run)]


def test_a_label_merges_and_none_removes_a_key(vault):
    vault.save("r", 1, metrics={"loss": 2.0, "old": 1}, meta={"git": "3f2a", "keep": None})
    vault.label("r@0", metrics={"mmlu": np.float32(0.5), "nan": math.nan}, meta={"note": [b"x"]})
    labelled = vault.label("r", metrics={"old": None, "nan": None}, meta={"git": None})
    assert labelled == vault.checkpoints("r")[0]
    assert labelled.metrics == {"loss": 2.0, "mmlu": 0.5}
    assert labelled.meta == {"keep": None, "note": [b"x"]}
    with pytest.raises(InvalidInput, match="'x' is one number"):
        vault.label("r", metrics={"x": "high"})


def test_a_fork_starts_at_its_step_and_knows_its_parent_for_good(vault):
    train(vault)
    vault.tag("gpt2@400", "prod")
    forked = vault.fork("gpt2@prod", "lr2")
    assert (forked.ref, forked.parent, forked.tags, forked.new_bytes) == (
        "lr2@400",
        "gpt2@400",
        (),
        0,
    )
    train(vault, "lr2", [450])
    tuned = vault.save("tuned", 1, parent="lr2")
    assert (tuned.parent, tuned.descent) == ("lr2@450", ("lr2@450", "gpt2@400"))
    vault.rename("gpt2", "base"), vault.delete_run("base", force=True), vault.delete_run("lr2")
    vault.gc()
    assert vault.save("tuned", 2, parent="lr2@450").descent == ("lr2@450", "base@400")
    with pytest.raises(NotFound):
        vault.save("other", 1, parent="lr2@450")


def test_a_fork_keeps_its_arrays_when_its_parent_is_collected(vault):
    train(vault)
    vault.fork("gpt2@400", "lr2"), vault.delete_run("gpt2"), vault.gc()
    assert vault.load("lr2")["w"].tolist() == [400] * 3


def test_a_rollback_and_its_undoing(vault):
    train(vault, at=(300, 400, 500, 600, 100))
    vault.tag("gpt2@600", "prod")
    before = vault.checkpoints("gpt2")
    with pytest.raises(Conflict, match="gpt2@600 is tagged 'prod'; pass force"):
        vault.rollback("gpt2@400")
    assert [found.step for found in vault.rollback("gpt2@400", force=True)] == [500, 600]
    assert vault.load("gpt2")["w"][0] == 400
    (deletion,) = vault.trash()
    assert (deletion.run, deletion.cause, list(deletion.checkpoints)) == (
        "gpt2",
        "rollback",
        before[3:],
    )
    assert (deletion.expires - deletion.deleted).days == 7
    assert vault.undelete("gpt2") == before[3:]
    assert (vault.checkpoints("gpt2"), vault.load("gpt2")["w"][0], vault.trash()) == (
        before,
        100,
        [],
    )


def test_a_rename_takes_tags_policy_trash_and_history_along(vault):
    train(vault), train(vault, "taken", [1])
    vault.tag("gpt2@400", "prod"), vault.set_retention("gpt2", keep_last=5)
    vault.delete("gpt2@300")
    with pytest.raises(Conflict, match="already a run named 'taken'"):
        vault.rename("gpt2", "taken")
    vault.rename("gpt2", "base")
    vault.undelete("base@300")
    assert listed(vault, "base") == [(300, ()), (400, ("prod",)), (500, ())]
    assert (vault.retention("base").keep_last, vault.retention("gpt2").keep_last) == (5, None)
    assert [event.run for event in vault.history("base")] == ["gpt2"] * 6 + ["base"] * 2
    assert vault.history("gpt2")[-1].details == {"from": "gpt2", "to": "base"}


def test_a_renamed_run_does_not_fall_under_a_policy_that_its_new_name_once_had(local):
    local.set_retention("old", keep_last=1)
    train(local), local.rename("gpt2", "old"), train(local, "old", [600])
    assert len(local.checkpoints("old")) == 4


def test_a_deleted_run_comes_back_whole_once_its_name_is_free(vault):
    train(vault)
    vault.tag("gpt2@400", "prod"), vault.set_retention("gpt2", keep_last=5)
    before = vault.checkpoints("gpt2")
    with pytest.raises(Conflict, match="tagged 'prod'"):
        vault.delete_run("gpt2")
    assert vault.delete_run("gpt2", force=True) == before
    assert (vault.runs(), vault.retention("gpt2").keep_last) == ([], None)
    train(vault, at=[1])
    with pytest.raises(Conflict, match="a new run is named 'gpt2'"):
        vault.undelete("gpt2")
    vault.rename("gpt2", "newer")
    assert vault.undelete("gpt2") == vault.checkpoints("gpt2") == before
    assert vault.retention("gpt2").keep_last == 5


def test_a_new_run_with_a_deleted_run_s_name_is_not_the_parent_of_its_forks(vault):
    train(vault, "first")
    vault.fork("first@400", "child"), vault.rename("first", "gpt2"), vault.delete_run("gpt2")
    assert vault.history("gpt2")[0].run == "first"
    train(vault, at=[400])
    vault.rename("gpt2", "unrelated")
    assert vault.checkpoints("child")[0].parent == "gpt2@400"
    vault.undelete("gpt2@400"), vault.rename("gpt2", "base"), vault.undelete("base")
    assert vault.checkpoints("child")[0].parent == "base@400"
    assert {run.name: run.checkpoints for run in vault.runs()} == {
        "base": 3,
        "child": 1,
        "unrelated": 1,
    }


def test_an_overwrite_is_undone_by_a_swap_and_other_work_only_with_force(vault):
    vault.save("r", "first", step=1, metrics={"loss": 1.0})
    vault.save("r", "second", step=1, overwrite=True)
    for expected in ("first", "second", "first"):
        vault.undelete("r@1")
        assert vault.load("r") == expected
    assert vault.checkpoints("r")[0].metrics == {"loss": 1.0}
    vault.delete("r@1"), vault.save("r", "third", step=1)
    with pytest.raises(Conflict, match="saved again; pass force"):
        vault.undelete("r@1")
    vault.undelete("r@1", force=True)
    assert vault.load("r") == "first"


def test_what_is_refused_changes_nothing(vault):
    train(vault), vault.tag("gpt2@400", "prod")
    before = vault.checkpoints("gpt2"), vault.history()
    for error, call in [
        (InvalidInput, lambda: vault.delete("gpt2")),
        (Conflict, lambda: vault.delete(["gpt2@300", "gpt2@400"])),
        (NotFound, lambda: vault.delete(["gpt2@300", "gpt2@1"])),
        (Conflict, lambda: vault.fork("gpt2@300", "gpt2")),
        (NotFound, lambda: vault.fork("gpt2@1", "new")),
        (NotFound, lambda: vault.rename("gtp2", "new")),
        (InvalidInput, lambda: vault.rename("gpt2", "a/b")),
        (NotFound, lambda: vault.rollback("gpt2@350")),
        (NotFound, lambda: vault.delete_run("gtp2")),
        (NotFound, lambda: vault.undelete("gpt2")),
        (NotFound, lambda: vault.label("gpt2@1", meta={"a": 1})),
        (NotFound, lambda: vault.untag("gpt2", "prdo")),
        (Conflict, lambda: vault.tag("gpt2@500", "prod", expect=300)),
        (Conflict, lambda: vault.tag("gpt2@500", "prod", expect=None)),
        (InvalidInput, lambda: vault.store.set_retention("gpt2", {"keep_lats": 1})),
        (InvalidInput, lambda: vault.set_retention("gpt2", keep_best=1)),
    ]:
        with pytest.raises(error):
            call()
    assert (vault.checkpoints("gpt2"), vault.history()) == before
    assert vault.tag("gpt2@500", "prod", expect=400).tags == ("prod",)


def test_the_history_tells_every_change_in_order(vault):
    vault.set_retention("r", keep_last=1)
    train(vault, "r", [1])
    vault.tag("r", "prod"), vault.label("r", metrics={"mmlu": 0.3})
    train(vault, "r", [2]), train(vault, "other", [1])
    vault.tag("r@2", "prod")
    train(vault, "r", [3])
    vault.undelete("r@1"), vault.delete_run("r", force=True)
    events = vault.history("r")
    assert [(event.kind, event.step) for event in events] == [
        *[("policy_changed", None), ("saved", 1), ("tagged", 1), ("labelled", 1), ("saved", 2)],
        *[("tagged", 2), ("saved", 3), ("deleted", 1), ("restored", 1)],
        ("deleted", None),
    ]
    assert events[5].details == {"tag": "prod", "from": 1, "to": 2}
    assert [events[n].details["by"] for n in (7, 9)] == ["retention", "delete_run"]
    assert [event.id for event in vault.history()] == list(range(1, 12))


def test_find_ranks_across_runs_and_filters(vault):
    for run, losses in {"sweep-a": [3, 1], "sweep-b": [2, math.nan], "other": [0]}.items():
        for loss in losses:
            vault.save(run, loss, metrics={"val/loss": loss}, meta={"run": run, "lr": 0.1})
    vault.tag("sweep-a@0", "good")

    def refs(*pattern, **filters):
        return [found.ref for found in vault.find(*pattern, **filters)]

    assert refs("sweep-*", metric="val/loss") == ["sweep-a@1", "sweep-b@0", "sweep-a@0"]
    assert refs(metric="val/loss", mode="max", limit=2) == ["sweep-a@0", "sweep-b@0"]
    assert refs(tag="good") == ["sweep-a@0"]
    assert refs(meta={"run": "sweep-b", "lr": 0.1}) == ["sweep-b@1", "sweep-b@0"]
    vault.label("sweep-b@1", metrics={"val/loss": -1})
    assert refs(metric="val/loss", limit=1) == ["sweep-b@1"]


def test_find_knows_which_end_of_a_metric_is_best(local):
    for value in (1, 2):
        local.save("r", value, metrics=dict.fromkeys(["accuracy", "score", "lr"], value))
    local.set_retention("r", metric="score", mode="max")
    assert [local.find(metric=name)[0].step for name in ("accuracy", "score", "lr")] == [1, 1, 0]


def test_a_save_warns_that_its_policy_ranks_nothing(vault):
    vault.set_retention("r", keep_best=1, metric="val_los", mode="min")
    with pytest.warns(UserWarning, match="'val_los'.*its metrics are 'val_loss'"):
        vault.save("r", 1, metrics={"val_loss": 1})


def test_files_are_added_later_and_replaced_only_with_overwrite(vault):
    first = vault.save("r", {"w": np.ones(3)}, files={"a": b"1"}, metrics={"loss": 1})
    vault.save("r", 2)
    added = vault.add_files("r@0", {"a": b"1", "big/b": large(0)})
    assert (added.metrics, added.sequence) == (
        first.metrics,
        first.sequence,
    ) and added.id != first.id
    for error, files in [(Conflict, {"a": b"2"}), (InvalidInput, {"big": b""})]:
        with pytest.raises(error):
            vault.add_files("r@0", files)
    vault.add_files("r@0", {"a": b"2"}, overwrite=True)
    assert (vault.files("r@0")["a"], vault.load("r")) == (b"2", 2)
    vault.undelete("r@0"), vault.gc()
    assert dict(vault.files("r@0")) == {"a": b"1", "big/b": large(0)}
    assert vault.load("r@0")["w"].tolist() == [1, 1, 1]


# What needs a repository's clock or its inside.


def trashed(repository):
    return [[found.step for found in deletion.checkpoints] for deletion in repository.trash()]


def test_the_trash_keeps_deletions_for_seven_days(place, repository, clock):
    for step in range(7):
        save(repository, "r", {"w": large(step)})
    for gone in ([0], [1], [2, 3], [4]):
        repository.delete([Ref("r", step) for step in gone])
        clock.ahead += 3600
    delete(repository, "r@5", trash=False)
    repository._housekeeping.sweep()
    assert (trashed(repository), len(place.large_chunks())) == ([[0], [1], [2, 3], [4]], 6)
    repository.undelete(Ref("r", 2))
    clock.ahead += trash.KEPT_FOR / 1e6 - 1.5 * 3600
    repository._housekeeping.sweep()
    assert trashed(repository) == [[4]]
    with pytest.raises(NotFound, match="not in the trash; of that run it has 4"):
        repository.undelete(Ref("r", 3))
    assert len(place.large_chunks()) == 3
    repository.gc()
    assert (trashed(repository), len(place.large_chunks())) == ([], 2)


def test_retention_skips_the_trash_unless_a_tag_was_taken_by_hand(repository):
    repository.set_retention("r", {"keep_last": 1})
    for step, tag in enumerate(["by-save", "production", "v1~rc1", "last.ckpt~0123456789"]):
        save(repository, "r", {"w": b"%d" % step}, tags=(tag,))
    save(repository, "r", {"w": b"4"}, tags=("by-save",))
    repository.tag(Ref("r"), "production")
    repository.untag("r", "v1~rc1"), repository.untag("r", "last.ckpt~0123456789")
    save(repository, "r", {"w": b"5"})
    assert (steps(repository, "r"), trashed(repository)) == ([4, 5], [[1, 2]])


@pytest.mark.parametrize(
    ("meanwhile", "after"),
    [
        (lambda r: r.rename("r", "s"), ["r@3", "s@1", "s@2"]),
        (lambda r: r.rollback(Ref("r", 1)), ["r@1", "r@3"]),
        (lambda r: r.delete_run("r"), ["r@3"]),
    ],
)
def test_a_running_save_goes_to_the_name_that_it_gave(repository, meanwhile, after):
    base = {"w": large(2)}
    save(repository, "r", {"w": large(1)}, 1), save(repository, "r", base, 2)
    tree = {"w": b"\0" + base["w"][1:]}
    content = send(repository, upload := new_id(), tree, "r")
    meanwhile(repository), repository.gc()
    assert commit(repository, upload, content, "r", 3).new_bytes < 100
    repository.gc()
    assert (list(contents(repository)), load(repository, "r")) == (after, tree)


def test_a_change_with_a_key_happens_once(repository):
    for step in range(3):
        save(repository, "r", {"w": b"%d" % step})
    keyed = repository.acting(key="k", actor="ci")
    assert delete(keyed, "r") == delete(keyed, "r") and steps(repository, "r") == [0, 1]
    with pytest.raises(Conflict, match="needs a new one"):
        delete(keyed, "r@0")
    assert [event.actor for event in repository.events().items] == [None] * 3 + ["ci"]


def test_a_large_deletion_is_repeated_from_its_receipt(directory):
    repository = directory.open()
    saved = [save(repository, "r", {"w": b"w"}, inline=True) for _ in range(20)]
    keyed = repository.acting(key="k")
    assert keyed.delete_run("r") == keyed.delete_run("r") == saved


def test_the_history_is_bounded(directory, monkeypatch):
    monkeypatch.setattr(change, "MAX_EVENTS", 5)
    (
        save(repository := directory.open(), "gone", {"w": b"w"}),
        delete(repository, "gone", trash=False),
    )
    for _ in range(6):
        save(repository, "r", {"w": b"w"}, inline=True)
    assert [event.id for event in repository.events().items] == [4, 5, 6, 7, 8]
    assert repository._log.read(lambda records: records.keys("run/")) == ["r"]


def test_find_agrees_with_a_plain_sort_however_it_scans(directory, monkeypatch):
    repository, dice = directory.open(), random.Random(0)
    labels = [({"m": float(dice.randrange(9))}, {"k": dice.choice("ab")}) for _ in range(30)]
    saved = [
        save(repository, f"r{dice.randrange(8)}", {"w": b"w"}, metrics=m, meta=k, inline=True)
        for m, k in labels
    ]
    for few in (0, 100):
        monkeypatch.setattr("treevault_storage.runs.find._FEW_RUNS", few)
        for meta in ({}, {"k": "a"}):
            for limit in (None, 1, 4):
                fitting = [c for c in saved if meta in ({}, c.meta) and c.run < "r6"]
                ranked = sorted(fitting, key=lambda c: -c.metrics["m"])[:limit]
                assert repository.find(Search("r[0-5]", "m", "max", None, meta, limit)) == ranked


def test_a_caller_that_may_only_add_cannot_get_anything_removed(repository):
    save(repository, "r", {"w": b"0"}, 0, metrics={"loss": 1.0}, tags=("prod",))
    first = repository.label(Ref("r"), {}, {"note": "mine"})
    repository.set_retention("r", {"keep_last": 1})
    notes = Content(None, files={"notes": Array(file_form(0), ())})
    adder = repository.acting(may_remove=False)
    save(adder, "r", {"w": b"1"}, 1, tags=("new",)), adder.label(Ref("r", 0), {"acc": 1.0}, {})
    for call in (
        lambda: save(adder, "r", {"w": b"x"}, 0, overwrite=True, force=True),
        lambda: save(adder, "r", {"w": b"2"}, 2, tags=("prod",)),
        lambda: save(adder, "r", {"w": b"0"}, 0, metrics={"loss": 9.0}),
        lambda: adder.tag(Ref("r", 1), "prod"),
        lambda: adder.label(Ref("r", 0), {"loss": None}, {}),
        lambda: adder.label(Ref("r", 0), {}, {"note": None}),
        lambda: commit(adder, new_id(), notes, "r", 0, attach=True),
    ):
        with pytest.raises(Forbidden, match="role 'write'"):
            call()
    older = replace(first, created=first.created.replace(year=2001))
    again = save(adder, "r", {"w": b"0"}, 0, overwrite=True, original=older)
    assert (again.created, again.meta) == (first.created, {"note": "mine"})
    assert steps(repository, "r") == [0, 1]


def test_a_caller_that_may_only_add_moves_only_the_tags_that_such_a_caller_set(repository):
    adder = repository.acting(may_remove=False)
    save(repository, "r", {"w": b"0"}, tags=("prod",))
    save(adder, "r", {"w": b"1"}, tags=("best-model", "claimed", "prod2"))
    adder.tag(Ref("r", 0), "prod")  # Which is where it is, so the tag stays a person's.
    repository.tag(Ref("r", 1), "claimed")
    repository.untag("r", "prod2"), repository.tag(Ref("r", 0), "prod2")
    assert save(adder, "r", {"w": b"2"}, tags=("best-model",)).tags == ("best-model",)
    for tag in ("prod", "claimed", "prod2"):
        with pytest.raises(Forbidden, match=f"moving '{tag}', which no `save` token set"):
            adder.tag(Ref("r", 2), tag)


@pytest.mark.parametrize("call", ["delete", "rollback", "delete_run"])
def test_a_tag_comes_back_from_the_trash_as_movable_as_it_was(repository, call):
    adder = repository.acting(may_remove=False)
    save(adder, "r", {"w": b"0"}), save(adder, "r", {"w": b"1"}, tags=("cand",))
    repository.tag(Ref("r", 1), "prod")
    what = {"delete": [Ref("r", 1)], "rollback": Ref("r", 0), "delete_run": "r"}[call]
    getattr(repository, call)(what, force=True)
    repository.undelete(Ref("r"))
    assert adder.tag(Ref("r", 0), "cand").tags == ("cand",)
    with pytest.raises(Forbidden, match="moving 'prod'"):
        adder.tag(Ref("r", 0), "prod")


@pytest.mark.parametrize("step", [0, 1])
def test_a_caller_that_may_only_add_cannot_give_other_bytes_a_chunk_s_hash(repository, step):
    save(repository, "r", tree := {"w": large(0)}), save(repository, "other", {"w": large(1)})
    content, base = repository.manifest(Ref("r")).content, chunk_of(repository, "other", "w")
    (array,) = content.arrays
    array.data = (base._replace(hash=array.data[0].hash, stored=100, base=base),)
    with pytest.raises(InvalidInput, match="another hash"):
        commit(repository.acting(may_remove=False), new_id(), content, "r", step)
    repository.gc()
    assert contents(repository)["r@0"] == (tree, ())


@pytest.mark.parametrize("inline", [False, True])
def test_a_save_past_the_quota_purges_the_trash_and_is_then_refused(place, repository, inline):
    capped = repository.acting(quota=int(2.5 * len(large(0))))
    for step in range(2):
        save(capped, "r", {"w": large(step)})
    delete(repository, "r@0")
    save(capped, "r", {"w": large(2)}, inline=inline)
    with pytest.raises(StorageFull, match="its quota is 163,840"):
        save(capped, "r", {"w": large(3)}, inline=inline)
    repository._housekeeping.sweep()
    assert (steps(repository, "r"), trashed(repository), len(place.large_chunks())) == (
        [1, 2],
        [],
        2,
    )


def test_a_step_of_a_deleted_run_brings_no_policy_to_a_new_run_of_that_name(vault):
    vault.set_retention("gpt2", keep_last=1)
    train(vault)
    vault.delete_run("gpt2")
    train(vault, at=(1, 2))
    vault.undelete("gpt2@500")
    train(vault, at=(3,))
    assert [step for step, _ in listed(vault, "gpt2")] == [1, 2, 3, 500]


def test_a_rename_leaves_all_the_trash_of_a_deleted_run_under_its_name(vault):
    train(vault)
    vault.delete("gpt2@300")
    vault.delete_run("gpt2")
    train(vault, at=(1,))
    vault.rename("gpt2", "other")
    assert vault.trash("other") == []
    vault.undelete("gpt2"), vault.undelete("gpt2@300")
    assert listed(vault, "gpt2") == [(300, ()), (400, ()), (500, ())]


@pytest.mark.parametrize("parent", ["gpt2", "gpt2@prod", "gpt2@500"])
def test_a_fine_tune_goes_on_saving_when_its_parent_is_renamed(vault, parent):
    train(vault)
    vault.tag("gpt2@500", "prod")
    vault.save("tuned", 1, parent=parent)
    with pytest.raises(NotFound):
        vault.save("tuned", 2, parent="gpt2@typo")
    vault.rename("gpt2", "base")
    assert vault.save("tuned", 2, parent=parent).parent == "base@500"


def test_scoring_and_promoting_the_latest_read_no_other_checkpoint(local, monkeypatch):
    train(local)
    local.tag("gpt2@300", "prod")
    monkeypatch.delattr(change.RunState, "entries")
    local.label("gpt2", metrics={"mmlu": 0.3})
    local.tag("gpt2@max:mmlu", "prod")
    assert local.find(tag="prod")[0].step == 500
    assert local.runs()[0].metrics == {"loss": 2, "mmlu": 0.3}
    monkeypatch.undo()
