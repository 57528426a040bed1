"""A vault on a cluster's file system, through real mounts, and on a bucket that misbehaves."""

import fcntl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from urllib.parse import unquote

import numpy as np
import pytest

import treevault
from tests.storage.mounts import mounted
from tests.storage.relay import Relay, refusal
from treevault_schemas.errors import Unreadable
from treevault_storage.backends import open_backend

pytestmark = pytest.mark.slow


@pytest.fixture
def mount(tmp_path):
    """Mounts one export, once for each call, and gives the place of a vault on that mount."""
    (export := tmp_path / "export").mkdir()
    with ExitStack() as mounts:
        yield (
            lambda name, **kind: (
                mounts.enter_context(mounted(export, tmp_path / name, **kind)) / "vault"
            )
        )


def weights(seed, size=100_000):
    return {"w": np.random.default_rng(seed).integers(0, 256, size, np.uint8)}


@pytest.mark.fuse
def test_a_mount_hides_what_another_has_just_made(mount):
    """The other tests would pass for no reason if the kernel cached nothing."""
    first, second = mount("a"), mount("b")
    assert not second.exists()
    first.mkdir()
    assert not second.exists()


@pytest.mark.fuse
@pytest.mark.parametrize("links", [True, False], ids=["nfs", "smb"])
def test_writers_on_two_mounts_lose_nothing(mount, tmp_path, links):
    def work(place, first):
        with treevault.open(place) as vault:
            seeds = range(first, first + 12)
            return {vault.save("run", weights(seed)).step: seed for seed in seeds}

    with ThreadPoolExecutor(2) as pool:
        saved = list(pool.map(work, [mount("a", links=links), mount("b", links=links)], [0, 100]))
    assert sorted([*saved[0], *saved[1]]) == list(range(24))
    with treevault.open(tmp_path / "export" / "vault") as vault:
        for step, seed in (saved[0] | saved[1]).items():
            np.testing.assert_equal(vault.load(f"run@{step}"), weights(seed))
        assert vault.verify().ok


@pytest.mark.fuse
@pytest.mark.parametrize(
    "kind", [{}, {"links": False}, {"read_only": True}], ids=["nfs", "smb", "read-only"]
)
def test_a_load_on_another_mount_gets_the_save_that_has_just_returned(mount, kind):
    there = mount("a", links=kind.get("links", True))
    with treevault.open(there) as trainer, treevault.open(mount("b", **kind)) as worker:
        with pytest.raises(treevault.NotFound):
            worker.load("run")
        trainer.set_retention("run", keep_last=1)
        for step in range(6):
            # A third of the tree stays, so that gc rewrites packs under the worker.
            tree = {"kept": weights(0), "new": weights(step + 1, 200_000), "step": step}
            trainer.save("run", tree)
            for _ in range(2):
                np.testing.assert_equal(worker.load("run"), tree)
                trainer.gc()


@pytest.mark.fuse
def test_a_read_only_mount_loads_and_refuses_a_save(mount, tmp_path):
    with treevault.open(tmp_path / "export" / "vault") as vault:
        vault.save("run", weights(0))
    with treevault.open(mount("a", read_only=True)) as vault:
        np.testing.assert_equal(vault.load("run"), weights(0))
        assert vault.verify().ok
        with pytest.raises(treevault.Forbidden):
            vault.save("run", weights(1))


@pytest.mark.fuse
def test_no_call_takes_a_lock(mount, tmp_path):
    place = mount("a", locks=False)
    with treevault.open(place) as vault:
        for step in range(3):
            vault.save("run", weights(step), tags=["prod"])
        vault.delete("run@0"), vault.fork("run", "other"), vault.gc()
        assert vault.verify().ok and next(vault.follow("run")).step == 2
    assert treevault.recover(place).checkpoints == 3
    assert not (tmp_path / "locked").exists()
    with open(place / "treevault.json", "r+b") as file, pytest.raises(OSError):
        fcntl.lockf(file, fcntl.LOCK_EX)
    assert (tmp_path / "locked").exists()


@pytest.mark.fuse
def test_a_write_error_that_comes_late_fails_the_save_and_keeps_the_last_step(mount, tmp_path):
    with treevault.open(mount("a", capacity=24 << 20)) as vault:
        vault.set_retention("run", keep_last=1)
        vault.save("run", weights(0, 1 << 20))
        with pytest.raises(treevault.StorageFull):
            vault.save("run", weights(1, 25 << 20))
        np.testing.assert_equal(vault.load("run"), weights(0, 1 << 20))
        vault.save("run", weights(2, 1 << 20))
    with treevault.open(tmp_path / "export" / "vault") as vault:
        np.testing.assert_equal(vault.load("run"), weights(2, 1 << 20))
        assert vault.verify().ok


@pytest.fixture
def relay(fake_gcs, monkeypatch):
    with closing(Relay(fake_gcs.port)) as relay:
        monkeypatch.setenv("GOOGLE_BASE_URL", f"http://127.0.0.1:{relay.port}")
        yield relay


def test_a_store_that_ignores_conditional_writes_is_refused_by_name(fake_gcs, relay):
    def unconditional(method, path, headers, body, pass_on=relay.pass_on):
        del headers["x-goog-if-generation-match"]
        return pass_on(method, path, headers, body)

    location, relay.pass_on = fake_gcs.location(), unconditional
    for _ in range(2):
        with (
            pytest.raises(treevault.RepositoryError, match=f"{location}.*conditional"),
            treevault.open(location) as vault,
        ):
            vault.save("run", weights(0))


def test_an_archived_object_stops_neither_gc_nor_other_saves(fake_gcs, relay, clock):
    def archive(method, path):
        if method == "GET" and unquote(path).endswith(archived):
            return refusal(403, "InvalidObjectState")

    location, base = fake_gcs.location(), weights(0, 400_000)
    files = open_backend(location)
    with treevault.open(location) as vault:
        vault.save("old", {"base": base, "head": weights(1, 400_000)})
        vault.fork("old", "kept")
    archived, relay.fault, clock.ahead = tuple(files.keys("packs")), archive, 90 * 86400
    with treevault.open(location) as vault:
        with pytest.raises(Unreadable, match=r"packs/\w+ is in an archive.*InvalidObjectState"):
            vault.load("old")
        for run in ("new", "kept"):
            vault.save(run, {"base": base})
            np.testing.assert_equal(vault.load(run), {"base": base})
        vault.set_retention("job", keep_last=1)
        for step in range(4):
            vault.save("job", weights(10 + step, 400_000))
        vault.gc()
        live = {key: stat for key, stat in files.listing("packs").items() if key not in archived}
        assert sum(stat.size for stat in live.values()) < 3.2 * 400_000
        vault.delete_run("old"), vault.delete("kept@0"), vault.gc()
        assert not set(archived) & set(files.keys("packs"))
