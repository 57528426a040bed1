"""Backups that restore: a copy, a mirror, and repair from either."""

import random
import re
from contextlib import ExitStack, suppress
from dataclasses import replace

import jax
import numpy as np
import pytest

import treevault
from tests.damage import chunk_at, flip_a_bit, pack_file
from treevault_schemas.chunks.chunk import CHUNK_SIZE
from treevault_schemas.errors import Conflict, Damaged, InvalidInput, NotFound
from treevault_schemas.tree.types import Description


@pytest.fixture
def new(tmp_path):
    with ExitStack() as stack:
        yield lambda name: stack.enter_context(treevault.open(tmp_path / name))


def noise(seed, size=50_000):
    return np.random.default_rng(seed).random(size, np.float32)


def state(vault):
    """All that a user can see of the runs, but where their checkpoints came from."""
    return {
        run.name: (
            run.latest_step,
            vault.retention(run.name),
            [
                (
                    repr(replace(each, source=None, source_run=None, new_bytes=0)),
                    vault.inspect(each.ref).content.digest,
                )
                for each in vault.checkpoints(run.name)
            ],
        )
        for run in vault.runs()
    }


def tags(vault, run="run"):
    return {each.step: each.tags for each in vault.checkpoints(run)}


def count_reads(vault):
    fetch, sizes = vault.store.fetch, []
    vault.store.fetch = lambda reads: sizes.extend(span.size for span, _ in reads) or fetch(reads)
    return sizes


def test_a_copy_keeps_all_that_describes_a_checkpoint(local, vault):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
    split = jax.device_put(noise(0, 800_000), jax.sharding.NamedSharding(mesh, jax.P("x")))
    tree = {"split": split, "tied": [weight := noise(1), weight], "empty": np.ones(0)}
    local.save("base", tree, step=9, tags=["prod"], metrics={"loss": np.nan}, files={"a": b"a"})
    local.save("base", tree | {"more": 1}, step=3, meta={"note": [1]})
    local.fork("base@9", "a-fork")
    local.set_retention("base", metric="loss", mode="max")
    local.store.put_type("my/Type", Description("custom"))
    assert local.copy(vault) == [*vault.checkpoints("base")[::-1], vault.checkpoints("a-fork")[0]]
    assert state(vault) == state(local) and vault.store.types() == local.store.types()
    assert vault.load("base")["split"].tolist() == split.tolist() and vault.verify().ok
    events = len(vault.history())
    local.copy(vault)
    assert len(vault.history()) == events
    vault.rename("base", "renamed")
    assert vault.checkpoints("a-fork")[0].parent == "renamed@9"


def test_a_copy_follows_the_source_s_ranking_but_leaves_the_destination_s_own(local, new):
    backup = new("backup")
    for accuracy in (0.1, 0.9):
        local.save("run", accuracy, metrics={"accuracy": accuracy, "loss": 1.0})
    local.set_retention("run", metric="accuracy", mode="min"), local.copy(backup)
    local.set_retention("run", mode="max"), local.copy(backup)
    assert backup.load("run@best") == 0.9
    backup.set_retention("run", metric="loss"), local.copy(backup)
    assert backup.retention("run").metric == "loss"


