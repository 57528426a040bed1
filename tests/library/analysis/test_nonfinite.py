import math
from decimal import Decimal

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import treevault
from treevault.analysis import Onset, nonfinite
from treevault.transfer.sources import source_of
from treevault.transfer.writer import Writer
from treevault_schemas.manifest.content import Content
from treevault_schemas.runs.checkpoints import Commit
from treevault_schemas.tree.arrays import Form

INF, NAN = math.inf, math.nan


def first(vault, *trees, **options):
    """The step and the paths."""
    run = f"run{len(vault.runs())}"
    for tree in trees:
        vault.save(run, tree)
    found = vault.first_nonfinite(run, **options)
    return found and (found.step, [leaf.path for leaf in found.leaves])


def test_it_names_the_step_and_the_leaves(vault):
    for step, value in [(10, 1), (30, INF), (20, NAN)]:
        bad = np.array([value, 2], ml_dtypes.bfloat16)
        vault.save("r", {"good": np.ones(2), "bad": bad, "loss": value * 1.0}, step=step)
    found = vault.first_nonfinite("r")
    assert (found.ref, found.step, found.previous_step) == ("r@20", 20, 10)
    leaves = [(leaf.path, leaf.nan, leaf.max) for leaf in found.leaves]
    assert leaves == [("['bad']", 1, 2), ("['loss']", 1, None)]
    assert first(vault, [np.ones(2), "nan"]) is None
    assert first(vault, [INF], strict=True) == (0, ["[0]"])
    with pytest.raises(treevault.NotFound):
        vault.first_nonfinite("absent")


def test_a_nan_that_went_away_again_is_found(local):
    trees = [[np.array([NAN if step == 1 else step], np.complex64)] for step in range(8)]
    assert first(local, *trees) == (1, ["[0]"])


def test_placeholders_and_masks_from_the_start_do_not_count(local):
    mask = np.triu(np.full((3, 3), -INF), 1)
    start = {"best": INF, "low": np.array(INF), "mask": mask, "w": np.ones(2)}
    assert first(local, start, start, start | {"best": 1.0}) is None
    assert first(local, {"best": INF, "mask": mask}) is None
    assert first(local, start, start, start | {"w": np.array([1, INF])}) == (2, ["['w']"])


@pytest.mark.parametrize("weight", [[1, INF], INF])
def test_a_frozen_infinity_counts_unless_the_search_starts_after_it(local, weight):
    trees = [{"frozen": np.array(weight), "w": np.array([w])} for w in (1, 2, NAN)]
    assert first(local, *trees) == (0, ["['frozen']"])
    assert first(local, *trees, after=0) == (2, ["['w']"])


def test_safetensors_beside_the_tree_are_searched(vault):
    for value in (1, INF):
        tensors = {"mask": np.array([0, -INF]), "w": np.array([value, 0], np.float16)}
        files = {"dense/a.safetensors": safetensors.numpy.save(tensors), "b.safetensors": b"link"}
        vault.save("r", np.ones(1), files=files)
    found = vault.first_nonfinite("r")
    assert (found.step, [(leaf.path, leaf.inf) for leaf in found.leaves]) == (
        1,
        [("dense/a.safetensors: w", 1)],
    )
    vault.save("cut", np.ones(1), files={"a.safetensors": bytes(2000)})
    with pytest.raises(treevault.Unsupported, match=r"cannot search a\.safetensors"):
        vault.first_nonfinite("cut")


def test_an_excused_leaf_counts_once_it_gets_worse(local):
    assert first(local, [INF], [1.0], [INF]) == (2, ["[0]"])
    assert first(local, [INF], [NAN]) == (1, ["[0]"])
    assert first(local, [np.array([0, -INF])], [np.array([-INF, -INF])]) == (1, ["[0]"])


def test_a_run_that_has_diverged_by_its_first_checkpoint_is_found(local):
    assert first(local, [np.array([0, INF])]) == (0, ["[0]"])
    assert first(local, [np.array([1, -INF])], [np.array([2, -INF])]) == (0, ["[0]"])
    assert first(local, [np.array([NAN])], [np.array([NAN])]) == (0, ["[0]"])


