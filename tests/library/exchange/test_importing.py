"""Files that other libraries wrote."""

import os
from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import torch
from flax import serialization

from treevault_schemas.errors import InvalidInput, Unsupported


@pytest.mark.parametrize(("name", "zipped"), [("a.pt", True), ("b.CKPT", True), ("c.pth", False)])
def test_a_torch_file_keeps_its_containers_and_ties(local, tmp_path, name, zipped):
    weight = torch.arange(6.0).reshape(2, 3)
    tree = {"model": OrderedDict(a=weight, b=weight), "opt": {0: (0.9, None)}}
    torch.save(tree, tmp_path / name, _use_new_zipfile_serialization=zipped)
    loaded = local.load(local.import_file(tmp_path / name, "run").ref)
    assert loaded["opt"] == tree["opt"] and type(loaded["model"]) is OrderedDict
    assert torch.equal(loaded["model"]["a"], weight)
    assert loaded["model"]["a"].data_ptr() == loaded["model"]["b"].data_ptr()


def test_a_torch_file_that_would_run_code_is_refused(local, tmp_path, monkeypatch):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"x": Call()}, tmp_path / "call.pt")
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(Unsupported, match="mkdir"):
        local.import_file(tmp_path / "call.pt", "run")
    assert not (tmp_path / "ran").exists() and local.runs() == []


def test_flax_msgpack_is_told_from_ours(local, tmp_path):
    tree = {"step": 3, "params": {"w": jnp.ones((2, 3), jnp.bfloat16)}}
    (tmp_path / "flax_model.msgpack").write_bytes(serialization.to_bytes(tree))
    loaded = local.load(local.import_file(tmp_path, "run").ref)
    assert loaded["step"] == 3
    np.testing.assert_array_equal(loaded["params"]["w"], tree["params"]["w"], strict=True)


def test_an_orbax_step_keeps_its_items_keys_and_wide_dtypes(local, tmp_path):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
    with jax.enable_x64():
        wide = jnp.array([0.1], jnp.float64)
        state = {"w": jax.device_put(np.arange(8, dtype="f4"), sharding), "wide": wide}
        state |= {"key": jax.random.key(7), "rest": [2, None, "text"]}
        items = {"state": ocp.args.PyTreeSave(state), "config": ocp.args.JsonSave({"lr": 0.1})}
        with ocp.CheckpointManager(tmp_path / "orbax") as manager:
            manager.save(5, args=ocp.args.Composite(**items))
    loaded = local.load(local.import_file(tmp_path / "orbax/5", "run").ref)
    assert loaded["config"] == {"lr": 0.1} and loaded["state"]["rest"] == state["rest"]
    assert isinstance(loaded["state"]["w"], jax.Array)
    assert loaded["state"]["w"].tolist() == list(range(8))
    assert loaded["state"]["wide"].tolist() == [0.1] and loaded["state"]["key"] == state["key"]
    with pytest.raises(InvalidInput, match="one step of an Orbax"):
        local.import_file(tmp_path / "orbax", "run")


def test_an_orbax_tree_saved_without_a_name_is_the_root(local, tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "alone", {"w": jnp.ones(2)})
    with ocp.CheckpointManager(tmp_path / "managed") as manager:
        manager.save(0, args=ocp.args.StandardSave({"w": jnp.ones(2)}))
    for folder in ("alone", "managed/0"):
        assert local.load(local.import_file(tmp_path / folder, "run").ref)["w"].tolist() == [1, 1]


@pytest.mark.parametrize("name", ["a.pt", "a.npz", "a.safetensors", "a.json", "a.msgpack", "a.h5"])
@pytest.mark.parametrize(
    "data", [None, b"", b"version https://git-lfs.example/spec/v1\n", b"PK\3\4", b"\xd4\1x"]
)
def test_a_bad_or_absent_file_is_refused(local, tmp_path, name, data):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(InvalidInput):
        local.import_file(tmp_path / name, "run")
    assert local.runs() == []
