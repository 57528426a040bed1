"""A name can come to mean another checkpoint or run. An id cannot."""

import numpy as np
import pytest

import treevault
from tests.damage import chunk_at, pack_file
from treevault import Conflict, Damaged, InvalidInput, NotFound


def train(vault, run="gpt2", at=(1, 2, 3)):
    return [vault.save(run, f"{run} {step}", step=step, overwrite=True) for step in at]


def test_a_checkpoint_means_its_own_save_and_no_later_one_at_its_step(vault):
    seen = train(vault)[1]
    vault.add_files(seen, {"notes": b"x"})
    assert vault.load(seen) == vault.load(seen.pinned) == "gpt2 2"
    vault.save("gpt2", "other", step=2, overwrite=True)
    before = vault.history()
    with pytest.raises(NotFound, match="another checkpoint by now"):
        vault.load(seen)
    for call in (
        lambda: vault.delete(seen),
        lambda: vault.delete(["gpt2@1", seen], trash=False),
        lambda: vault.rollback(seen),
        lambda: vault.label(seen, meta={"a": 1}),
        lambda: vault.tag(seen, "prod"),
        lambda: vault.fork(seen, "new"),
    ):
        with pytest.raises(Conflict, match="another checkpoint by now"):
            call()
    with pytest.raises(Conflict, match="no longer the checkpoint that was to be replaced"):
        vault.save("gpt2", "third", step=2, overwrite=seen)
    assert vault.history() == before
    vault.save("gpt2", "third", step=2, overwrite=vault.checkpoints("gpt2")[1])
    vault.undelete(seen, force=True)
    assert vault.load("gpt2@2") == "gpt2 2"


def test_a_call_removes_the_list_that_was_seen_or_nothing(vault):
    seen, run = train(vault), vault.run("gpt2")
    planned = vault.set_retention("gpt2", keep_last=1, dry_run=True)
    vault.tag(train(vault, at=[4])[0], "prod")
    for call in (
        lambda: vault.set_retention("gpt2", keep_last=1, expect=planned),
        lambda: vault.rollback("gpt2@1", force=True, expect=seen[1:]),
        lambda: vault.delete_run("gpt2", force=True, expect=seen),
        lambda: vault.untag("gpt2", "prod", expect=3),
    ):
        with pytest.raises(Conflict, match="expected"):
            call()
    with pytest.raises(InvalidInput, match="list of Checkpoints"):
        vault.delete_run("gpt2", expect=["gpt2@1"])
    assert vault.trash() == [] and not vault.retention("gpt2").has_rules
    assert vault.set_retention(run, keep_last=1, expect=reversed(seen)) == seen


def test_a_run_means_itself_and_not_the_next_run_of_its_name(vault):
    train(vault)
    seen = vault.run("gpt2")
    vault.rename(seen, "middle"), vault.rename("middle", "base")
    assert (vault.run("gpt2").name, vault.run("gpt2").id) == ("base", seen.id)
    with pytest.raises(NotFound, match="renamed to 'base'"):
        vault.load("gpt2")
    train(vault)
    for call in (
        lambda: vault.delete_run(seen),
        lambda: vault.rename(seen, "other"),
        lambda: vault.set_retention(seen, keep_last=1),
    ):
        with pytest.raises(Conflict, match="another run by now"):
            call()
    vault.delete_run("base"), train(vault, "base")
    with pytest.raises(NotFound):
        vault.run("middle")


@pytest.mark.parametrize("how", ["overwrite", "delete", "delete_run", "rename"])
@pytest.mark.parametrize("copied", [False, True])
def test_a_parent_that_is_gone_never_loads_another_checkpoint(local, tmp_path, how, copied):
    train(local, "base", [5]), local.fork("base@5", "child"), train(local, "child", [6])
    local.add_files("base@5", {"README.md": b""})
    assert local.checkpoints("child")[0].parent == "base@5"
    if how in ("delete", "rename"):
        local.delete("base@5")
    if how == "delete_run":
        local.delete_run("base")
    local.save("stranger" if how == "rename" else "base", "stranger", step=5, overwrite=True)
    if how == "rename":
        local.rename("stranger", "base")
    with treevault.open(tmp_path / "backup") as backup:
        local.copy(backup)
        first, second = (backup if copied else local).checkpoints("child")
        for ref in (first.parent, second.descent[0]):
            with pytest.raises(NotFound):
                (backup if copied else local).load(ref)
    local.undelete("base@5", force=True)
    assert local.load(local.checkpoints("child")[0].parent) == "base 5"