def test_only_lacking_chunks_are_read_and_a_patched_run_stays_small(local, vault):
    weight = noise(0, 3 * CHUNK_SIZE // 4)
    local.save("run", {"w": weight, "small": np.arange(9)})
    local.copy(vault)
    for step in (1, 2):
        weight[step] = 7
        local.save("run", {"w": weight, "small": np.arange(9)})
    local.fork("run@0", "fork")
    reads = count_reads(local)
    copied = local.copy(vault)
    assert 2 * CHUNK_SIZE <= sum(reads) < 2.1 * CHUNK_SIZE
    assert sum(each.new_bytes for each in copied if each.ref != "run@0") < 10_000
    assert (vault.load("run")["w"] == weight).all()


def test_a_withdrawn_model_stays_in_the_backup_but_is_not_restored_as_the_one_to_use(local, new):
    backup, restored = new("backup"), new("restored")
    local.set_retention("run", keep_last=2, keep_best=1, metric="loss")
    local.save("run", 1, step=10, metrics={"loss": 2, "typo": 0})
    local.save("run", np.nan, step=20, tags=["production"])
    local.copy(backup)
    local.delete("run@20", force=True)
    local.label("run@10", metrics={"typo": None, "mmlu": 0.3})
    local.copy(backup)
    backup.copy(restored)
    assert (
        tags(restored) == {10: (), 20: ()}
        and restored.load("run") == restored.load("run@best") == 1
    )
    assert restored.checkpoints("run")[0].metrics == {"loss": 2, "mmlu": 0.3}
    for step in (30, 40, 50):
        local.save("run", step, step=step)
        local.copy(backup)
    assert list(tags(backup)) == [10, 20, 30, 40, 50] and backup.load("run") == 50


def test_overwrites_are_followed_and_after_a_restore_once_a_mirror_has_run(local, new):
    backup, restored = new("backup"), new("restored")
    local.save("run", "first", step=1, tags=["prod"])
    local.copy(backup)
    local.save("run", "second", step=1, overwrite=True, force=True)
    local.copy(backup)
    assert backup.load("run@prod") == "second" and backup.trash()[0].cause == "overwrite"
    backup.copy(restored)
    restored.copy(backup, mirror=True)
    restored.save("run", "third", step=1, overwrite=True, force=True)
    restored.copy(backup)
    assert backup.load("run") == "third"


def test_what_the_destination_did_itself_stays_and_the_copy_goes_on(local, vault, new, tmp_path):
    for step in range(1, 6):
        local.save("run", noise(step), step=step)
    local.copy(vault, ["run@1", "run@2"])
    vault.label("run@1", metrics={"mmlu": 0.3})
    vault.tag("run@1", "audit")
    vault.tag("run@2", "production")
    local.save("run", "replaced", step=2, overwrite=True)
    (other := new("other")).save("run", "another's", step=3)
    other.copy(vault)
    flip_a_bit(local, tmp_path / "local", "run@4", "")
    local.save("z", 0)
    with pytest.raises(Conflict) as failure:
        local.copy(vault)
    for cause in (
        "run@3: the destination has another",
        "run@4 is damaged",
        "tagged it 'production'",
    ):
        assert cause in str(failure.value)
    assert tags(vault) == {1: ("audit",), 2: ("production",), 3: (), 5: ()} and vault.load("z") == 0
    assert vault.load("run@3") == "another's" and vault.checkpoints("run")[0].metrics == {
        "mmlu": 0.3
    }


def test_a_copy_of_refs_arrives_whole_or_says_why_not(local, new):
    for step in (1, 2):
        local.save("run", step, step=step)
    (server := new("server")).set_retention("run", keep_last=1)
    with pytest.raises(NotFound):
        local.copy(server, ["run@2", "run@3"])
    assert server.runs() == []
    assert local.copy(server, ["run@2", "run@1"])[::-1] == server.checkpoints("run")


@pytest.mark.parametrize("origin", ["own", "copied"])
def test_equal_content_does_not_make_a_checkpoint_the_source_s(local, new, origin):
    local.save("run", "first", step=1, metrics={"acc": 0.1})
    (team := new("team")).save("run", "first", step=1, metrics={"acc": 0.9})
    if origin == "copied":
        team.copy(team := new("shared"))
    local.copy(team)
    local.save("run", "second", step=1, overwrite=True)
    with pytest.raises(Conflict, match="no unchanged copy from this source"):
        local.copy(team)
    assert (team.load("run"), team.checkpoints("run")[0].metrics) == ("first", {"acc": 0.9})


@pytest.mark.parametrize("options", [{}, {"mirror": True}, {"refs": ["run@0"]}])
@pytest.mark.parametrize("size", [3, 50_000])
def test_a_copy_sends_what_the_backup_has_lost(local, vault, tmp_path, options, size):
    root = tmp_path / ("served" if hasattr(vault.store, "url") else "vault")
    local.save("run", noise(0, size), tags=["prod"])
    before = local.copy(vault)
    pack_file(root, chunk_at(vault, "run", "")).unlink()
    assert local.copy(vault, **options) == before
    assert (vault.load("run") == noise(0, size)).all() and vault.trash() == []


def test_a_copy_applies_no_retention_and_what_it_brought_leaves_through_the_trash(local, vault):
    vault.set_retention("run", keep_last=1), vault.save("run", "own", step=0)
    for step in (1, 2, 3):
        local.save("run", step, step=step)
    local.copy(vault)
    assert list(tags(vault)) == [0, 1, 2, 3]
    vault.save("run", "next")
    assert [found.step for found in vault.undelete("run")] == [1, 2, 3]


def test_a_new_run_of_an_old_name_does_not_replace_the_archive_of_the_old_run(local, new):
    local.save("run", "old", step=1), local.copy(archive := new("archive"))
    local.delete_run("run"), local.save("run", "new", step=1)
    with pytest.raises(Conflict, match="from an earlier run of that name"):
        local.copy(archive)
    assert archive.load("run") == "old"
    archive.rename("run", "first"), local.copy(archive)
    assert archive.load("run") == "new"


def test_a_mirror_removes_only_through_the_trash(local, vault):
    local.set_retention("run", keep_last=4)
    for step in range(4):
        local.save("run", step, step=step)
    local.copy(vault, mirror=True)
    vault.save("own", 1, tags=["mine"])
    for step in range(4):
        vault.save("run", "own", step=step, overwrite=True)
    local.save("run", 4, step=4)
    local.copy(vault, mirror=True)
    assert state(vault) == state(local)
    assert [gone.checkpoints[0].step for gone in vault.trash("run")[-4:]] == [1, 2, 3, 0]
    assert vault.undelete("own")[0].tags == ("mine",)


def test_a_mirror_removes_nothing_for_a_source_that_is_empty_or_damaged(local, new, tmp_path):
    for step in range(4):
        local.save("run", noise(step), step=step)
    local.save("old", 1)
    local.copy(backup := new("backup"), mirror=True)
    for source, refs in [(new("empty"), None), (local, ["run"])]:
        with pytest.raises(InvalidInput):
            source.copy(backup, refs, mirror=True)
    for step in range(3):
        local.save("run", noise(10 + step), step=step, overwrite=True)
    local.delete("run@3")
    local.rename("old", "new")
    flip_a_bit(local, tmp_path / "local", "run@1", "")
    with pytest.raises(Damaged, match="run@1"):
        local.copy(backup, mirror=True)
    assert [backup.load(f"run@{step}")[0] for step in range(4)] == [
        noise(s)[0] for s in (10, 1, 12, 3)
    ]
    assert backup.load("old") == 1


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 12))]
)
def test_whatever_a_team_does_a_mirror_restores_it_and_a_copy_keeps_up(local, new, seed):
    dice, mirror, backup = random.Random(seed), new("mirror"), new("backup")
    for turn in range(80):
        run, name = dice.choices("abc", [4, 1, 1])[0], dice.choice("abc")
        step, tag = dice.randrange(6), dice.choice(["prod", "dev"])
        ref, loss = f"{run}@{step}", {"loss": dice.random()}
        save = (
            local.save,
            run,
            turn,
            {"step": step, "metrics": loss, "overwrite": True, "force": True},
        )
        call, *given, options = dice.choice(
            [
                *[save] * 8,
                *[(local.tag, ref, tag, {})] * 2,
                (local.untag, run, tag, {}),
                (local.label, ref, {"metrics": {"top": dice.choice([None, 1])}}),
                (local.add_files, ref, {f"{turn}.txt": b"x"}, {}),
                (local.delete, ref, {"force": True}),
                (local.rollback, ref, {"force": True}),
                (local.undelete, run, {"force": True}),
                (local.fork, ref, name, {}),
                (local.rename, run, name, {}),
                (local.delete_run, run, {"force": True}),
                (local.set_retention, run, {"keep_last": dice.choice([None, 1, 3])}),
            ]
        )
        with suppress(NotFound, Conflict):
            call(*given, **options)
        if turn % 8 == 7 and local.runs():
            local.copy(mirror, mirror=True)
            assert state(mirror) == state(local), turn
            try:
                local.copy(backup)
            except Conflict as error:
                for name in set(re.findall(r"(\w)@\d: .* from an earlier run", str(error))):
                    backup.rename(name, f"{name}-{turn}")
                local.copy(backup)
            for run in local.runs():
                assert backup.load(run.name) == local.load(run.name), turn
                wanted = {step: names for step, names in tags(local, run.name).items() if names}
                assert {s: names for s, names in tags(backup, run.name).items() if names} == wanted
    mirror.copy(restored := new("restored"), mirror=True)
    assert not local.runs() or state(restored) == state(local)


