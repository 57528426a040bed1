"""Damage to the log: one file loses nothing, and more is reported and costs no pack."""

import shutil
from pathlib import Path

import pytest

from tests.storage.places import contents, delete, hashes_of, large, load, save, snapshot
from treevault_schemas.errors import RepositoryError
from treevault_schemas.runs.refs import Ref
from treevault_schemas.tree.types import Description
from treevault_storage.layout import DAMAGED, LOG, SNAPSHOTS, SPARES
from treevault_storage.log import snapshots
from treevault_storage.recover import Recovered, recover

A, B, C = ({"w": large(n), "b": b"bias"} for n in range(3))
HARM = {
    "flipped": lambda place, key: place.flip_bit(key, 40),
    "flipped length": lambda place, key: place.flip_bit(key, 5),
    "cut short": lambda place, key: place.put(key, place.files.get(key)[:30]),
    "emptied": lambda place, key: place.put(key, b""),
    "removed": lambda place, key: place.files.remove([key]),
}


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
        contents(repository),
    )


def fill(repository):
    repository.put_type("demo.State", Description("dataclass", ("step",)))
    repository.set_retention("planned", {"keep_last": 2})
    repository.set_retention("r", {"keep_every": 10, "metric": "loss", "mode": "max"})
    save(repository, "r", A, 20, metrics={"loss": 1.0}, tags=("moved", "gone"))
    save(repository, "r", {"zeros": bytes(70_000)}, 30, metrics={"loss": 2.0}, width=4)
    repository.fork(Ref("r", 20), "fork"), repository.rename("fork", "other")
    snapshot(repository)
    save(repository, "other", B), repository.rollback(Ref("other", 20))
    repository.tag(Ref("r", 30), "moved")
    repository.untag("r", "gone")
    repository.change_settings(lambda settings: settings.put("quota", 5))
    return all_said_by(repository)


def test_recovering_a_sound_repository_changes_nothing(place, repository):
    before = fill(repository)
    for _ in range(2):
        assert recover(place.location) == Recovered(2, 3, 1, 1, 0)
    assert all_said_by(place.open()) == all_said_by(repository) == before


@pytest.mark.parametrize("harm", HARM)
def test_any_one_damaged_file_of_the_log_loses_nothing(directory, tmp_path, harm):
    before = fill(directory.open())
    directory.close()
    keys = directory.log_files()
    assert len(keys) >= 10
    for number, key in enumerate(keys):
        snapshots._pieces.clear()
        HARM[harm](copy := directory.copy_to(tmp_path / str(number)), key)
        repository = copy.open()
        assert all_said_by(repository) == before, key
        assert repository.verify().ok, key
        save(repository, "new", C)
        assert load(copy.open(), "new") == C
        copy.close()


@pytest.mark.parametrize("harm", HARM)
def test_verify_mends_the_log_so_that_a_second_file_may_be_damaged(directory, harm):
    before = fill(directory.open())
    directory.close()
    for folder, first in [(SNAPSHOTS, 0), (SNAPSHOTS, 1), (LOG, 0), (LOG, 1)]:
        HARM[harm](directory, sorted(directory.files.keys(folder))[first])
        assert directory.open().verify().ok
        snapshots._pieces.clear()
        assert all_said_by(directory.open()) == before


@pytest.mark.parametrize("spares", [True, False])
def test_a_lost_end_is_reported_and_its_packs_are_kept(place, repository, spares, clock):
    for tree in (A, B, C):
        save(repository, "r", tree)
    repository.tag(Ref("r", 0), "prod")
    place.close()
    packs = place.packs()
    place.files.remove(place.entries()[-3:] + ([] if spares else place.files.keys(SPARES)))
    if spares:
        with pytest.raises(RepositoryError, match=r"ends at entry 2.*treevault recover"):
            place.open()
    assert recover(place.location) == Recovered(1, 1, 0, 0, 3 * spares, 4)
    clock.ahead += 30 * 86400
    save(repository := place.open(), "s", A), repository.gc()
    assert set(packs) <= set(place.packs()) and load(repository, "r") == A
    (problem,) = [text for text in repository.verify().problems if DAMAGED not in text]
    assert sum(key in problem for key in packs) == 4


def test_a_lost_end_that_wrote_no_pack_is_reported_too(place, repository):
    save(repository, "r", A)
    repository.tag(Ref("r"), "prod"), repository.fork(Ref("r"), "tuned")
    place.close()
    place.files.remove(place.entries()[-2:])
    with pytest.raises(RepositoryError, match="had reached entry 4"):
        place.open()
    assert recover(place.location).damaged == 2
    assert not place.open().verify().ok


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_running_process_notices_an_older_copy_that_is_put_back(directory, tmp_path, goes_on):
    save(repository := directory.open(), "r", A)
    older = directory.copy_to(tmp_path / "older")
    save(repository, "new", B)
    if goes_on:
        save(older.open(), "other", C)
    shutil.rmtree(directory.location), shutil.copytree(older.location, directory.location)
    before = directory.log_files(), directory.packs()
    for call in (repository.runs, lambda: delete(repository, "r"), repository.gc):
        with pytest.raises(RepositoryError, match="open it again"):
            call()
    assert "open it again" in repository.verify().problems[0]
    assert (directory.log_files(), directory.packs()) == before
    older.close()


