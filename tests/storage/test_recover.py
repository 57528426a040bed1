from pathlib import Path

import pytest

from tests.storage.places import contents, hashes_of, key_of, large, load, save, steps
from treevault_schemas.checkpoints import Retention
from treevault_schemas.descriptions import Description
from treevault_schemas.errors import RepositoryError
from treevault_schemas.refs import Ref
from treevault_storage.housekeeping import Housekeeping
from treevault_storage.layout import manifest_key
from treevault_storage.recover import Recovered, recover

A, B, C = ({"w": large(n), "b": b"bias"} for n in range(3))


def all_said_by(repository):
    runs = repository.runs().items
    return (
        runs,
        [repository.checkpoints(run.name) for run in runs],
        [repository.retention(run) for run in ("r", "planned")],
        repository.checkpoint(Ref("r", "best")),
        repository.types(),
        contents(repository),
    )


def test_everything_comes_back_from_the_files(place, repository):
    repository.put_type("demo.State", Description("dataclass", ("step",)))
    repository.set_retention("planned", Retention(keep_last=2))
    repository.set_retention("r", Retention(keep_every=10, metric="loss", mode="max"))
    save(repository, "r", A, 20, metrics={"loss": 1.0}, tags=("moved", "gone"))
    save(repository, "r", {"zeros": bytes(70_000)}, 30, metrics={"loss": 2.0}, planes=4)
    save(repository, "r", C, 10, meta={"rolled": "back"})
    save(repository, "other", A)
    repository.tag(Ref("r", 30), "moved")
    repository.untag("r", "gone")
    before = all_said_by(repository)
    place.lose_catalog()
    with pytest.raises(RepositoryError, match="treevault recover"):
        place.open()
    for _ in range(2):
        assert recover(place.location, place.catalog) == Recovered(2, 4, 1, 1, 0)
    repository = place.open()
    assert all_said_by(repository) == before
    assert (repository.gc().blobs, repository.verify(full=False).ok) == (0, True)
    assert save(repository, "r", A).new_bytes == 0


def test_deleted_and_overwritten_checkpoints_stay_gone_though_gc_never_ran(
    place, repository, monkeypatch
):
    monkeypatch.setattr(Housekeeping, "sweep", lambda self: None)
    for run in ("overwritten", "deleted"):
        for tree in (A, C, A, B):
            save(repository, run, tree, 1, overwrite=True)
    repository.delete(Ref("deleted", 1))
    place.lose_catalog()
    recover(place.location, place.catalog)
    repository = place.open()
    assert contents(repository) == {"overwritten@1": (B, ())}
    repository.gc()
    assert (place.blobs(), len(place.manifests())) == (hashes_of(B), 1)


def test_a_stale_catalog_collects_nothing_until_it_is_rebuilt(place, repository):
    save(repository, "r", A, 1)
    save(repository, "r", C, 2)
    restore = place.back_up_catalog()
    repository = place.open()
    save(repository, "new", A)
    save(repository, "r", B, 2, overwrite=True)
    restore()
    repository = place.open()
    repository.delete(Ref("r", 1))
    with pytest.raises(RepositoryError, match="stale"):
        repository.gc()
    assert "stale" in repository.verify().problems[0]
    place.close()
    assert place.blobs() >= hashes_of(A, B)
    recover(place.location, place.catalog)
    repository = place.open()
    assert contents(repository) == {"new@0": (A, ()), "r@2": (B, ())}
    assert repository.verify().ok


def test_a_damaged_manifest_is_set_aside_with_its_blobs(place, repository):
    save(repository, "r", A)
    broken = save(repository, "r", B)
    place.flip_bit(manifest_key(broken.id), 200)
    place.lose_catalog()
    assert recover(place.location, place.catalog) == Recovered(1, 1, 0, 0, 1)
    repository = place.open()
    assert (steps(repository, "r"), repository.gc().blobs) == ([0], 0)
    assert place.files.get(f"damaged/{broken.id}.json") and place.files.get(key_of(B["w"]))
    assert "damaged/" in repository.verify().problems[0]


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


def test_a_repository_moves_from_sqlite_to_postgresql(directory, postgres):
    save(directory.open(), "r", A, tags=("prod",))
    directory.lose_catalog()
    directory.catalog = postgres.database()
    recover(directory.location, directory.catalog)
    assert load(directory.open(), "r@prod") == A


def test_there_is_nothing_to_recover_where_there_is_no_repository(tmp_path):
    with pytest.raises(RepositoryError, match="no repository"):
        recover(tmp_path)
    assert not list(tmp_path.iterdir())