@pytest.mark.parametrize("remembered", [0, 1000])
def test_bytes_that_were_seen_are_not_read_again(local, reads, monkeypatch, remembered):
    monkeypatch.setattr(nonfinite, "_REMEMBERED", remembered)
    frozen, integers = np.arange(10_000.0), np.arange(20_000)
    trees = [[frozen, integers, np.full(9000, float(step))] for step in range(3)]
    assert first(local, *trees) is None
    assert sorted(span.size for span in reads) == [72_000] * 3 + [80_000]


def test_the_same_bytes_in_another_dtype_are_looked_at(local):
    halves = np.array([NAN, 1], np.float16)
    assert first(local, [halves.view(np.float32)], [halves]) == (1, ["[0]"])


def test_a_metric_that_is_not_finite_counts(vault):
    for step, loss in enumerate([2.0, NAN, 1.0]):
        vault.save("r", np.ones(2), metrics={"loss": loss, "$lr": INF if step == 1 else 1})
    found = vault.first_nonfinite("r")
    assert (found.step, found.previous_step, found.leaves) == (1, 0, ())
    assert repr(found.metrics) == "{'loss': nan, '$lr': inf}"


@pytest.mark.parametrize(
    ("losses", "step"),
    [([INF, INF, 1], None), ([INF, 1, INF], 2), ([INF, NAN], 1), ([INF, INF], 0), ([NAN, 1], 0)],
)
def test_a_metric_may_start_as_a_placeholder_if_it_turns_finite(local, losses, step):
    for loss in losses:
        local.save("r", 0, metrics={"loss": loss})
    found = local.first_nonfinite("r")
    assert (found and found.step) == step
    assert local.first_nonfinite("r", strict=True).step == 0


def test_a_run_that_is_renamed_during_the_search_gets_no_all_clear(local, monkeypatch):
    local.save("r", np.array([NAN]))
    checkpoints = local.store.checkpoints

    def list_and_rename(*arguments):
        page = checkpoints(*arguments)
        local.rename("r", "other")
        return page

    monkeypatch.setattr(local.store, "checkpoints", list_and_rename)
    with pytest.raises(treevault.NotFound):
        local.first_nonfinite("r")


def test_a_bad_metric_hides_no_later_leaf_and_the_search_can_go_on(vault):
    steps = [(1, 1, 1), (INF, 1, 1), (1, 1, 1), (1, INF, 1), (1, NAN, NAN), (1, 1, 1)]
    for norm, loss, w in steps:
        tree = {"w": np.array([w, 0.0]), "best": INF}
        vault.save("r", tree, metrics={"grad_norm": norm, "loss": loss})
    found = vault.first_nonfinite("r")
    assert (found.step, found.first_metric.step, found.metrics) == (1, 1, {"grad_norm": INF})
    assert (found.first_leaf, found.leaves[0].path) == (Onset("r@4", 4, 3), "['w']")
    found = vault.first_nonfinite("r", after=1)
    assert (found.step, found.metrics, found.first_leaf.step) == (3, {"loss": INF}, 4)
    assert vault.first_nonfinite("r", after=0).step == 1
    assert vault.first_nonfinite("r", after=4) is None
    assert vault.first_nonfinite("r", path="['best']").first_leaf is None


def test_an_infinity_from_before_the_start_of_the_search_still_counts(local):
    trees = [[np.array([1, value])] for value in (1.0, INF, INF)]
    assert first(local, *trees, after=1) == (2, ["[0]"])


def test_no_leaf_is_passed_over(local):
    records = np.array([(1, ([0, NAN],))], [("n", "i4"), ("inner", [("x", "f4", 2)])])
    assert first(local, [records, Decimal("NaN"), {1.0, NAN}]) == (0, ["[0]", "[1]", "[2]"])
    raw = {"w": np.array([NAN], ml_dtypes.bfloat16).view("V2"), "v": np.ones(1)}
    with pytest.raises(treevault.Unsupported, match=r"\['w'\]"):
        first(local, raw)
    assert first(local, raw, path="['v']") is None


def test_a_buffer_of_another_rank_is_searched(local):
    with Writer(local.store, run="r") as writer:
        ranks = [writer.array(Form("float64", (1,)), source_of(np.array([x]))) for x in (1.0, NAN)]
        writer.commit(Commit("r"), Content(ranks[0], by_rank={ranks[0]: ranks}))
    assert local.first_nonfinite("r").leaves[0].nan == 1
