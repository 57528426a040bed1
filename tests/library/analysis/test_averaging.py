import argparse
import json
import math
import sys
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.library.analysis.exact import FLOATS, arrays, python_values, save_sharded, shapes
from treevault import Zero
from treevault.transfer.reader import Reader
from treevault.transfer.sources import source_of
from treevault.transfer.writer import Writer
from treevault_schemas.errors import Conflict, InvalidInput, TreeMismatch
from treevault_schemas.manifest.content import Content
from treevault_schemas.runs.checkpoints import Commit
from treevault_schemas.runs.refs import Ref
from treevault_schemas.tree.arrays import Form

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
        rest = {"lr": n / 10, "np_lr": np.float64(n), "seen": np.array(n), "log": [0.5] * n}
        return {"a": tied, "b": tied, "z": np.array([n * 1j]), "moment": Zero(2, "f4"), **rest}

    refs = [vault.save("r", state(n)).ref for n in (1, 2, 6)]
    saved = vault.average(refs, "soup", step=7, tags=["t"], metrics={"m": math.inf}, meta={1: 2})
    assert (saved.ref, saved.tags, saved.meta) == ("soup@7", ("t",), {1: 2})
    assert saved.metrics == {"m": math.inf}
    mean = vault.load("soup")
    assert mean["a"] is mean["b"] and mean["a"].flags.f_contiguous and (mean["a"] == 3).all()
    assert (mean["z"], mean["moment"]) == ([3j], Zero(2, "f4"))
    assert (mean["lr"], mean["np_lr"], mean["seen"], mean["log"]) == (0.6, 6, 6, [0.5] * 6)
    with pytest.raises(Conflict):
        vault.average(refs[:2], "soup", step=7)
    with pytest.raises(InvalidInput, match="not 0"):
        vault.average([], "soup")


def test_a_numpy_scalar_is_a_weight_unless_it_records_the_training(local):
    mean = mean_of(local, *({"scale": np.float32(n), "best_loss": np.float32(n)} for n in (1, 3)))
    assert repr(mean) == repr({"scale": np.float32(2), "best_loss": np.float32(3)})


@pytest.mark.parametrize(
    "tree",
    [
        lambda n: {"w": [[n, 2.0]]},
        lambda n: {"w": n},
        lambda n: {"w": [n, 2.0], "b": np.ones(1)},
    ],
)
def test_weights_that_are_plain_numbers_are_refused(local, tree):
    with pytest.raises(TreeMismatch, match=r"\['w'\].* plain numbers"):
        mean_of(local, tree(1.0), tree(3.0))


@pytest.mark.parametrize("key", ["hyper_parameters", "model_args", "cfg"])
@pytest.mark.parametrize("kind", [dict, argparse.Namespace])
def test_a_config_in_the_tree_may_differ_only_in_how_it_trained(local, key, kind):
    def state(**changes):
        config = {"lora_alpha": 8, "names": ["cat", "dog"], "lr": 0.1, "dropout": 0.0, "seed": 1}
        return {"w": np.ones(2), key: kind(**config | changes)}

    other = state(lr=0.5, dropout=0.1, seed=2)
    assert mean_of(local, state(), other)[key] == other[key]
    with pytest.raises(TreeMismatch, match="differs in lora_alpha, names"):
        mean_of(local, state(), state(lora_alpha=64, names=["dog", "cat"]))


def test_static_values_have_to_agree(local):
    import jax.numpy as jnp
    from flax import nnx, struct

    @struct.dataclass
    class Scaled:
        w: object
        scale: float = struct.field(pytree_node=False)
        lr: float = struct.field(pytree_node=False)

    assert mean_of(local, Scaled(jnp.ones(1), 2.0, 0.1), Scaled(jnp.zeros(1), 2.0, 0.5)).w == 0.5
    with pytest.raises(TreeMismatch, match="differs in scale, a static value"):
        mean_of(local, Scaled(jnp.ones(1), 2.0, 0.1), Scaled(jnp.ones(1), 8.0, 0.1))
    with pytest.raises(TreeMismatch, match="differs in epsilon, a static value"):
        mean_of(local, *(nnx.RMSNorm(2, epsilon=e, rngs=nnx.Rngs(0)) for e in (0.1, 0.2)))


