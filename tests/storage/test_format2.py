"""Repositories that format 2 wrote, which every later release has to open whole."""

import errno
import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import treevault
from tests.servers import Server
from tests.storage.faults import Disk, operations, write_image
from treevault_storage.old_formats import format2

FIXTURE = Path(__file__).with_name("format2")


def tree(step):
    weights = np.arange(20_000, dtype="float32")
    weights[: 10 * step] = -step
    return {"w": weights, "opt": (np.full(3, step), {7: None}), "name": "é"}


def write(folder):
    """Make the fixture: compressed chunks, patches, a rewritten pack, a file, labels and a fork."""
    with treevault.open(folder, compress=True) as vault:
        noise = np.random.default_rng(0).random(2000)
        vault.save("gone", {"noise": noise, "small": tree(1)["opt"]})
        vault.set_retention("run", keep_last=5, keep_best=1, metric="loss")
        for step in (1, 2, 3):
            vault.save("run", tree(step), step=step, metrics={"loss": abs(step - 2)})
        vault.add_files("run@3", {"config.json": b"{}"})
        vault.tag("run@1", "prod")
        vault.fork("run@2", "fork")
        vault.delete_run("gone")
        vault.gc()


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "copy")


def files_in(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def check_values(vault):
    for ref, step in {"run@3": 3, "run@best": 2, "run@prod": 1, "fork": 2}.items():
        np.testing.assert_equal(vault.load(ref), tree(step))
    assert {run.name for run in vault.runs()} - {"new"} == {"fork", "run"}
    assert dict(vault.files("run@3")) == {"config.json": b"{}"}
    assert vault.checkpoints("fork")[0].parent == "run@2"
    assert vault.retention("run").keep_last == 5
    assert [event.kind for event in vault.history("gone")][:2] == ["saved", "deleted"]
    assert vault.verify().ok


@pytest.mark.parametrize("lost", [None, "catalog.sqlite", "treevault.json"])
def test_it_opens_with_all_its_values_and_the_upgrade_moves_no_pack(copy, lost):
    packs = files_in(copy / "packs")
    if lost:
        (copy / lost).unlink()
    if lost == "treevault.json":
        assert treevault.recover(copy).checkpoints == 4
    with treevault.open(copy) as vault, treevault.open(copy) as reader:
        check_values(vault)
        assert vault.save("new", tree(2)).new_bytes == 0
        assert vault.save("run", tree(4)).step == 4
        check_values(vault)
        np.testing.assert_equal(reader.load("run"), tree(4))
    assert json.loads((copy / "treevault.json").read_text())["format"] == 3
    assert packs.items() <= files_in(copy / "packs").items()


def test_reading_changes_nothing(copy):
    before = files_in(copy)
    with treevault.open(copy) as vault:
        check_values(vault)
    assert files_in(copy) == before


def test_many_may_upgrade_it_at_once(copy):
    def save(_):
        with treevault.open(copy) as vault:
            return vault.save("new", 1).step

    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(save, range(6))) == list(range(6))
    with treevault.open(copy) as vault:
        check_values(vault)
    assert len([log for log in (copy / "log").iterdir() if any(log.glob("*"))]) == 1


def test_a_change_by_the_old_release_during_the_upgrade_is_kept(copy):
    def meanwhile(name, args, do):
        entry = copy / format2.entry_key(12)
        if name == "link" and args[1] == str(entry) and not entry.exists():
            entry.write_bytes(format2.sealed({"number": 12, "records": {"setting/late": 1}}))
        return do()

    with treevault.open(copy) as vault:
        with operations(meanwhile):
            vault.save("new", 1)
        assert vault.store.setting("late") == 1
        check_values(vault)
    # The old release looks for the entry after its last, and stops when it finds one.
    assert [path.name for path in (copy / "log").glob("*.json")] == ["000000000013.json"]


def test_on_a_disk_without_room_the_old_release_keeps_its_files(copy):
    before = files_in(copy)
    for allowed in itertools.count():
        writes = itertools.count()

        def full(name, args, do):
            if name == "pwrite" and next(writes) >= allowed:  # noqa: B023
                raise OSError(errno.ENOSPC, "No space left on device")
            return do()

        with operations(full), treevault.open(copy) as vault:
            with pytest.raises(treevault.StorageFull):
                vault.save("new", 1)
            if (copy / format2.entry_key(12)).exists():
                break
        assert files_in(copy) == before
    assert allowed > 20
    with treevault.open(copy) as vault:
        check_values(vault)


def test_a_damaged_log_is_refused_until_it_is_recovered(copy):
    (copy / format2.entry_key(9)).write_bytes(b"")
    with pytest.raises(treevault.RepositoryError, match=r"000000000009.json is gone or damaged"):
        treevault.open(copy)
    assert treevault.recover(copy).damaged == 1
    with treevault.open(copy) as vault:
        np.testing.assert_equal(vault.load("run@prod"), tree(1))


@pytest.mark.slow
def test_the_upgrade_survives_a_crash_at_any_operation(tmp_path):
    (top := tmp_path / "top").mkdir()
    shutil.copytree(FIXTURE, top / "vault")
    images = {}

    def around(name, args, do):
        if name not in ("stat", "scandir"):
            for names, data in [(True, True), (True, False), (False, False)]:
                images[tuple(disk.image(lambda: names, lambda: data).items())] = None  # noqa: B023
        return disk.synced(args[0]) if name == "fsync" else do()

    with closing(Disk(top)) as disk, operations(around), treevault.open(top / "vault") as vault:
        vault.set_retention("new", keep_last=1)
    assert len(images) > 10
    for image in images:
        shutil.rmtree(top)
        write_image(dict(image), top)
        with treevault.open(top / "vault") as vault:
            vault.save("new", 1)
            check_values(vault)


def test_a_service_opens_with_its_parts_projects_tokens_trash_and_history(tmp_path):
    data = shutil.copytree(FIXTURE.with_name("format2_service"), tmp_path / "data")
    token = "tv.vision.ci.e68f37cbf11230a454fa4ad9f34e72f0d2703bd19e0a379b"
    with Server(data, token="a" * 40) as server:
        with treevault.open(server.url, "a" * 40) as root:
            assert root.load("sharded")["w"].tolist() == np.arange(12).reshape(4, 3).tolist()
        with treevault.open(f"{server.url}/p/vision", token) as vault:
            assert [c.metrics["acc"] for c in vault.checkpoints("first")] == [
                0.1,
                0.2,
                0.3,
                0.4,
                0.5,
            ]
            assert vault.load(vault.checkpoints("tuned")[0].parent)["n"] == 2
            assert {event.actor for event in vault.history("first")} == {"ci"}
            assert [deletion.run for deletion in vault.trash()] == ["first", "gone"]
            vault.undelete("gone"), vault.undelete("first")
            assert (vault.load("gone@kept")["n"], vault.load("first@prod")["n"]) == (8, 6)
            assert vault.verify().ok


def test_a_copy_from_before_the_upgrade_that_is_put_over_the_vault_is_noticed(copy):
    with treevault.open(copy) as vault:
        vault.save("new", 1)
    shutil.copytree(FIXTURE, copy, dirs_exist_ok=True)
    with pytest.raises(treevault.RepositoryError, match="an older copy was put over it"):
        treevault.open(copy)
    with pytest.raises(treevault.RepositoryError, match="an older copy was put over it"):
        treevault.recover(copy)
    (copy / "treevault.json").unlink()
    treevault.recover(copy)
    with treevault.open(copy) as vault:
        assert vault.load("new") == 1
