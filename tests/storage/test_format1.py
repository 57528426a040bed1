"""Format 1 is for good. `format1/` was written once, and is never to be written again."""

import collections
import dataclasses
import datetime
import enum
import errno
import itertools
import json
import math
import pathlib
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import ml_dtypes
import numpy as np
import pytest

import treevault
from tests.storage.faults import Disk, operations, write_image
from treevault_schemas.chunks.chunk import hash_of
from treevault_schemas.errors import Damaged, RepositoryError, StorageFull
from treevault_schemas.runs.retention import Retention
from treevault_schemas.tree.types import Description
from treevault_storage.backends import open_backend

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


def check_values(vault):
    loaded = vault.load("plain@prod")
    assert repr(loaded) == repr(plain_tree())
    assert np.array_equal(loaded["large"], plain_tree()["large"])
    assert loaded["state"].params["w"] is loaded["state"].params["tied"]
    assert loaded["opt"].mu.flags.f_contiguous
    assert np.array_equal(vault.load("plain")["two blobs"], compressed_tree()["two blobs"])
    assert vault.load("sharded").tolist() == [[0, 1], [2, 3], [4, 5]]
    assert [(c.step, c.tags, c.metrics, c.meta) for c in vault.checkpoints("plain")] == [
        (50, (), {"loss": math.inf}, {}),
        (100, ("prod",), {"loss": 2.5}, {"git": "3f2a", 1: [b"x"]}),
    ]
    assert vault.retention("plain") == Retention(3, 50, 1, "loss", "min")
    assert vault.inspect("plain@best").checkpoint.step == 100
    assert vault.store.types() == {"format1.State": Description("dataclass", ("step", "params"))}
    assert vault.verify().ok


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "copy")


def blobs_in(root):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in root.glob("blobs/*/*")}


@pytest.mark.parametrize("lost", [None, "catalog.sqlite", "treevault.json"])
def test_it_opens_with_all_its_values_and_no_array_is_copied(copy, lost):
    blobs = blobs_in(copy)
    if lost:
        (copy / lost).unlink()
    if lost == "treevault.json":
        with pytest.raises(RepositoryError, match="treevault recover"):
            treevault.open(copy)
        assert treevault.recover(copy).checkpoints == 4
    with treevault.open(copy, create=False) as vault:
        check_values(vault)
        assert repr(vault.load("frameworks")) == repr(framework_tree())
        assert vault.gc().blobs == 0 and blobs_in(copy) == blobs
        assert sum(path.stat().st_size for path in copy.glob("packs/*")) < 4000
        # Small arrays of format 1 are not found by their hashes.
        assert vault.save("plain", plain_tree()).new_bytes < 100
        assert vault.save("other", compressed_tree()).new_bytes == 0
        before = vault.inspect("plain@100").checkpoint
        assert vault.save("plain", plain_tree(), step=100).id == before.id
    assert json.loads((copy / "treevault.json").read_text())["format"] == 3
    assert not [*copy.glob("manifests/*"), *copy.glob("runs/*"), *copy.glob("types/*")]


def test_its_blobs_go_with_their_checkpoints_and_are_mended_like_packs(copy):
    for blob in copy.glob("blobs/*/*"):
        if blob.read_bytes().startswith(b"TVZ1"):
            blob.write_bytes(blob.read_bytes()[:-3] + b"rot")
    with treevault.open(copy) as vault:
        with pytest.raises(Damaged):
            vault.load("plain@50")
        vault.save("healer", compressed_tree())
        check_values(vault)
        for run in vault.runs():
            vault.delete_run(run.name, force=True)
        vault.gc()
    assert not [*copy.glob("blobs/*/*"), *copy.glob("packs/*"), *copy.glob("repacked/*")]


def test_many_may_upgrade_it_at_once(copy):
    with ThreadPoolExecutor(6) as pool:
        vaults = list(pool.map(treevault.open, [copy] * 6))
        assert sorted(pool.map(lambda v: v.save("new", 1).step, vaults)) == list(range(6))
    for vault in vaults:
        with vault:
            check_values(vault)


def test_what_only_the_old_catalog_knew_is_kept(copy):
    """A manifest that awaited gc stays gone, and a tag whose file lagged behind is there."""
    with closing(sqlite3.connect(copy / "catalog.sqlite")) as old, old:
        old.execute(
            "INSERT INTO loose SELECT id, run, step, sequence, NULL FROM checkpoints"
            " WHERE run = 'sharded'"
        )
        old.execute("DELETE FROM checkpoints WHERE run = 'sharded'")
        old.execute("INSERT INTO tags VALUES ('plain', 'late', 50)")
        old.execute("INSERT INTO unmirrored VALUES ('runs', 'plain')")
    with treevault.open(copy) as vault:
        assert [run.name for run in vault.runs()] == ["frameworks", "plain"]
        assert [c.tags for c in vault.checkpoints("plain")] == [("late",), ("prod",)]


