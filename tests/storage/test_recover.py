import shutil
import tracemalloc
from pathlib import Path

import pytest

from tests.storage.places import contents, delete, hashes_of, large, load, save, steps
from treevault_schemas.errors import RepositoryError
from treevault_schemas.runs.refs import Ref
from treevault_schemas.tree.types import Description
from treevault_storage.layout import DAMAGED, LOG, listing
from treevault_storage.upkeep.housekeeping import Housekeeping
from treevault_storage.upkeep.recover import Recovered, recover

A, B, C = ({"w": large(n), "b": b"bias"} for n in range(3))


def all_said_by(repository):
    runs = repository.runs().items
    return (
        runs,
        [repository.checkpoints(run.name) for run in runs],
        [repository.retention(run) for run in ("r", "planned")],
        repository.checkpoint(Ref("r", "best")),
        repository.types(),
        repository.trash(),
        repository.events(),
        repository.settings(),
        repository.summary(),
        contents(repository),
    )


@pytest.mark.parametrize("snapshot", [False, True])
def test_everything_comes_back_from_the_files(place, repository, snapshot):
    repository.put_type("demo.State", Description("dataclass", ("step",)))
    repository.set_retention("planned", {"keep_last": 2})
    repository.set_retention("r", {"keep_every": 10, "metric": "loss", "mode": "max"})
    save(repository, "r", A, 20, metrics={"loss": 1.0}, tags=("moved", "gone"))
    save(repository, "r", {"zeros": bytes(70_000)}, 30, metrics={"loss": 2.0}, width=4)
    if snapshot:
        repository._ledger.snapshot()
    save(repository, "r", C, 10, meta={"rolled": "back"})
    repository.fork(Ref("r", 20), "fork"), repository.rename("fork", "other")
    save(repository, "other", B), repository.rollback(Ref("other", 20))
    repository.label(Ref("other"), {"mmlu": 0.3}, {"note": "x"})
    repository.tag(Ref("r", 30), "moved")
    repository.untag("r", "gone")
    repository.change_settings(lambda settings: settings.put("quota", 5))
    before = all_said_by(repository)
    place.lose_catalog()
    with pytest.raises(RepositoryError, match="treevault recover"):
        place.open()
    for _ in range(2):
        assert recover(place.location, place.catalog) == Recovered(2, 4, 1, 1, 0)
    repository = place.open()
    assert all_said_by(repository) == before
    repository.undelete(Ref("other"))
    assert (repository.gc().blobs, repository.verify().ok) == (0, True)
    assert (load(repository, "other"), save(repository, "new", A).new_bytes) == (B, 0)


def test_what_was_removed_stays_gone_though_gc_never_ran(place, repository, monkeypatch):
    monkeypatch.setattr(Housekeeping, "sweep", lambda self: None)
    repository.set_retention("retained", {"keep_last": 1})
    for tree in (A, C, A, B):
        save(repository, "retained", tree)
        for run in ("overwritten", "deleted"):
            save(repository, run, tree, 1, overwrite=True)
    delete(repository, "deleted@1")
    place.lose_catalog()
    recover(place.location, place.catalog)
    repository = place.open()
    assert contents(repository) == {"overwritten@1": (B, ()), "retained@3": (B, ())}
    repository.gc()
    assert place.large_chunks() == hashes_of(B)


@pytest.mark.parametrize("snapshot", [False, True])
def test_a_stale_catalog_does_not_open_until_it_is_rebuilt(place, repository, snapshot):
    save(repository, "r", A, 1)
    save(repository, "r", C, 2)
    restore = place.back_up_catalog()
    repository = place.open()
    repository.tag(Ref("r", 1), "prod")
    save(repository, "new", A)
    save(repository, "r", B, 2, overwrite=True)
    if snapshot:
        repository._ledger.snapshot()
    before = contents(repository)
    restore()
    with pytest.raises(RepositoryError, match=r"stale.*treevault recover"):
        place.open()
    recover(place.location, place.catalog)
    repository = place.open()
    assert contents(repository) == before and repository.verify().ok


@pytest.mark.parametrize("whose", ["own", "another's", "in a snapshot"])
def test_a_catalog_that_goes_back_under_a_running_process_is_noticed(directory, whose):
    save(repository := directory.open(), "r", A)
    file = Path(directory.location, "catalog.sqlite")
    old = file.read_bytes()
    save(repository if whose == "own" else directory.open(), "new", B)
    if whose == "in a snapshot":
        save(other := directory.open(), "new", A)
        other._ledger.snapshot()
    file.write_bytes(old)
    log = listing(directory.files, LOG)
    for call in (
        lambda: repository.checkpoint(Ref("new")),
        lambda: save(repository, "r", C, inline=True),
        lambda: delete(repository, "r"),
        repository.runs,
        repository.gc,
    ):
        with pytest.raises(RepositoryError, match="stale"):
            call()
    assert "stale" in repository.verify().problems[0]
    assert listing(directory.files, LOG) == log


def test_a_sound_catalog_makes_up_for_a_damaged_log(place, repository):
    save(repository, "r", A), save(repository, "r", B, tags=("prod",))
    before = contents(repository)
    place.close()
    place.flip_bit(listing(place.files, LOG)[-1], 200)
    assert recover(place.location, place.catalog) == Recovered(1, 2, 1, 0, 0)
    assert contents(place.open()) == before


def test_a_snapshot_of_large_records_takes_little_memory(place, repository):
    meta = {"notes": "x" * 900_000}
    for step in range(24):
        save(repository, "r", {"w": b"%d" % step}, meta=meta, inline=True)
    tracemalloc.start()
    try:
        repository._ledger.snapshot()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 18_000_000  # The records have 22 MB.
    place.lose_catalog()
    assert recover(place.location, place.catalog) == Recovered(1, 24, 0, 0, 0)
    assert place.open().checkpoint(Ref("r")).meta == meta


