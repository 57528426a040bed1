"""One suite for a vault on a directory and on a URL."""

import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import treevault
from tests.corpus.compare import differences
from tests.damage import bytes_under, flip_a_bit


def weights(seed=0, rows=1200):
    random = np.random.default_rng(seed)
    return {
        "big": random.random((rows, 1000), np.float32),
        "a": random.random(9),
        "b": random.random(9),
    }


@pytest.fixture
def root(vault, tmp_path):
    vault.store.create()
    return next(path for path in (tmp_path / "vault", tmp_path / "served") if path.exists())


def test_a_run_from_its_first_start_to_its_last_checkpoint(vault):
    with pytest.raises(treevault.NotFound):
        vault.load("gpt2")
    assert vault.checkpoints("gpt2") == vault.runs() == []

    loss = torch.tensor(2.5, requires_grad=True)
    saved = vault.save(
        "gpt2",
        {"w": np.ones(4)},
        step=np.int64(10),
        metrics={"loss": loss},
        meta={"git": "3f2a"},
        tags=["warm"],
    )
    assert (saved.ref, saved.nbytes, saved.new_bytes) == ("gpt2@10", 32, 32)
    assert (saved.metrics, saved.meta, saved.tags) == ({"loss": 2.5}, {"git": "3f2a"}, ("warm",))
    assert vault.save("gpt2", "next").step == 11
    vault.save("gpt2", "rolled back", step=5)
    assert vault.load("gpt2") == "rolled back"
    assert [checkpoint.step for checkpoint in vault.checkpoints("gpt2")] == [5, 10, 11]
    assert [run.name for run in vault.runs()] == ["gpt2"]
    assert str(vault.inspect("gpt2@warm").leaves["['w']"]) == "float64[4]"

    vault.tag("gpt2@11", "warm")
    with pytest.raises(treevault.Conflict):
        vault.delete("gpt2@11")
    vault.untag("gpt2", "warm")
    vault.delete("gpt2@11")
    assert [c.step for c in vault.set_retention("gpt2", keep_last=1)] == []
    assert vault.retention("gpt2").keep_last == 1
    assert vault.verify().ok


def test_a_step_is_saved_again_only_with_the_same_content(vault):
    first = vault.save("run", weights(), step=1)
    assert vault.save("run", weights(), step=1).id == first.id
    with pytest.raises(treevault.Conflict):
        vault.save("run", weights(1), step=1)
    vault.save("run", weights(1), step=1, overwrite=True)
    assert differences(weights(1), vault.load("run@1")) == []


def test_an_unchanged_tree_adds_under_one_percent(vault, root):
    first = vault.save("run", weights())
    before = bytes_under(root)
    assert vault.save("another run", weights()).new_bytes == 0
    assert bytes_under(root) - before < first.nbytes / 100


def test_a_flipped_bit_names_its_leaf_and_spares_the_rest(vault, root):
    vault.save("run", weights())
    flip_a_bit(vault, root, "run", "['big']", chunk=1)
    flip_a_bit(vault, root, "run", "['a']")
    with pytest.raises(treevault.Damaged, match=r"2 places:\n  \['big'\].*\n  \['a'\]"):
        vault.load("run")
    with pytest.raises(treevault.Damaged, match="partly written"):
        vault.load("run", into=weights(1))
    assert differences(weights()["b"], vault.load("run", path="['b']")) == []
    vault.save("run", weights())
    assert differences(weights(), vault.load("run@0")) == []


def test_a_mistyped_path_is_not_mistaken_for_a_first_start(vault):
    vault.save("run", {"model": {"w": 1}})
    assert vault.load("run", path='["model"]') == {"w": 1}
    with pytest.raises(treevault.PathNotFound, match="did you mean") as error:
        vault.load("run", path="['modle']")
    assert not isinstance(error.value, treevault.NotFound)


def test_copy_sends_only_what_is_missing_and_keeps_the_latest(vault, local):
    local.save("run", weights(), step=9, tags=["prod"], metrics={"loss": 1.0}, meta={"a": [1]})
    local.save("run", weights() | {"a": np.ones(2)}, step=3)
    first, second = local.copy(vault)
    assert (first.step, first.tags, first.metrics, first.meta) == (
        9,
        ("prod",),
        {"loss": 1.0},
        {"a": [1]},
    )
    assert second.new_bytes < 1000 < first.new_bytes
    assert differences(local.load("run"), vault.load("run")) == []
    assert [c.id for c in local.copy(vault)] == [first.id, second.id]
    local.delete("run@3")
    assert [c.ref for c in vault.copy(local, ["run@3"])] == ["run@3"]
    assert local.verify().ok


def test_a_damaged_checkpoint_is_not_copied(local, tmp_path):
    local.save("run", weights())
    flip_a_bit(local, tmp_path / "local", "run", "['big']")
    with treevault.open(tmp_path / "backup") as backup:
        with pytest.raises(treevault.Damaged, match="big"):
            local.copy(backup)
        assert backup.runs() == []


def test_compressed_and_plain_saves_share_chunks(local, tmp_path):
    with treevault.open(tmp_path / "local", compress=True) as compressing:
        saved = compressing.save("run", weights())
    assert bytes_under(tmp_path / "local" / "packs") < 0.9 * saved.nbytes
    assert local.save("run", weights()).new_bytes == 0
    assert differences(weights(), local.load("run")) == []


def test_every_fault_is_named_and_nothing_is_stored(local, tmp_path):
    @dataclass
    class Holder:
        model: object

    tree = {"w": weights(), "a": [object()], "b": {"f": print}, "c": Holder(torch.nn.ReLU())}
    with pytest.raises(treevault.Unsupported) as refusal:
        local.save("run", tree)
    assert [line.split()[0] for line in str(refusal.value).splitlines()[1:]] == [
        "['a'][0]",
        "['b']['f']",
        "['c'].model",
    ]
    assert bytes_under(tmp_path / "local" / "packs") == 0


def test_a_tree_past_a_limit_is_refused(local):
    deep = [0]
    for _ in range(64):
        deep = [deep]
    wide = [[0] * 2_000_001]
    for tree in (deep, wide):
        with pytest.raises(treevault.TooLarge):
            local.save("run", tree)


@pytest.mark.parametrize(
    "labels",
    [
        {"step": -1},
        {"step": 1.5},
        {"step": True},
        {"metrics": {"loss": "1"}},
        {"metrics": {"loss": np.ones(2)}},
        {"meta": {"a": object()}},
        {"meta": [1]},
        {"tags": ["latest"]},
        {"tags": ["12"]},
    ],
)
def test_bad_labels_are_refused(local, labels):
    with pytest.raises(treevault.InvalidInput):
        local.save("run", {}, **labels)


def test_import_loads_no_heavy_library():
    heavy = {"fastapi", "torch", "jax", "pydantic", "optree", "rich"}
    code = "import sys, treevault; print(*sys.modules)"
    assert heavy.isdisjoint(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )


def test_a_mistyped_metric_removes_nothing(vault):
    for loss in (1, 3, 2):
        vault.save("run", loss, metrics={"loss": loss})
    with pytest.raises(treevault.InvalidInput, match="did you mean 'loss'"):
        vault.set_retention("run", keep_best=1, metric="los", mode="min")
    assert len(vault.checkpoints("run")) == 3 and vault.retention("run").metric is None


def test_an_empty_list_of_refs_copies_nothing(vault, local):
    local.save("run", 1)
    assert local.copy(vault, []) == vault.runs() == []