def test_each_ranks_buffers_are_averaged_and_compared(local):
    for values in [(1.0, 2.0), (1.0, 4.0)]:
        with Writer(local.store, run="r") as writer:
            own = [writer.array(Form("float64", (1,)), source_of(np.array([x]))) for x in values]
            writer.commit(Commit("r"), Content(own[0], by_rank={own[0]: own}))
    assert [change.max_abs for change in local.diff("r@0", "r@1").changes] == [2]
    assert local.diff("r@0", "r@0").same
    local.average(["r@0", "r@1"], "mean")
    with Reader(local.store, Ref("mean")) as reader:
        [own] = reader.content.by_rank.values()
        assert [reader.array(array).item() for array in own] == [1, 3]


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
        scales, points = torch.tensor([0.5]), torch.tensor([0])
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
        files = {"README.md": b"%d" % step}
        vault.save("r", np.full(2, 1.0 * step), tags=["last"], meta=meta, files=files)
    mean = vault.average(["r@0", "r@0", "r@last"], "soup", meta={"note": "x"})
    assert mean.parents == vault.checkpoints("soup")[0].parents == ("r@0", "r@1")
    assert mean.meta == {"weights_file": "model.safetensors", "note": "x"}
    assert dict(vault.files("soup")) == {"README.md": b"1"}
    assert vault.average(["r@0"], "other", parent="soup").parents == ("soup@0", "r@0")


def test_weights_and_a_path(vault):
    for value, codes in [(1, 1), (math.nan, 2), (5, 3)]:
        model = [np.full(2, value, dtype) for dtype in ("f2", "f4", "f8")]
        vault.save("r", {"model": model, "order": np.full(4, codes)})
    refs = vault.checkpoints("r")
    with pytest.raises(TreeMismatch, match=r"(?s)path=.*\['order'\].*int64 cannot"):
        vault.average(refs, "soup")
    vault.average(refs, "soup", path="['model']", weights=np.array([30, 0, 10]))
    assert np.array_equal(vault.load("soup"), np.full((3, 2), 2))
    for weights in ([1, 1], [0, 0, 0], [1, -1, 1], [1, math.nan, 1], "123", 3):
        with pytest.raises(InvalidInput, match="one finite number for each"):
            vault.average(refs, "soup", weights=weights)


def test_counters_and_generators_come_from_the_last(local):
    import jax
    import torch

    from treevault.attrs import track, track_rng

    def save(seed):
        torch.manual_seed(seed), np.random.seed(seed)
        model = torch.nn.BatchNorm1d(2)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(seed):
            model(torch.randn(4, 2)).sum().backward()
            optimizer.step()
        keys = jax.random.PRNGKey(seed), jax.random.split(jax.random.key(seed), 3)
        others = [torch.Generator().manual_seed(seed), np.random.RandomState(seed), keys]
        tree = {"model": track(model), "opt": track(optimizer), "r": track_rng(), "x": others}
        return local.save("r", tree | {"count": np.full(8, seed)}).ref

    mean = local.average([save(1), save(4)], "mean")
    moved = [change.path for change in local.diff("r@1", mean).changes]
    assert moved and all(
        any(w in path for w in ("weight", "bias", "running", "exp")) for path in moved
    )
    assert [state["step"] for state in local.load(mean.ref, path="['opt']")["state"].values()] == [
        4,
        4,
    ]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["int8", "float8", "void", "mask", "quantized", "absent"])
