"""Exported files: what reads them, and that they appear whole or not at all."""

from collections import namedtuple
from contextlib import nullcontext

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import torch

import treevault
from tests.damage import flip_a_bit
from treevault_schemas.errors import Conflict, Damaged, InvalidInput, UnknownType

Pair = namedtuple("Pair", "left right")


def test_an_export_imports_as_the_same_tree(vault, tmp_path):
    weight = np.arange(40_000.0)
    vault.save("run", {"pair": Pair(weight, weight), 1: (treevault.Zero((2,), "int8"), "text")})
    digest = vault.inspect("run").content.digest
    for suffix in ("json", "msgpack", "safetensors", "npz"):
        vault.export("run", tmp_path / f"out/tree.{suffix}")
        again = vault.import_file(tmp_path / f"out/tree.{suffix}", suffix)
        assert (vault.inspect(suffix).content.digest, again.new_bytes) == (digest, 0)


def test_a_torch_file_loads_with_weights_only(local, tmp_path):
    model = torch.nn.BatchNorm1d(2).state_dict()
    local.save("run", {"model": model, "numpy": np.ones(2), "mu": treevault.Zero((2,), "float32")})
    local.export("run", tmp_path / "out.pt")
    loaded = torch.load(tmp_path / "out.pt", weights_only=True)
    expected = {"model": model, "numpy": torch.ones(2).double(), "mu": torch.zeros(2)}
    torch.testing.assert_close(loaded, expected)
    assert loaded["model"]._metadata == model._metadata


def test_a_torch_file_needs_its_classes(local, tmp_path):
    (tmp_path / "in.json").write_text(
        '{"$types": {"a.B": {"kind": "custom"}}, "$type": "a.B", "children": []}'
    )
    local.import_file(tmp_path / "in.json", "run")
    with pytest.raises(UnknownType, match="another format"):
        local.export("run", tmp_path / "out.pt")


def test_imported_metadata_is_exported_again(local, tmp_path):
    safetensors.numpy.save_file({"w": np.ones(2)}, tmp_path / "in.safetensors", {"rank": "8"})
    local.import_file(tmp_path / "in.safetensors", "run")
    assert list(local.load("run")) == ["w"]
    local.export("run", tmp_path / "out.safetensors")
    with safetensors.safe_open(tmp_path / "out.safetensors", "np") as file:
        assert file.metadata() == {"rank": "8"}


def test_a_failed_export_leaves_the_old_file_and_nothing_else(local, tmp_path):
    local.save("run", {"w": np.arange(1_500_000.0)}, files={"config.json": b"{}"})
    (out := tmp_path / "out").mkdir()
    (out / "old.npz").write_text("old")
    flip_a_bit(local, tmp_path / "local", "run", "['w']")
    for folder in (out, out / "new"):
        with pytest.raises(Damaged):
            local.export("run", folder, overwrite=True)
    with pytest.raises(Damaged):
        local.export("run", out / "old.npz")
    with pytest.raises(InvalidInput, match="should end in"):
        local.export("run", out / "new.h5")
    assert {file.name: file.read_text() for file in out.iterdir()} == {"old.npz": "old"}
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["local", "out"]


def test_a_replaced_file_stays_private(local, tmp_path):
    local.save("run", [1])
    (file := tmp_path / "out.json").touch(0o600)
    local.export("run", file)
    assert (file.read_text(), file.stat().st_mode & 0o777) == ("[1]", 0o600)


def test_a_folder_is_replaced_only_when_asked_and_never_with_other_folders_in_it(
    local, tmp_path, monkeypatch
):
    local.save("run", {"w": np.ones(2)}, files={"sub/a.txt": b"a"})
    (out := tmp_path / "model.final").mkdir()
    local.export("run", out)
    (out / "stale.bin").touch()
    with pytest.raises(Conflict, match="not empty"):
        local.export("run", out)
    local.export("run", out, overwrite=True)
    assert sorted(entry.name for entry in out.iterdir()) == ["model.safetensors", "sub"]
    with pytest.raises(Conflict, match="would delete local/"):
        local.export("run", tmp_path, overwrite=True)
    monkeypatch.chdir(out)
    with pytest.raises(InvalidInput, match="working directory"):
        local.export("run", ".", overwrite=True)
    local.export("run", "new.json/")
    assert (out / "new.json/sub/a.txt").read_text() == "a"


@pytest.mark.parametrize("dtype", [torch.bfloat16, "float16", np.float32, np.dtype("float64")])
def test_dtype_casts_as_torch_does(local, tmp_path, dtype):
    import safetensors.torch

    torch.manual_seed(0)
    floats = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
    tree = {
        f"{d}{n}": (torch.randn(n, 3).double() * 3e4).to(d) for d in floats for n in (2, 20_000)
    }
    tree["tie"] = torch.tensor([1 + 2**-11 + 2**-30], dtype=torch.float64)
    tree["turned"] = torch.randn(3, 2).T
    same = {"count": torch.arange(3), "step": torch.tensor(1001.0)}
    local.save("run", tree | same, files={"config.json": b'{"dtype": "int8"}'})
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    wanted = {key: value.to(getattr(torch, name)) for key, value in tree.items()} | same
    for file in ("a.pt", "a.safetensors", "folder"):
        local.export("run", tmp_path / file, dtype=dtype)
    torch.testing.assert_close(torch.load(tmp_path / "a.pt"), wanted, rtol=0, atol=0)
    for file in ("a.safetensors", "folder/model.safetensors"):
        got = safetensors.torch.load_file(tmp_path / file)
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)
    assert name in (tmp_path / "folder/config.json").read_text()
    with pytest.raises(InvalidInput, match="dtype is one of"):
        local.export("run", tmp_path / "b.pt", dtype="int8")


@pytest.mark.parametrize("mmap", [False, True])
def test_a_torch_file_has_its_large_tensors_as_they_were_saved(local, tmp_path, mmap):
    large = torch.randn(300, 400)
    tree = {
        "tied": [large, large],
        "turned": torch.randn(300, 400).T,
        "parameter": torch.nn.Parameter(large.bfloat16()),
        "float8": large.to(torch.float8_e4m3fn),
        "small": (torch.arange(5), torch.empty(0), torch.empty(0, 2), torch.eye(2).to_sparse()),
    }
    local.save("run", tree)
    local.export("run", tmp_path / "a.pt")
    got = torch.load(tmp_path / "a.pt", mmap=mmap)
    torch.testing.assert_close(got, tree, rtol=0, atol=0, check_stride=False)
    assert got["tied"][0].data_ptr() == got["tied"][1].data_ptr()
    assert got["parameter"].data_ptr() % 64 == 0 and got["turned"].stride() == (1, 400)
    assert type(got["parameter"]) is torch.nn.Parameter and got["parameter"].requires_grad
    assert local.diff("run", local.import_file(tmp_path / "a.pt", "again")).same


@pytest.mark.parametrize("lost", ["['model']", "['model']['b']", "['ema']", "['opt']"])
def test_no_model_is_made_of_thinned_weights(local, tmp_path, lost):
    local.set_retention("r", thin={lost: 1})
    for _ in range(2):
        local.save("r", {k: {"w": np.ones(1), "b": np.ones(1)} for k in ("model", "ema", "opt")})
    refused = pytest.raises(treevault.Unsupported, match="retention has thinned r@0")
    with refused if "model" in lost else nullcontext():
        local.export("r@0", tmp_path / "out")
    with refused if lost != "['opt']" else nullcontext():
        local.average(["r@0"], "mean")