@pytest.mark.parametrize(("here", "there"), [(6, 3), (3, 3), (4, 6), (2, 70)])
@pytest.mark.parametrize("spares", [True, False])
def test_two_copies_that_are_synced_together_are_reported_and_keep_their_packs(
    directory, tmp_path, here, there, spares
):
    """As a sync tool does it: no file is overwritten, and a clash gets another name."""
    save(directory.open(), "base", A)
    directory.close()
    other = directory.copy_to(tmp_path / "other")
    for place, run, count in [(directory, "desk", here), (other, "laptop", there)]:
        repository = place.open()
        for step in range(count):
            save(repository, run, {"w": f"{run} {step}".encode()}, inline=True)
        place.close()
    for file in filter(Path.is_file, list(Path(other.location).rglob("*"))):
        to = Path(directory.location, file.relative_to(other.location))
        if to.exists() and to.read_bytes() != file.read_bytes():
            to = to.with_stem(f"{to.stem} (conflicted copy)")
        to.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, to)
    packs = directory.packs()
    if spares:
        with pytest.raises(RepositoryError, match="mixes two copies"):
            directory.open()
    else:
        directory.files.remove(directory.files.keys(SPARES))
    assert recover(directory.location).unexplained in (here, there)
    (repository := directory.open()).gc()
    assert directory.packs() == packs and not repository.verify().ok
    assert len(contents(repository)) in (1 + here, 1 + there)


def test_packs_without_a_log_are_no_empty_repository(place, repository):
    save(repository, "r", A)
    place.close()
    place.files.remove(place.log_files())
    with pytest.raises(RepositoryError, match="treevault recover"):
        place.open()
    assert recover(place.location) == Recovered(0, 0, 0, 0, 1, 2)
    place.open().gc()
    assert place.large_chunks() == hashes_of(A)


def test_a_rewritten_pack_outlives_the_entries_that_told_of_it(place, repository):
    save(repository, "a", A | {"more": large(9)}), save(repository, "b", A)
    kept = place.entries()
    delete(repository, "a"), repository.gc(), place.close()
    place.files.remove([key for key in place.entries() if key not in kept])
    recover(place.location)
    (repository := place.open()).gc()
    assert load(repository, "b") == A


def test_without_both_copies_of_a_piece_nothing_is_guessed(directory):
    save(repository := directory.open(), "r", A), snapshot(repository)
    directory.close(), directory.files.remove(directory.files.keys(SNAPSHOTS))
    snapshots._pieces.clear()
    for call in (lambda: load(directory.open(), "r"), lambda: recover(directory.location)):
        with pytest.raises(RepositoryError, match=r"both copies of .* restore"):
            call()
    assert directory.large_chunks() == hashes_of(A)


def test_a_lost_marker_is_written_again(place, repository):
    save(repository, "r", A)
    place.close()
    place.files.remove(["treevault.json"])
    with pytest.raises(RepositoryError, match="treevault recover"):
        place.open()
    recover(place.location)
    assert load(place.open(), "r") == A


def test_there_is_nothing_to_recover_where_there_is_no_repository(tmp_path):
    with pytest.raises(RepositoryError, match="no repository"):
        recover(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("older_log", [False, True])
def test_without_the_logs_folder_the_last_snapshot_comes_back(directory, tmp_path, older_log):
    save(repository := directory.open(), "r", A), snapshot(repository)
    older = directory.copy_to(tmp_path / "older")
    save(repository, "r", B), snapshot(repository)
    repository.tag(Ref("r"), "one"), repository.tag(Ref("r"), "two")
    directory.close()
    shutil.rmtree(Path(directory.location, LOG))
    if older_log:
        shutil.copytree(Path(older.location, LOG), Path(directory.location, LOG))
    snapshots._pieces.clear()
    assert recover(directory.location) == Recovered(1, 2, 0, 0, 2)
    assert load(directory.open(), "r") == B


def test_a_recovery_can_be_undone_when_the_missing_files_turn_up(directory, tmp_path):
    before = fill(directory.open())
    directory.close()
    for folder in (LOG, SPARES):
        Path(directory.location, folder).rename(tmp_path / folder)
    assert recover(directory.location).checkpoints == 0
    (repository := directory.open()).gc()
    repository.close()
    (set_aside,) = Path(directory.location, DAMAGED).iterdir()
    shutil.copytree(set_aside, directory.location, dirs_exist_ok=True)
    shutil.copytree(tmp_path / LOG, Path(directory.location, LOG), dirs_exist_ok=True)
    snapshots._pieces.clear()
    assert all_said_by(directory.open()) == before
