import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import treevault
from tests.storage.places import contents, delete, load, save
from treevault_schemas.errors import InvalidInput, RepositoryError
from treevault_storage.maintenance.destroy import destroy
from treevault_storage.recover import recover
from treevault_storage.repository import Repository

TREE = {"w": b"weights"}


def snapshot(root):
    return {path: path.is_file() and path.read_bytes() for path in Path(root).rglob("*")}


def test_every_file_follows_the_umask_so_that_a_group_can_share_a_directory(directory):
    before = os.umask(0o002)
    try:
        save(directory.open(), "r", TREE)
    finally:
        os.umask(before)
    modes = {path: path.stat().st_mode & 0o777 for path in Path(directory.location).rglob("*")}
    assert {path: mode for path, mode in modes.items() if mode not in (0o664, 0o775)} == {}


def test_no_file_is_ever_renamed_over_another(directory, monkeypatch):
    """NFS gives a host that has the old file open a stale handle."""
    replace = os.replace

    def onto_nothing(source, target):
        assert not os.path.exists(target)
        replace(source, target)

    monkeypatch.setattr(os, "replace", onto_nothing)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: save(directory.open(), f"r{n}", TREE, tags=("t",)), range(8)))
    assert len(contents(directory.open())) == 8


def test_many_may_create_one_repository_at_once(place):
    with ThreadPoolExecutor(6) as pool:
        taken = pool.map(lambda _: save(place.open(), "r", TREE).step, range(6))
        assert sorted(taken) == list(range(6))


def test_a_newer_format_is_refused_untouched(directory):
    save(directory.open(), "r", TREE)
    directory.close()
    directory.put("treevault.json", b'{"format": 4}')
    before = snapshot(directory.location)
    for use in (Repository, recover):
        with pytest.raises(RepositoryError, match=r"format 4.*upgrade"):
            use(directory.location)
    assert snapshot(directory.location) == before


def test_other_files_in_the_directory_are_never_touched(directory):
    theirs = [
        "model.pt",
        "blobs/ab/notes",
        "packs/a",
        "log/train.log",
        "manifests/a.json",
        "runs/tb/events",
        "tmp/x.part",
    ]
    for name in theirs:
        (path := Path(directory.location, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    repository = directory.open()
    save(repository, "r", TREE, tags=("x",))
    delete(repository, "r", force=True)
    directory.close()
    assert recover(directory.location).damaged == 0
    repository = directory.open()
    repository.gc()
    assert repository.verify().ok
    assert [Path(directory.location, name).read_text() for name in theirs] == theirs


@pytest.mark.parametrize(
    "name", ["log/000000000001.json", "treevault.json", f"blobs/aa/{'a' * 64}", f"packs/{'a' * 48}"]
)
def test_a_directory_whose_files_have_our_names_is_refused_untouched(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = snapshot(tmp_path)
    with pytest.raises(RepositoryError):
        Repository(tmp_path)
    assert snapshot(tmp_path) == before


def test_without_create_nothing_is_made(tmp_path):
    with pytest.raises(RepositoryError, match="no repository at"):
        Repository(tmp_path / "typo", create=False)
    assert not snapshot(tmp_path)


def test_a_directory_can_be_moved_and_named_anything(tmp_path):
    with Repository(tmp_path / "a" / "b") as repository:
        save(repository, "r", TREE)
    moved = (tmp_path / "a" / "b").rename(tmp_path / "100% é?mode=ro #1 \udcff")
    with Repository(moved, create=False) as repository:
        assert load(repository, "r") == TREE
        repository.ping()
    with pytest.raises(RepositoryError, match="closed"):
        repository.runs()


@pytest.mark.parametrize(("location", "message"), [("ftp://b", "s3://"), ("", "a directory or")])
def test_a_malformed_location_is_refused(tmp_path, monkeypatch, location, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidInput, match=message):
        Repository(location)
    assert not snapshot(tmp_path)


def test_reading_where_there_is_no_vault_makes_nothing_and_warns_once(tmp_path, caplog):
    with treevault.open(typo := tmp_path / "typo") as vault:
        assert vault.runs() == []
        for call in (vault.load, vault.delete_run, vault.inspect):
            with pytest.raises(treevault.NotFound):
                call("gpt2")
        assert vault.gc().blobs == 0 and vault.verify().ok
    assert not snapshot(tmp_path)
    assert [(r.levelname, str(typo) in r.message) for r in caplog.records] == [("WARNING", True)]


def test_a_first_save_gives_no_warning_and_an_earlier_reader_sees_it(place, caplog):
    reader = place.open()
    save(place.open(), "r", TREE)
    assert load(reader, "r") == TREE and not caplog.records


def test_a_process_cannot_write_into_a_vault_that_was_made_anew_in_its_place(directory):
    save(stale := directory.open(), "old", TREE)
    shutil.rmtree(directory.location)
    save(directory.open(), "new", TREE)
    with pytest.raises(RepositoryError, match="replaced since it was opened; open it again"):
        save(stale, "old", TREE, inline=True)
    assert list(contents(directory.open())) == ["new@0"] and directory.open().verify().ok


def test_destroying_leaves_only_other_files(place, repository):
    save(repository, "r", TREE), repository.gc()
    place.put("notes.txt", b"mine")
    repository.close(), destroy(place.files)
    assert not (place.packs() or place.log_files() or place.files.get("treevault.json"))
    assert place.files.get("notes.txt") == b"mine"


def test_a_store_that_ignores_conditional_writes_is_refused_by_name(place, monkeypatch):
    add = type(place.files).add
    monkeypatch.setattr(type(place.files), "add", lambda *args: add(*args) or True)
    with pytest.raises(RepositoryError, match=f"{place.location} ignores conditional writes"):
        save(place.open(), "r", TREE)
    assert not (place.log_files() or place.files.get("treevault.json"))
