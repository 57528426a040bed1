import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from tests.storage.places import contents, delete, load, save
from treevault_schemas.errors import InvalidInput, RepositoryError
from treevault_storage.repository import Repository
from treevault_storage.upkeep.recover import recover

TREE = {"w": b"weights"}


def snapshot(root):
    return {path: path.is_file() and path.read_bytes() for path in Path(root).rglob("*")}


def test_sqlite_uses_a_rollback_journal_and_syncs_all_it_can(directory):
    def pragmas(tx):
        names = ("journal_mode", "synchronous")
        return [tx.connection.exec_driver_sql(f"PRAGMA {name}").scalar() for name in names]

    assert directory.open()._ledger.catalog.read(pragmas) == ["persist", 3]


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
    directory.files.put("treevault.json", b'{"format": 3}')
    before = snapshot(directory.location)
    for use in (Repository, recover):
        with pytest.raises(RepositoryError, match=r"format 3.*upgrade"):
            use(directory.location)
    assert snapshot(directory.location) == before


def test_a_catalog_of_another_release_is_refused_until_it_is_rebuilt(place, repository):
    save(repository, "r", TREE)
    sql = "UPDATE treevault_version SET version_num = '0003'"
    repository._ledger.catalog.write(lambda tx: tx.command(sql))
    with pytest.raises(RepositoryError, match=r"another release.*treevault recover"):
        place.open()
    recover(place.location, place.catalog)
    assert load(place.open(), "r") == TREE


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
    directory.lose_catalog()
    assert recover(directory.location).damaged == 0
    repository = directory.open()
    repository.gc()
    assert repository.verify().ok
    assert [Path(directory.location, name).read_text() for name in theirs] == theirs


@pytest.mark.parametrize(
    "name", ["catalog.sqlite", "treevault.json", f"blobs/aa/{'a' * 64}", f"packs/{'a' * 48}"]
)
def test_a_directory_whose_files_have_our_names_is_refused_untouched(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(tmp_path / name)) as theirs:
        theirs.execute("CREATE TABLE books (title)")
    before = snapshot(tmp_path)
    with pytest.raises(RepositoryError):
        Repository(tmp_path)
    assert snapshot(tmp_path) == before


def test_without_create_nothing_is_made(tmp_path):
    with pytest.raises(RepositoryError, match="no repository at"):
        Repository(tmp_path / "typo", create=False)
    assert not snapshot(tmp_path)


def test_a_catalog_of_another_repository_is_refused(new_place, tmp_path):
    mine, other, unborn = new_place(), new_place(), new_place()
    save(mine.open(), "r", TREE)
    other.open()
    theirs = other.catalog or f"sqlite:///{other.location}/catalog.sqlite"
    for use, place in [(Repository, mine), (recover, mine), (Repository, unborn)]:
        with pytest.raises(RepositoryError, match="belongs to another repository"):
            use(place.location, theirs)
    assert load(mine.open(), "r") == TREE


@pytest.mark.parametrize("in_its_place", [False, True])
def test_a_restored_copy_cannot_take_over_the_catalog_of_production(tmp_path, in_its_place):
    production, drill, aside = (tmp_path / name for name in ("production", "drill", "aside"))
    catalog = f"sqlite:///{tmp_path}/catalog.db"
    with Repository(production, catalog) as repository:
        save(repository, "r", TREE, 1, tags=("prod",))
        shutil.copytree(production, drill)
        save(repository, "r", {"w": b"new"}, 2, tags=("prod",))
        save(repository, "r", {"w": b"newer"}, 3)
        before = contents(repository)
    if in_its_place:  # As on another machine, under the same path.
        production.rename(aside), (drill := drill.rename(production))
    with pytest.raises(RepositoryError, match=r"another repository|ahead of the files"):
        Repository(drill, catalog)
    with pytest.raises(RepositoryError, match="empty database"):
        recover(drill, catalog)
    assert recover(drill, f"sqlite:///{tmp_path}/empty.db").checkpoints == 1
    if in_its_place:
        drill.rename(tmp_path / "drill"), aside.rename(production)
    with Repository(production, catalog) as repository:
        assert contents(repository) == before


def test_a_directory_is_known_to_its_catalog_under_another_path(tmp_path):
    catalog = f"sqlite:///{tmp_path}/catalog.db"
    with Repository(tmp_path / "vault", catalog) as repository:
        save(repository, "r", TREE)
    (tmp_path / "mount").symlink_to(tmp_path / "vault")
    with Repository(tmp_path / "mount", catalog) as repository:
        assert load(repository, "r") == TREE


def test_namespaces_share_a_database_and_nothing_else(new_place, tmp_path):
    first, second = new_place(), new_place()
    first.catalog = second.catalog = first.catalog or f"sqlite:///{tmp_path}/shared.db"
    one, two = first.open(namespace="one"), second.open(namespace="two")
    save(one, "r", TREE)
    assert (contents(two), save(two, "s", TREE).new_bytes) == ({}, len(TREE["w"]))
    recover(first.location, first.catalog)
    first.open().destroy()
    assert not first.packs() and first.files.get("treevault.json") is None
    assert list(contents(second.open())) == ["s@0"]


def test_a_directory_can_be_moved_and_named_anything(tmp_path):
    with Repository(tmp_path / "a" / "b") as repository:
        save(repository, "r", TREE)
    moved = (tmp_path / "a" / "b").rename(tmp_path / "100% é?mode=ro #1 \udcff")
    with Repository(moved, create=False) as repository:
        assert load(repository, "r") == TREE
        repository.ping()
    with pytest.raises(RepositoryError, match="closed"):
        repository.runs()


@pytest.mark.parametrize(
    ("location", "catalog", "message"),
    [
        ("ftp://bucket", None, "s3://"),
        ("", None, "a directory or"),
        ("vault", "mysql://me:hunter2@127.0.0.1/db", "a catalog is postgresql://"),
        ("vault", "postgresql://me:a@hunter2@127.0.0.1/db", "%40"),
        ("vault", "password=hunter2", "a catalog is postgresql://"),
    ],
)
def test_a_malformed_location_or_catalog_is_refused(
    tmp_path, monkeypatch, location, catalog, message
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidInput, match=message) as caught:
        Repository(location, catalog)
    assert "hunter2" not in str(caught.value)
    assert not snapshot(tmp_path)
