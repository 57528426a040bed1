"""Files that other libraries wrote."""

import argparse
import datetime
import decimal
import os
import pathlib
import pickle
import types
import uuid
import zipfile
from collections import OrderedDict, defaultdict, deque

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
from flax import serialization

from treevault_schemas.errors import InvalidInput, Unsupported


@pytest.mark.parametrize(
    ("name", "zipped"),
    [
        ("a.pt", True),
        ("b.CKPT", True),
        ("c.pth", False),
        ("d.pth.tar", True),
        ("e.tar", False),
        ("f", True),
    ],
)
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


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED])
def test_a_torch_file_that_was_zipped_anew_gives_what_torch_loads(local, tmp_path, method):
    torch.save(torch.nn.LSTM(5, 7).state_dict(), tmp_path / "plain.pt")
    with (
        zipfile.ZipFile(tmp_path / "plain.pt") as plain,
        zipfile.ZipFile(tmp_path / "zipped.pt", "w", method) as zipped,
    ):
        for name in sorted(plain.namelist()):
            zipped.writestr(name, plain.read(name))
    local.import_file(tmp_path / "zipped.pt", "run")
    torch.testing.assert_close(local.load("run"), torch.load(tmp_path / "plain.pt"), rtol=0, atol=0)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_torch_file_may_hold_numpy_values_and_plain_data(local, tmp_path, zipped):
    history = defaultdict(list, loss=[np.float32(0.5)], recent=deque([1, 2], maxlen=5))
    arrays = [
        np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        np.arange(3, dtype=">i2"),
        np.empty((0, 2)),
        np.array(["ab", "c"]),
        np.array(["2024-01-02"], "datetime64[D]"),
        np.array([(1, 2.0)], "i4,f8"),
        *(np.bool_(True), np.float64(0.1), np.int64(3), np.str_(""), np.complex64(1j)),
    ]
    plain = {
        "args": argparse.Namespace(lr=0.1, out=pathlib.Path("runs/a"), log=history),
        "config": types.SimpleNamespace(dtype=torch.bfloat16, sizes=range(3), cut=slice(1, None)),
        "when": (datetime.datetime(2024, 1, 2, tzinfo=datetime.UTC), datetime.timedelta(3)),
        "rest": [decimal.Decimal("0.1"), frozenset({1}), {2}, b"", uuid.UUID(int=7), history],
    }
    tree = {"plain": plain, "arrays": arrays, "version": torch.__version__}
    torch.save(tree, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    allowed = torch.serialization.get_safe_globals()
    loaded = local.load(local.import_file(tmp_path / "a.pt", "run").ref)
    assert set(torch.serialization.get_safe_globals()) == set(allowed)
    expected = torch.load(tmp_path / "a.pt", weights_only=False)
    assert repr(loaded["plain"]) == repr(expected["plain"])
    assert loaded["version"] == str(torch.__version__)
    for ours, theirs in zip(loaded["arrays"], expected["arrays"], strict=True):
        assert type(ours) is type(theirs)
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_a_torch_file_of_numpy_1_and_from_windows_is_read(local, tmp_path):
    torch.save([np.float64(2), pathlib.PosixPath("a")], tmp_path / "new.pt")
    with (
        zipfile.ZipFile(tmp_path / "new.pt") as new,
        zipfile.ZipFile(tmp_path / "old.pt", "w") as old,
    ):
        for name in new.namelist():
            data = new.read(name).replace(b"numpy._core", b"numpy.core")
            old.writestr(name, data.replace(b"PosixPath", b"WindowsPath"))
    local.import_file(tmp_path / "old.pt", "run")
    assert local.load("run") == [2, pathlib.PureWindowsPath("a")]


def _cut_short(file):
    torch.save(torch.ones(1000), file)
    file.write_bytes(file.read_bytes()[:3000])


def _zip_of_files(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("model.pt", b"")


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (
            lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"),
            "git lfs pull",
        ),
        (lambda file: file.write_text("<!DOCTYPE html><title>Quota exceeded"), "a web page"),
        (lambda file: file.write_text("Entry not found"), "begins with b'Entry not found'"),
        (lambda file: file.touch(), "is empty"),
        (_cut_short, "cut short"),
        (_zip_of_files, "unpack it"),
        (
            lambda file: safetensors.torch.save_file({"w": torch.ones(1)}, file),
            "a safetensors file",
        ),
        (lambda file: file.write_bytes(pickle.dumps({"w": 1})), "torch.save did not write"),
        (lambda file: torch.save({"w": 1}, file, pickle_protocol=4), "pickle_protocol"),
        (lambda file: torch.save(np.array([{}]), file), "array of Python objects"),
        (lambda file: torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save(file), "TorchScript"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_refused_torch_file_gets_its_true_cause(local, tmp_path, write, cause):
    write(tmp_path / "w.bin")
    with pytest.raises(InvalidInput, match=cause) as refusal:
        local.import_file(tmp_path / "w.bin", "run")
    assert "run code" not in str(refusal.value) and "=False" not in str(refusal.value)