def test_an_unfinished_save_does_not_replace_the_checkpoint_at_its_step(copy):
    (manifest,) = [p for p in copy.glob("manifests/*") if '"run":"sharded"' in p.read_text()]
    body = json.loads(manifest.read_text())
    body["checkpoint"] |= {"id": "f" * 32, "run": "plain", "step": 100, "sequence": 2**62}
    text = json.dumps({name: body[name] for name in ("checkpoint", "content")})[1:].encode()
    seal = b'{"hash":"%s",\n' % hash_of(text).encode()
    manifest.with_stem("f" * 32).write_bytes(seal + text)
    with closing(sqlite3.connect(copy / "catalog.sqlite")) as old, old:
        old.execute("INSERT INTO loose VALUES (?, 'plain', 100, ?, 'upload')", ["f" * 32, 2**62])
    with treevault.open(copy) as vault:
        check_values(vault)


@pytest.mark.parametrize(("call", "allowed"), [("pwrite", n) for n in (0, 3, 6, 8, 20)])
def test_it_loads_on_a_disk_that_is_too_full_for_the_upgrade(copy, call, allowed):
    counter = itertools.count()

    def full(name, args, do):
        if name == call and next(counter) >= allowed:
            raise OSError(errno.ENOSPC, "No space left on device")
        return do()

    with operations(full), treevault.open(copy) as vault:
        check_values(vault)
        with pytest.raises(StorageFull, match="No space left"):
            vault.save("new", 1)
    with closing(sqlite3.connect(copy / "catalog.sqlite")) as old:
        assert old.execute("SELECT count(*) FROM checkpoints").fetchall() == [(4,)]
    with treevault.open(copy) as vault:
        check_values(vault)
        vault.save("new", 1)


def test_a_checkpoint_with_a_damaged_manifest_is_damaged_and_not_absent(copy):
    (manifest,) = [p for p in copy.glob("manifests/*") if '"run":"sharded"' in p.read_text()]
    manifest.write_bytes(manifest.read_bytes()[:-9])
    blobs = blobs_in(copy)
    with treevault.open(copy) as vault:
        with pytest.raises(Damaged, match="manifest of sharded@0"):
            vault.load("sharded")
        vault.gc()
        assert manifest.name in vault.verify().problems[0] and blobs_in(copy) == blobs


def test_a_process_of_the_old_release_is_told_to_upgrade(copy):
    with closing(sqlite3.connect(copy / "catalog.sqlite")) as old:
        assert old.execute("SELECT count(*) FROM checkpoints").fetchall() == [(4,)]
        with treevault.open(copy) as vault:
            vault.save("new", 1)
        for sql in ("SELECT step FROM checkpoints", "INSERT INTO holds VALUES ('a', 1, NULL)"):
            with pytest.raises(sqlite3.OperationalError, match="upgrade treevault"):
                old.execute(sql)


@pytest.mark.parametrize("power_cut", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_the_upgrade_survives_a_crash_at_any_operation(tmp_path, power_cut):
    (top := tmp_path / "top").mkdir()
    shutil.copytree(FIXTURE, top / "vault")
    images = {}

    def around(name, args, do):
        if name not in ("stat", "scandir"):
            for names in {True, not power_cut}:
                image = disk.image(lambda: names, lambda: not power_cut)  # noqa: B023
                images[tuple(image.items())] = None
        return disk.synced(args[0]) if name == "fsync" else do()

    with closing(Disk(top)) as disk, operations(around), treevault.open(top / "vault") as vault:
        vault.set_retention("new", keep_last=1)
    print("images:", len(images))
    assert len(images) > 10
    for image in images:
        shutil.rmtree(top)
        write_image(dict(image), top)
        with treevault.open(top / "vault") as vault:
            check_values(vault)
            vault.save("new", 1)
            check_values(vault)


@pytest.mark.slow
def test_it_opens_on_s3_without_its_database(copy, seaweed):
    bucket = open_backend(location := seaweed.location())
    for path in copy.rglob("*"):
        if path.is_file() and path.name != "catalog.sqlite":
            bucket.add(path.relative_to(copy).as_posix(), path.read_bytes())
    with treevault.open(location) as vault:
        check_values(vault)
        assert vault.save("other", compressed_tree()).new_bytes == 0
        check_values(vault)


def test_reading_changes_nothing(copy):
    before = {path: path.is_file() and path.read_bytes() for path in copy.rglob("*")}
    with treevault.open(copy) as vault:
        check_values(vault)
    assert {path: path.is_file() and path.read_bytes() for path in copy.rglob("*")} == before