def test_a_deleted_run_joins_the_job_that_went_on_saving(vault):
    vault.set_retention("gpt2", keep_last=3)
    vault.save("gpt2", 0, step=0, meta={"lr": 0.1}, tags=["prod"])
    train(vault), vault.fork("gpt2@2", "child"), vault.delete_run("gpt2", force=True)
    train(vault, at=(4, 5, 6, 7))
    assert [found.step for found in vault.undelete("gpt2")] == [0, 1, 2, 3]
    run = vault.run("gpt2")
    assert (run.checkpoints, run.latest_step, run.meta) == (8, 7, {"lr": 0.1})
    assert (run.retention.keep_last, vault.load("gpt2@prod")) == (3, 0)
    vault.rename("gpt2", "base")
    assert vault.checkpoints("child")[0].parent == "base@2"
    train(vault, "base", [8])  # The policy that came back removes nothing for good.
    assert [found.step for found in vault.trash()[0].checkpoints] == [1, 2, 3, 4, 5]


def test_a_deleted_run_whose_steps_are_taken_comes_back_under_another_name(vault):
    train(vault), vault.fork("gpt2@2", "child")
    vault.delete("gpt2@1"), vault.delete_run("gpt2")
    vault.save("gpt2", "new", step=3)
    with pytest.raises(Conflict, match="pass a name"):
        vault.undelete("gpt2", force=True)
    with pytest.raises(Conflict, match="already a run"):
        vault.undelete("gpt2", name="child")
    vault.undelete("gpt2", name="first"), vault.undelete("first@1")
    assert [vault.load(found) for found in vault.checkpoints("first")] == [
        f"gpt2 {step}" for step in (1, 2, 3)
    ]
    assert (vault.load("gpt2"), vault.checkpoints("child")[0].parent) == ("new", "first@2")
    assert vault.trash() == [] and vault.verify().ok


def test_a_deletion_comes_back_by_its_id_though_a_later_one_has_its_step(vault):
    train(vault), vault.delete("gpt2@3")
    vault.save("gpt2", "later", step=3), vault.delete("gpt2@3")
    first, _ = vault.trash()
    vault.undelete(first)
    assert vault.load("gpt2") == "gpt2 3"
    with pytest.raises(NotFound):
        vault.undelete(first)


def test_a_checkpoint_that_has_lost_a_pack_is_not_forked(local, tmp_path):
    local.save("r", {"w": np.random.default_rng(0).random(50_000)})
    pack_file(tmp_path / "local", chunk_at(local, "r", "['w']")).unlink()
    with pytest.raises(Damaged, match="r@0 has lost stored bytes"):
        local.fork("r@0", "new")
    assert local.checkpoints("new") == []


def test_a_checkpoint_that_has_lost_a_pack_displaces_no_sound_one(local, tmp_path):
    local.save("r", {"w": np.random.default_rng(0).random(50_000)}), local.save("r", "later")
    pack_file(tmp_path / "local", chunk_at(local, "r@0", "['w']")).unlink()
    with pytest.raises(Damaged, match="no job could resume from it"):
        local.rollback("r@0")
    local.save("r", "again", step=0, overwrite=True)
    with pytest.raises(Damaged, match="r@0 in the trash has lost stored bytes"):
        local.undelete("r@0", force=True)
    assert [local.load(f"r@{step}") for step in (0, 1)] == ["again", "later"]
    assert local.undelete("r@0", name="rest")[0].ref == "rest@0"