@pytest.mark.parametrize("fault", ["bit", "pack"])
def test_repair_mends_from_a_copy_and_changes_nothing_else(vault, new, tmp_path, fault):
    root = tmp_path / ("served" if hasattr(vault.store, "url") else "vault")
    shared = {"w": noise(0), "small": np.arange(9)}
    vault.save("run", shared, step=1, tags=["prod"], files={"a": b"a"})
    vault.copy(backup := new("backup"))
    vault.rename("run", "renamed")
    vault.label("renamed@1", metrics={"mmlu": 0.3})
    vault.save("renamed", shared | {"own": noise(1)}, step=2)
    vault.fork("renamed@1", "fork")
    vault.save("lost", noise(2))
    before = state(vault)
    if fault == "bit":
        flip_a_bit(vault, root, "renamed@1", "['w']")
    else:
        pack_file(root, chunk_at(vault, "renamed@1", "['w']")).unlink()
    flip_a_bit(vault, root, "lost", "")
    found = vault.verify(repair_from=backup)
    assert sorted(found.repaired) == ["fork@1", "renamed@1", "renamed@2"]
    assert [damage.ref for damage in found.damage] == ["lost@0"] and state(vault) == before
    assert (vault.load("renamed")["w"] == shared["w"]).all()


def test_repair_takes_a_lost_manifest_only_from_the_same_checkpoint(local, new, tmp_path):
    local.save("run", np.arange(3), step=1)
    local.copy(backup := new("backup"))
    (other := new("other")).save("run", np.arange(4), step=1)
    pack_file(tmp_path / "local", chunk_at(local, "run", "")).unlink()
    assert not local.verify(repair_from=other).ok
    assert local.verify(repair_from=backup).repaired == ("run@1",)
    assert local.load("run").tolist() == [0, 1, 2]


