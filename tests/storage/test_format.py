"""Format 1 is for good. `format1/` was written once, and is never to be written again."""

import collections
import dataclasses
import datetime
import enum
import math
import pathlib
import shutil
import struct
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import zstandard
from blake3 import blake3

import treevault
from tests.storage.places import save
from treevault_schemas.checkpoints import Retention
from treevault_schemas.descriptions import Description
from treevault_storage import commit

FIXTURE = pathlib.Path(__file__).with_name("format1")


@dataclasses.dataclass
class State:
    step: int
    params: dict


Moments = collections.namedtuple("Moments", "mu nu")
Phase = enum.Enum("Phase", "WARMUP DECAY")
for cls in (State, Moments, Phase):
    treevault.register(cls, name=f"format1.{cls.__name__}")


def plain_tree():
    tied = np.arange(6, dtype="float32").reshape(2, 3)
    return {
        "state": State(7, {"w": tied, "tied": tied, "half": np.ones(3, ml_dtypes.bfloat16)}),
        "opt": Moments(np.asfortranarray(tied.astype(">i4")), treevault.Zero((2, 3), "float32")),
        "keys": {1: "int", "1": "str", (1, b"x"): None, Phase.DECAY: [(), {}]},
        "scalars": [2**100, -0.0, math.nan, 1j, "\ud800é", b"\0", True, np.float16(1.5)],
        "values": ({3}, range(4), pathlib.PurePosixPath("/a"), datetime.date(2020, 2, 29)),
        "containers": [
            collections.OrderedDict(b=1, a=2),
            collections.defaultdict(list, a=[1]),
            collections.deque([1], maxlen=3),
        ],
        "arrays": [np.empty((0, 2)), np.array(["ab"]), np.ones(1, [("x", "u1"), ("y", "f8")])],
        "large": np.arange(16384, dtype="int32"),
    }


def compressed_tree():
    return {"two blobs": np.arange(1_100_000, dtype="float32") % 16}


def framework_tree():
    import jax
    import torch

    weight = torch.nn.Parameter(torch.arange(4.0, dtype=torch.bfloat16))
    return {
        "torch": [weight, weight, torch.Size([2])],
        "jax": [jax.numpy.asarray(2.0), jax.random.key(3)],
    }


@pytest.mark.parametrize("recovered", [False, True])
def test_the_format_1_repository_opens_with_all_its_values(tmp_path, recovered):
    copy = shutil.copytree(FIXTURE, tmp_path / "copy")
    if recovered:
        (copy / "catalog.sqlite").unlink()
        treevault.recover(copy)
    with treevault.open(copy, create=False) as vault:
        loaded = vault.load("plain@prod")
        assert repr(loaded) == repr(plain_tree())
        assert np.array_equal(loaded["large"], plain_tree()["large"])
        assert loaded["state"].params["w"] is loaded["state"].params["tied"]
        assert loaded["opt"].mu.flags.f_contiguous
        assert np.array_equal(vault.load("plain")["two blobs"], compressed_tree()["two blobs"])
        assert repr(vault.load("frameworks")) == repr(framework_tree())
        assert vault.load("sharded").tolist() == [[0, 1], [2, 3], [4, 5]]
        assert [(c.step, c.tags, c.metrics, c.meta) for c in vault.checkpoints("plain")] == [
            (50, (), {"loss": math.inf}, {}),
            (100, ("prod",), {"loss": 2.5}, {"git": "3f2a", 1: [b"x"]}),
        ]
        assert vault.retention("plain") == Retention(3, 50, 1, "loss", "min")
        assert vault.inspect("plain@best").checkpoint.step == 100
        assert vault.store.types() == {
            "format1.State": Description("dataclass", ("step", "params"))
        }
        assert vault.verify().ok and vault.gc().blobs == 0
        assert vault.save("plain", plain_tree()).new_bytes == 0


def sealed(body):
    return b'{"hash":"' + blake3(body).hexdigest().encode() + b'",\n' + body


def test_the_files_have_exactly_these_bytes(directory, monkeypatch):
    moment = datetime.datetime(2030, 1, 2, tzinfo=datetime.UTC)
    monkeypatch.setattr(commit, "now", lambda: 1893542400000000)
    monkeypatch.setattr(commit, "datetime", SimpleNamespace(now=lambda zone: moment))
    repository = directory.open()
    repository.put_type("demo.State", Description("dataclass", ("step",)))
    repository.set_retention("é", Retention(keep_last=2))
    tree = {"a": b"abc", "z": bytes(65536)}
    id = save(repository, "é", tree, 7, metrics={"loss": math.nan}, tags=("prod",)).id
    abc, zeros = (blake3(data).hexdigest() for data in tree.values())
    assert abc == "6437b3ac38465133ffb63b75273a8db548c558465d79db03fd359c6cd5bd9d85"
    leaf = '{"type":null,"context":null,"children_spec":[]}'
    manifest = (
        f'"checkpoint":{{"id":"{id}","run":"\\u00e9","step":7,"sequence":1893542400000000,'
        '"created":"2030-01-02T00:00:00.000000+00:00","nbytes":65539,"new_bytes":65539,'
        '"metrics":{"loss":{"$float":"nan"}},"meta":{}},\n'
        '"content":{"treespec":[1,{"type":"builtins.dict","context":"[\\"a\\", \\"z\\"]",'
        f'"children_spec":[{leaf},{leaf}]}}],"types":{{}},'
        f'"blobs":[["{abc}",3],["{zeros}",65536]],'
        '"forms":[{"dtype":"uint8","shape":[3]},{"dtype":"uint8","shape":[65536]}],'
        f'"leaves":[[0,0,0,"{abc[:32]}"],[1,[1]]]}}}}\n'
    )
    files = {
        key: directory.files.get(key)
        for folder in ("blobs", "manifests", "runs", "types")
        for key in directory.files.keys(folder)
    }
    assert files == {
        f"blobs/64/{abc}": b"abc",
        f"blobs/{zeros[:2]}/{zeros}": bytes(65536),
        f"manifests/{id}.json": sealed(manifest.encode()),
        f"runs/{blake3('é'.encode()).hexdigest()}.json": sealed(
            b'"name":"\\u00e9",\n"tags":{"prod":7},\n"retention":{"keep_last":2,"keep_every":null,'
            b'"keep_best":null,"metric":null,"mode":"min"}}\n'
        ),
        f"types/{blake3(b'demo.State').hexdigest()}.json": sealed(
            b'"name":"demo.State",\n"description":{"kind":"dataclass","fields":["step"]}}\n'
        ),
    }
    marker = directory.files.get("treevault.json")
    assert (marker[:21], marker[53:]) == (b'{"format": 1, "id": "', b'"}\n')


def test_a_compressed_blob_is_a_header_and_one_frame_for_each_plane(directory):
    data = b"xyz" * 30_000 + b"x"
    save(directory.open(), "r", {"w": data}, planes=3)
    stored = directory.files.get(*directory.files.keys("blobs"))
    assert stored[:5] == b"TVZ1\3"
    rest = stored[5:]
    for plane in (b"x" * 30_001, b"y" * 30_000, b"z" * 30_000):
        end = 4 + struct.unpack("<I", rest[:4])[0]
        assert zstandard.decompress(rest[4:end]) == plane
        rest = rest[end:]
    assert not rest