def test_an_array_that_differs_and_has_no_mean_is_refused_by_its_path(local, kind):
    def state(n):
        if kind == "quantized":
            import torch

            return {"fc.w": torch.quantize_per_tensor(torch.full((2,), 1.0 * n), n, 0, torch.qint8)}
        arrays = {
            "int8": np.full(4, n, "i1"),
            "float8": np.full(4, n, ml_dtypes.float8_e4m3fn),
            "void": np.full(4, n, ml_dtypes.bfloat16).view("V2"),
            "mask": np.arange(4) > n,
            "absent": np.arange(4) if n == 1 else None,
        }
        return {"fc.w": arrays[kind], "fc.w_scale": np.full(1, n, "f4")}

    with pytest.raises(TreeMismatch, match="in 1 place") as raised:
        mean_of(local, state(1), state(2))
    assert raised.value.path == "['fc.w']"
    mean_of(local, state(1), state(1))


def test_equal_integers_may_be_sharded_differently(local):
    array = np.arange(35).reshape(7, 5)
    refs = [save_sharded(local, "s", array, 0, 3), save_sharded(local, "s", array, 1, 6)]
    assert np.array_equal(local.load(local.average(refs, "mean").ref)["w"], array)


@pytest.mark.parametrize("seed", range(6))
def test_safetensors_among_the_files_are_averaged_like_a_tree(local, monkeypatch, seed):
    monkeypatch.setattr("treevault.analysis.averaging.averaged_files.PIECE", 24)
    random = np.random.default_rng(seed)
    forms = [
        (random.choice(["f2", "f4", "f8", "i4"]), random.integers(9, size=2)) for _ in range(7)
    ]
    for side in range(3):
        tree = {"num_batches_tracked": np.array(side)} | {
            f"w{n}": (random.normal(size=shape) if dtype != "i4" else np.ones(shape)).astype(dtype)
            for n, (dtype, shape) in enumerate(forms)
        }
        data = safetensors.numpy.save(tree, {"note": "x" * 9 * side})
        local.save("r", tree, files={"2_Dense/model.fp16.safetensors": data})
    local.average(local.checkpoints("r"), "mean", weights=[1, 2, 4])
    got = safetensors.numpy.load(local.files("mean")["2_Dense/model.fp16.safetensors"])
    np.testing.assert_equal(got, local.load("mean"))


def tensors(**arrays):
    return safetensors.numpy.save({name: np.array(values) for name, values in arrays.items()})


@pytest.mark.parametrize(
    ("name", "one", "other", "cause"),
    [
        ("adapter_config.json", {"lora_alpha": 2}, {"lora_alpha": 8}, "lora_alpha"),
        ("config.json", {"id2label": {0: "a", 1: "b"}}, {"id2label": {0: "b", 1: "a"}}, "id2label"),
        ("config.json", {"text": {"_name_or_path": "a"}}, {"text": {"use_cache": True}}, None),
        ("a.json", {"target_modules": ["q", "v"]}, {"target_modules": ["v", "q"]}, None),
        ("trainer_state.json", {"global_step": 1}, {"global_step": 2}, None),
        ("vocab.txt", b"a", b"b", "cannot be averaged"),
        ("onnx/model.onnx", b"a", None, "r@1 lacks"),
        ("q.safetensors", tensors(w=[1, 2]), tensors(w=[1, 3]), "'w'.*int64"),
        ("q.safetensors", tensors(w=[1.0]), tensors(v=[1.0]), "'v' is missing"),
        ("q.safetensors", tensors(w=[1.0]), tensors(w=[2.0])[:-1], "does not cover"),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_files_may_differ_only_in_bookkeeping(local, name, one, other, cause):
    for data in (one, other):
        data = json.dumps(data).encode() if type(data) is dict else data
        local.save("r", np.ones(2), files={name: data} if data else {})
    if cause is None:
        assert local.diff("r@1", local.average(["r@0", "r@1"], "mean")).same
        return
    with pytest.raises(TreeMismatch, match=f"(?s)exclude_files.*{name}.*{cause}"):
        local.average(["r@0", "r@1"], "mean")
    assert not local.files(local.average(["r@0", "r@1"], "mean", exclude_files=name).ref)