def test_restoring_from_an_older_backup_leaves_the_tags_and_labels_of_today(vault, new):
    vault.save("run", "kept", step=1, metrics={"mmlu": 0.1})
    vault.save("run", "lost", step=2, tags=["prod", "paper"])
    vault.copy(backup := new("backup"))
    vault.label("run@1", metrics={"mmlu": 0.3})
    vault.save("run", "today's", step=3, tags=["prod"])
    vault.delete("run@2", force=True)
    for refs in (["run@2"], None):
        backup.copy(vault, refs)
        assert tags(vault) == {1: (), 2: ("paper",), 3: ("prod",)}
    assert vault.checkpoints("run")[0].metrics == {"mmlu": 0.3}
    vault.tag("run@2", "prod")
    vault.copy(backup)
    assert tags(backup) == tags(vault)


def test_a_repair_and_a_copy_of_labels_remove_no_checkpoint(local, new, tmp_path):
    for step in (1, 2):
        local.save("run", noise(step), step=step)
    local.copy(backup := new("backup"))
    local.delete("run@1")
    local.set_retention("run", keep_last=1)
    local.undelete("run@1")
    flip_a_bit(local, tmp_path / "local", "run@1", "")
    assert local.verify(repair_from=backup).repaired == ("run@1",)
    backup.label("run@2", metrics={"mmlu": 0.3})
    backup.copy(local, ["run@2"])
    assert (local.load("run@1") == noise(1)).all()
