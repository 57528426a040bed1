"""Exported files: what reads them, and that they appear whole or not at all."""

from collections import namedtuple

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
