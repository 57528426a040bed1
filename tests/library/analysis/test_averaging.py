import math
import sys
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.library.analysis.exact import FLOATS, arrays, python_values, save_sharded, shapes
from treevault import Zero
from treevault_schemas.errors import Conflict, InvalidInput, TreeMismatch

BIG = sys.float_info.max


def mean_of(vault, *trees):
    return vault.load(vault.average([vault.save("r", tree).ref for tree in trees], "mean").ref)


@pytest.mark.parametrize("dtype", FLOATS)
@settings(max_examples=5)
@given(data=st.data())
def test_the_mean_is_the_exact_one_rounded(local, tiny_batches, dtype, data):
    sizes = [data.draw(shapes) for _ in range(5)]
    trees = [[data.draw(arrays(dtype, shape)) for shape in sizes] for _ in range(3)]
    for mean, *terms in zip(mean_of(local, *trees), *trees, strict=True):
        assert (mean.dtype, mean.shape) == (terms[0].dtype, terms[0].shape)
        for got, *values in zip(*map(python_values, (mean, *terms)), strict=True):
            if not all(map(math.isfinite, values)):
                assert repr(got) == repr(sum(v for v in values if not math.isfinite(v)))
                continue
            exact = float(mean.dtype.type(float(sum(map(Fraction, values)) / 3)))
            assert got == pytest.approx(exact, rel=3e-16, abs=0)


def test_floats_are_averaged_and_the_rest_comes_from_the_last(vault):
    def state(n):
        tied = np.full((2, 3), n, np.float32, order="F")
        rest = {"lr": n / 10, "np_lr": np.float64(n), "seen": np.arange(n), "log": [0.5] * n}
        return {"a": tied, "b": tied, "z": np.array([n * 1j]), "moment": Zero(2, "f4"), **rest}

    refs = [vault.save("r", state(n)).ref for n in (1, 2, 6)]
    saved = vault.average(refs, "soup", step=7, tags=["t"], metrics={"m": math.inf}, meta={1: 2})
    assert (saved.ref, saved.tags, saved.meta) == ("soup@7", ("t",), {1: 2})
    assert saved.metrics == {"m": math.inf}
    mean = vault.load("soup")
    assert mean["a"] is mean["b"] and mean["a"].flags.f_contiguous and (mean["a"] == 3).all()
    assert (mean["z"], mean["moment"]) == ([3j], Zero(2, "f4"))
    assert (mean["lr"], mean["np_lr"], len(mean["seen"]), mean["log"]) == (0.6, 6, 6, [0.5] * 6)
    with pytest.raises(Conflict):
        vault.average(refs[:2], "soup", step=7)
    with pytest.raises(InvalidInput, match="not 0"):
        vault.average([], "soup")


def test_the_sum_has_more_precision_and_range_than_the_dtype(local):
    halves = [np.array([value], ml_dtypes.bfloat16) for value in (256, 1, 1, 1, 1)]
    assert mean_of(local, *halves) == 52
    assert mean_of(local, *(np.array([value]) for value in (1e30, 3.0, -1e30))) == 1
    mean = mean_of(local, np.array([BIG, 5e-324, -0.0, 1]), np.array([BIG, 5e-324, -0.0, 2]))
    assert mean.tobytes() == np.array([BIG, 5e-324, -0.0, 1.5]).tobytes()


def test_a_zero_beside_arrays_counts_as_zeros(local):
    zero, array = Zero(2, "f4"), np.full(2, 3, np.float32)
    assert np.array_equal(mean_of(local, [zero, array], [array, zero]), np.full((2, 2), 1.5))


def test_leaves_tied_only_in_the_last_get_their_own_means(local):
    tied = np.array([2.0])
    assert mean_of(local, [np.array([0.0]), np.array([4.0])], [tied, tied]) == [1, 3]


