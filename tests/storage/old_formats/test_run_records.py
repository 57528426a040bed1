"""Parents, the trash, settings and tags as format 2 stored them."""

import shutil
from pathlib import Path

import pytest

import treevault
from treevault_storage.clock import DAY
from treevault_storage.runs import trash

FIXTURE = Path(__file__).with_name("runs_of_format2")


def write(folder):
    """Make the fixture, with the release that wrote format 2."""
    with treevault.open(folder) as vault:
        vault.save("base", "first", step=5, meta={"lr": 0.1})
        vault.save("base", "six", step=6, meta={"seed": 1}, tags=["prod"])
        vault.fork("base@5", "child"), vault.fork("base@6", "kid"), vault.save("child", 7)
        vault.add_files("base@6", {"a": b"1"})
        vault.save("base", "stranger", step=5, overwrite=True, meta={"lr": 0.2})
        vault.set_retention("gone", keep_last=4)
        vault.save("gone", 0, tags=["paper"], meta={"x": 1}), vault.save("gone", "last")
        vault.fork("gone@1", "orphan")
        vault.store.acting(actor="ana").delete_run("gone", force=True)
        vault.rename("base", "renamed")
        vault.store.change_settings(lambda settings: settings.put("token/ci", {"role": "save"}))
        treevault.Vault(vault.store.acting(actor="ci")).tag("renamed@6", "best-model")


@pytest.fixture
def old(tmp_path, monkeypatch):
    monkeypatch.setattr(trash, "KEPT_FOR", 100 * 365 * DAY)  # The fixture's deletions age.
    with treevault.open(shutil.copytree(FIXTURE, tmp_path / "copy")) as vault:
        yield vault


def parent_of(vault, run):
    return vault.load(vault.checkpoints(run)[0].parent)


def test_each_parent_is_the_checkpoint_that_was_forked(old):
    assert parent_of(old, "kid") == "six"
    for run in ("child", "orphan"):
        with pytest.raises(treevault.NotFound):
            parent_of(old, run)
    old.undelete("renamed@5"), old.undelete("gone")
    assert (parent_of(old, "child"), parent_of(old, "orphan")) == ("first", "last")


def test_the_trash_and_the_settings_come_whole(old):
    listed = [(each.run, each.cause, each.actor, len(each.checkpoints)) for each in old.trash()]
    assert listed == [("renamed", "overwrite", None, 1), ("gone", "delete_run", "ana", 2)]
    assert old.run("renamed").meta == {"lr": 0.2, "seed": 1}
    old.undelete("gone"), old.gc()
    run = old.run("gone")
    assert (run.meta, run.retention.keep_last, old.load("gone@paper")) == ({"x": 1}, 4, 0)
    assert old.verify().ok


def test_a_save_token_goes_on_moving_the_tag_that_it_set(old):
    job = treevault.Vault(old.store.acting(actor="ci", may_remove=False))
    job.save("renamed", 7, tags=["best-model"])
    with pytest.raises(treevault.Forbidden):
        job.tag("renamed", "prod")
