import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from tests.storage.places import load, save
from treevault_schemas.errors import InvalidInput, RepositoryError
from treevault_schemas.refs import Ref
from treevault_storage import migrations, tables
from treevault_storage.recover import recover
from treevault_storage.repository import Repository

TREE = {"w": b"weights"}


def snapshot(root):
    return {path: path.is_file() and path.read_bytes() for path in Path(root).rglob("*")}


def test_the_migrations_give_the_tables(repository):
    def differences(tx):
        options = {"version_table": migrations.VERSION_TABLE}
        return compare_metadata(
            MigrationContext.configure(tx.connection, opts=options), tables.metadata
        )

    assert repository._catalog.read(differences) == []
    assert ScriptDirectory(str(Path(migrations.__file__).parent)).get_heads() == [migrations.HEAD]


def test_sqlite_uses_a_rollback_journal_and_syncs_all_it_can(directory):
    settings = directory.open()._catalog.read(
        lambda tx: (tx.value("PRAGMA journal_mode"), tx.value("PRAGMA synchronous"))
    )
    assert settings == ("persist", 3)


def test_many_may_create_one_repository_at_once(place):
    with ThreadPoolExecutor(6) as pool:
        taken = pool.map(lambda _: save(place.open(), "r", TREE).step, range(6))
        assert sorted(taken) == list(range(6))


def test_a_newer_format_is_refused_untouched(directory):
    save(directory.open(), "r", TREE)
    directory.close()
    directory.files.put("treevault.json", b'{"format": 2}')
    before = snapshot(directory.location)
    for use in (Repository, recover):
        with pytest.raises(RepositoryError, match=r"format 2.*upgrade"):
            use(directory.location)
    assert snapshot(directory.location) == before


def test_a_newer_catalog_is_refused(place, repository):
    repository._catalog.write(
        lambda tx: tx.run("UPDATE treevault_version SET version_num = '0002'")
    )
    for use in (Repository, recover):
        with pytest.raises(RepositoryError, match="newer treevault"):
            use(place.location, place.catalog)


def test_other_files_in_the_directory_are_never_touched(directory):
    theirs = ["model.pt", "blobs/ab/notes", "manifests/a.json", "runs/tb/events", "tmp/x.part"]
    for name in theirs:
        (path := Path(directory.location, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    repository = directory.open()
    save(repository, "r", TREE, tags=("x",))
    repository.delete(Ref("r"), force=True)
    directory.lose_catalog()
    assert recover(directory.location).damaged == 0
    repository = directory.open()
    repository.gc()
    assert repository.verify().ok
    assert [Path(directory.location, name).read_text() for name in theirs] == theirs


@pytest.mark.parametrize("name", ["catalog.sqlite", "treevault.json", f"blobs/aa/{'a' * 64}"])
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
        ("gs://bucket", None, "a directory or s3://"),
        ("", None, "a directory or s3://"),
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