def test_equal_leaves_are_neither_read_nor_stored_again(local, reads):
    refs = [local.save("r", [np.arange(1e5), np.ones(3), step]).ref for step in range(3)]
    assert local.average(refs, "mean").new_bytes == 0
    assert reads == []
    for ref in refs:
        local.delete(ref)
    local.gc()
    assert np.array_equal(local.load("mean")[0], np.arange(1e5))


def test_the_mean_of_sharded_arrays_has_the_shards_of_the_last(local, tiny_batches):
    array = np.arange(35.0).reshape(7, 5)
    refs = [save_sharded(local, "s", array, 0, 3), save_sharded(local, "s", 3 * array, 1, 6)]
    local.average(refs, "mean")
    assert np.array_equal(local.load("mean")["w"], 2 * array)
    assert local.inspect("mean").content.arrays[0].data.mesh == (("x", 6),)


def test_all_mismatches_are_named_at_once_and_nothing_is_saved(vault):
    old = {"shape": np.ones(2), "dtype": np.ones(2), "gone": np.ones(2), "fine": np.ones(2)}
    new = {"shape": np.ones(3), "dtype": np.ones(2, "i8"), "new": Zero(1, "f4"), "fine": np.ones(2)}
    with pytest.raises(TreeMismatch, match="in 4 places") as raised:
        mean_of(vault, old, old, new)
    assert "float64[2] in r@0 and 1 more; float64[3] in r@2" in str(raised.value)
    assert all(f"['{key}']" in str(raised.value) for key in ("shape", "dtype", "gone", "new"))
    assert vault.checkpoints("mean") == []


def test_values_under_different_masks_are_not_mixed(local):
    a, b = (np.ma.array([n, n], float, mask=[True, False]) for n in (1, 3))
    assert mean_of(local, a, b)[1] == 2
    with pytest.raises(TreeMismatch, match="masks"):
        mean_of(local, a, np.ma.array([3.0, 3.0], mask=[False, True]))


@pytest.mark.filterwarnings("ignore")
def test_torch_tensors_that_are_more_than_one_float_array(local):
    import torch

    def state(n):
        scales, points = torch.tensor([n / 10.0]), torch.tensor([0])
        return {
            "sparse": torch.tensor([0.0, n]).to_sparse(),
            "quantized": torch.quantize_per_channel(torch.ones(1), scales, points, 0, torch.qint8),
            "chalf": torch.tensor([n * 1j]).to(torch.complex32),
            "weight": torch.nn.Parameter(torch.full((2,), float(n))),
        }

    mean = mean_of(local, state(1), state(5))
    assert mean["sparse"].to_dense().tolist() == [0, 3]
    assert mean["quantized"].dequantize().tolist() == [1]
    assert mean["chalf"].to(torch.complex64).tolist() == [3j]
    assert type(mean["weight"]) is torch.nn.Parameter and mean["weight"].tolist() == [3, 3]
    assert local.stats("mean", path="['chalf']")[0].max == 3
    with pytest.raises(TreeMismatch, match="indexes"):
        mean_of(local, torch.tensor([0.0, 1]).to_sparse(), torch.tensor([1.0, 0]).to_sparse())


def test_an_average_has_its_sources_as_parents_and_the_last_ones_files(vault):
    for step in range(2):
        meta = {"weights_file": "model.safetensors", "seed": step}
        files = {"config.json": b"%d" % step}
        vault.save("r", np.full(2, 1.0 * step), tags=["last"], meta=meta, files=files)
    mean = vault.average(["r@0", "r@0", "r@last"], "soup", meta={"note": "x"})
    assert mean.parents == vault.checkpoints("soup")[0].parents == ("r@0", "r@1")
    assert mean.meta == {"weights_file": "model.safetensors", "note": "x"}
    assert dict(vault.files("soup")) == {"config.json": b"1"}
    assert vault.average(["r@0"], "other", parent="soup").parents == ("soup@0", "r@0")
