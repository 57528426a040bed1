"""Thinning, and forks of a subtree."""

from collections import OrderedDict, namedtuple

import jax
import numpy as np
import pytest

import treevault
from treevault import Conflict, InvalidInput, PathNotFound, StorageFull, TreeMismatch

SIZE = 80_000
State = namedtuple("State", "params opt")


def tree(step):
    w, m, v = np.random.default_rng(step).random((3, SIZE // 8))
    return {"model": {"w": w}, "opt": {"m": m, "v": v}, "step": step}


def train(vault, steps, run="r"):
    return [vault.save(run, tree(n), step=n, metrics={"loss": n}, files={"a": b"a"}) for n in steps]


def whole(vault, run="r"):
    return [found.step for found in vault.checkpoints(run) if not found.thinned]


def test_older_checkpoints_lose_the_subtree_and_keep_all_else(vault):
    vault.set_retention("r", thin={"opt": 2})
    saved = train(vault, range(2))
    vault.tag("r@1", "paper"), vault.fork("r@0", "child")
    saved += train(vault, range(2, 6))
    assert whole(vault) == [1, 4, 5] and vault.trash() == []
    thinned = vault.checkpoints("r")[2]
    assert (thinned.thinned, thinned.nbytes) == (("['opt']",), SIZE)
    for name in ("pinned", "metrics", "created", "sequence"):
        assert getattr(thinned, name) == getattr(saved[2], name)
    np.testing.assert_equal(vault.load(saved[2]), {"model": tree(2)["model"], "step": 2})
    np.testing.assert_equal(vault.load("child"), tree(0))
    assert (vault.checkpoints("child")[0].parent, dict(vault.files("r@2"))) == ("r@0", {"a": b"a"})
    assert [event.step for event in vault.history(kind="thinned")] == [0, 2, 3]
    vault.gc()
    assert vault.store.summary().stored_bytes < 14.5 * SIZE and vault.verify().ok


def test_a_resume_from_a_thinned_checkpoint_says_why_it_fails(local):
    local.set_retention("r", thin={"['opt']": 1})
    train(local, range(2))
    with pytest.raises(TreeMismatch, match=r"retention has thinned r@0 of \['opt'\]"):
        local.load("r@0", into=tree(9))
    with pytest.raises(PathNotFound, match="retention has thinned"):
        local.load("r@0", path="['opt']")


def test_what_a_change_of_policy_thins_is_one_deletion_that_saves_do_not_push_out(vault):
    before = train(vault, range(6))
    planned = vault.set_retention("r", thin={"opt": 2}, dry_run=True)
    assert (planned, planned[0].warnings, len(whole(vault))) == (before[:4], ("thinned of opt",), 6)
    vault.set_retention("r", thin={("opt",): 2}, expect=planned)
    with pytest.raises(Conflict, match=r"has thinned r@1 .* pass force"):
        vault.rollback("r@1")
    assert whole(vault) == [4, 5]
    for step in range(6, 12):
        vault.tag(train(vault, [step])[0], "serving")
    assert [len(each.checkpoints) for each in vault.trash()] == [4, 1, 1, 1]
    assert vault.history(kind="thinned")[0].steps == [0, 1, 2, 3]
    vault.set_retention("r", thin=None)
    assert vault.undelete(vault.trash()[0]) == before[:4]
    np.testing.assert_equal(vault.load("r@2"), tree(2))


def test_thinning_that_fails_is_a_warning_and_is_made_up_for_through_the_trash(local, monkeypatch):
    def refuse(*_):
        raise StorageFull("No space left on device")

    train(local, range(3))
    with monkeypatch.context() as patch:
        patch.setattr(local.store, "_commit", refuse)
        with pytest.raises(StorageFull):
            local.set_retention("r", thin={"opt": 1})
        with pytest.warns(UserWarning, match="at its next save: No space"):
            train(local, [3])
    train(local, [4])
    assert whole(local) == [4]
    assert [found.step for found in local.trash()[0].checkpoints] == [0, 1]


def test_a_path_that_names_nothing_is_refused_or_warned_of(vault):
    for wrong in ({"": 1}, {"opt": 0}, ["opt"], {"opt": None}):
        with pytest.raises(InvalidInput, match="thin"):
            vault.set_retention("r", thin=wrong)
    vault.set_retention("r", thin={"['optim']": 1})
    with pytest.warns(UserWarning, match=r"no checkpoint has \['optim'\]"):
        train(vault, [0, 1])
    with pytest.raises(PathNotFound, match="did you mean"):
        vault.set_retention("r", thin={"['optm']": 1})
    assert whole(vault) == [0, 1] and vault.verify().ok


@pytest.mark.parametrize("instead", [{}, {"opt": None}, {"opt": {}}])
def test_saves_without_the_subtree_do_not_count_toward_those_that_keep_it(vault, instead):
    vault.set_retention("r", thin={"opt": 2})
    train(vault, range(3))
    for step in (3, 4):
        assert not vault.save("r", {"model": tree(step)["model"], **instead}).warnings
    assert whole(vault) == [1, 2, 3, 4]
    train(vault, [5])
    assert whole(vault) == [2, 3, 4, 5]


def test_each_path_has_its_own_count_beside_the_other_rules(local):
    local.set_retention("r", keep_last=3, keep_every=2, thin={"opt.v": 1, "opt": 2})
    train(local, range(8))
    assert {found.step: found.thinned[-1:] for found in local.checkpoints("r")} == {
        **dict.fromkeys([0, 2, 4, 5], ("['opt']",)),
        6: ("['opt']['v']",),
        7: (),
    }


def test_a_save_to_a_long_thinned_run_looks_only_at_its_end(local):
    local.set_retention("r", thin={"opt": 2})
    train(local, range(10))
    assert local.store._of_run("r", lambda run: run.contenders) == [7, 8, 9]


def test_containers_keep_their_shape_and_ties_and_shards_survive(local):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
    split = jax.device_put(np.arange(64.0), jax.sharding.NamedSharding(mesh, jax.P("x")))
    tied = np.arange(3)
    saved = [State(split, [tied]), OrderedDict(gone=1, kept=tied), tied]
    local.set_retention("r", thin={"[0].opt": 1, "[1]['gone']": 1})
    local.save("r", saved), local.save("r", saved)
    state, ordered, last = local.load("r@0", like=[State(split, None), {"kept": tied}, tied])
    assert (state.params.tolist(), state.opt) == (split.tolist(), None)
    with pytest.raises(TreeMismatch, match="retention has thinned"):
        local.load("r@0", path="[0]", like=saved[0])
    assert list(ordered) == ["kept"] and ordered["kept"] is last


def test_the_none_that_thinning_leaves_is_not_taken_for_a_saved_one(vault, tmp_path):
    vault.set_retention("r", thin={"state.1": 1})
    for step in range(2):
        vault.save("r", {"state": (tree(step)["model"], tree(step)["opt"])})
    for call in (
        lambda: vault.load("r@0", path="state.1"),
        lambda: vault.export("r@0", tmp_path / "out.json", path="state.1"),
        lambda: vault.export("r@0", tmp_path / "out.pt", path="state.1"),
        lambda: vault.fork("r@0", "part", path="state.1"),
    ):
        with pytest.raises(PathNotFound, match="retention has thinned"):
            call()
    assert vault.fork("r@0", "part", path="state").thinned == ("[1]",)


def test_an_archive_stays_whole_and_a_mirror_follows(local, tmp_path):
    with treevault.open(tmp_path / "a") as archive, treevault.open(tmp_path / "m") as mirror:
        local.set_retention("r", thin={"opt": 1})
        for step in range(3):
            train(local, [step])
            local.copy(archive), local.copy(mirror, mirror=True)
        assert (whole(archive), whole(mirror)) == ([0, 1, 2], [2])
        assert [c.id for c in mirror.checkpoints("r")] == [c.id for c in local.checkpoints("r")]


def test_a_fork_of_a_subtree_stores_no_array(vault):
    (saved,) = train(vault, [7])
    before = vault.store.summary().stored_bytes
    forked = vault.fork(saved, "weights", path="model")
    assert (forked.ref, forked.parent, forked.nbytes) == ("weights@7", "r@7", SIZE)
    assert (
        forked.metrics == saved.metrics and vault.store.summary().stored_bytes < before + SIZE / 4
    )
    with pytest.raises(Conflict, match="already a run"):
        vault.fork(saved, "weights", path="opt")
    with pytest.raises(PathNotFound):
        vault.fork(saved, "other", path="modle")
    vault.delete_run("r"), vault.gc()
    np.testing.assert_equal(vault.load("weights"), tree(7)["model"])
    assert dict(vault.files("weights")) == {"a": b"a"}
    assert vault.store.summary().stored_bytes < 1.5 * SIZE