def test_one_damaged_copy_of_a_snapshot_loses_nothing(place, repository):
    save(repository, "r", A), save(repository, "r", B)
    repository._ledger.snapshot()
    place.lose_catalog()
    place.flip_bit(next(key for key in listing(place.files, LOG) if "snapshot" in key), 200)
    assert recover(place.location, place.catalog) == Recovered(1, 2, 0, 0, 0)


@pytest.mark.parametrize("step", [0, 1, 2])
def test_with_no_catalog_a_damaged_entry_loses_only_its_own_change(place, repository, step):
    for tree in (A, B, C):
        save(repository, "r", tree, inline=True)
    place.lose_catalog()
    packs = place.packs()
    place.flip_bit(key := listing(place.files, LOG)[step], 200)
    assert recover(place.location, place.catalog) == Recovered(1, 2, 0, 0, 1)
    repository = place.open()
    assert contents(repository) == {
        f"r@{n}": (tree, ()) for n, tree in enumerate((A, B, C)) if n != step
    }
    assert place.files.get(key.replace("log/", "damaged/"))
    repository.gc()
    assert {key.rpartition("/")[2][:48] for key in place.packs()} == {key[6:] for key in packs}
    (problem,) = repository.verify().problems
    assert "damaged/" in problem and save(repository, "r", B).step == max(steps(repository, "r"))


@pytest.mark.parametrize("kept", [0, 1, 3])
def test_a_sound_catalog_makes_up_for_the_lost_end_of_the_log(place, repository, kept):
    save(repository, "r", A), save(repository, "r", B, tags=("prod",))
    save(repository, "r", C), save(repository, "s", {"w": b"last"})
    before = contents(repository)
    place.close()
    place.files.remove(listing(place.files, LOG)[kept:])
    assert recover(place.location, place.catalog) == Recovered(2, 4, 1, 0, 0)
    (repository := place.open()).gc()
    assert contents(repository) == before and repository.verify().ok


@pytest.mark.parametrize("saves", [0, 2])
def test_a_sound_catalog_is_better_than_no_log_whatever_packs_there_are(directory, saves):
    (repository := directory.open()).change_settings(lambda settings: settings.put("quota", 5))
    repository.set_retention("r", {"keep_last": 5})
    for tree in (A, B)[:saves]:
        save(repository, "r", tree)
    directory.close()
    directory.files.remove(listing(directory.files, LOG) + directory.packs()[:1])
    assert recover(directory.location).checkpoints == saves
    assert directory.open().setting("quota") == 5


def test_older_files_that_are_put_back_win_over_the_catalog(directory, tmp_path):
    save(repository := directory.open(), "r", A)
    older = directory.copy_to(tmp_path / "older")
    save(repository, "r", B), delete(repository, "r@0"), repository.gc()
    directory.close()
    shutil.copy(Path(directory.location, "catalog.sqlite"), older.location)
    assert recover(older.location) == Recovered(1, 1, 0, 0, 0)
    assert contents(older.open()) == {"r@0": (A, ())}
    older.close()


def test_packs_without_a_log_or_a_catalog_are_no_empty_repository(place, repository):
    save(repository, "r", A)
    place.lose_catalog()
    place.files.remove(listing(place.files, LOG))
    with pytest.raises(RepositoryError, match="treevault recover"):
        place.open()
    assert recover(place.location, place.catalog).damaged == 1
    place.open().gc()
    assert place.large_chunks() == hashes_of(A)


def test_a_rewritten_pack_outlives_the_entry_that_told_of_it(place, repository):
    save(repository, "a", A | {"more": large(9)}), save(repository, "b", A), delete(repository, "a")
    repository.gc()
    place.lose_catalog()
    (key,) = [key for key in listing(place.files, LOG) if b"repacked/" in place.files.get(key)]
    place.flip_bit(key, 200)
    assert recover(place.location, place.catalog).damaged == 1
    place.files.remove(listing(place.files, DAMAGED))
    (repository := place.open()).gc()
    assert load(repository, "b") == A and repository.verify().ok


def test_a_lost_marker_is_written_again(place, repository):
    save(repository, "r", A)
    place.close()
    place.files.remove(["treevault.json"])
    with pytest.raises(RepositoryError, match="treevault recover"):
        place.open()
    recover(place.location, place.catalog)
    assert load(place.open(), "r") == A


@pytest.mark.parametrize("kept", [0, 50, 9000])
def test_a_damaged_sqlite_file_is_replaced(directory, kept):
    save(directory.open(), "r", A)
    directory.close()
    file = Path(directory.location, "catalog.sqlite")
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(RepositoryError, match="treevault recover"):
        directory.open()
    recover(directory.location)
    assert load(directory.open(), "r") == A


@pytest.mark.slow
def test_a_repository_moves_from_sqlite_to_postgresql(directory, postgres):
    save(directory.open(), "r", A, tags=("prod",))
    directory.close()
    directory.catalog = postgres.database()
    recover(directory.location, directory.catalog)
    save(repository := directory.open(), "r", B)
    assert load(repository, "r@prod") == A
    directory.catalog = None
    with pytest.raises(RepositoryError, match="stale"):
        directory.open()


def test_there_is_nothing_to_recover_where_there_is_no_repository(tmp_path):
    with pytest.raises(RepositoryError, match="no repository"):
        recover(tmp_path)
    assert not list(tmp_path.iterdir())
