import contextlib
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.storage.places import (
    LONG,
    cut,
    hashes_of,
    large,
    load,
    new_id,
    read,
    save,
    send,
    steps,
)
from treevault_schemas.checkpoints import Collected, Commit, Retention
from treevault_schemas.errors import MissingBlobs, NotFound, Unavailable
from treevault_schemas.refs import Ref
from treevault_schemas.store import HOLD_SECONDS
from treevault_storage import sweeper
from treevault_storage.blobs import Blobs

A = {"shared": large(0), "own": large(1)}
B = {"shared": large(0), "own": large(2)}
EXPIRY = HOLD_SECONDS + 10


def test_gc_frees_exactly_what_nothing_uses(place, repository):
    save(repository, "a", A)
    save(repository, "b", B)
    repository.delete(Ref("a"))
    assert repository.gc() == Collected(1, len(A["own"]))
    assert repository.gc() == Collected(0, 0)
    assert (place.blobs(), load(repository, "b")) == (hashes_of(B), B)


def leave_by_delete(repository):
    repository.delete(Ref("r", 0))
    save(repository, "r", B)


def leave_by_overwrite(repository):
    save(repository, "r", B, 0, overwrite=True)


def leave_by_retention(repository):
    repository.set_retention("r", Retention(keep_last=1))
    save(repository, "r", B)


@pytest.mark.parametrize("leave", [leave_by_delete, leave_by_overwrite, leave_by_retention])
@pytest.mark.parametrize("closing", [False, True])
def test_space_comes_back_within_a_minute_or_by_close(place, repository, sweep_due, leave, closing):
    save(repository, "r", A)
    leave(repository)
    if closing:
        repository.close()
    else:
        sweep_due(time.monotonic() + 15)
    assert (place.blobs(), len(place.manifests())) == (hashes_of(B), 1)


def test_the_background_thread_frees_an_abandoned_upload(place, sweep_due, monkeypatch):
    monkeypatch.setattr(sweeper, "sweep_due", sweep_due)
    monkeypatch.setattr(sweeper, "SOON_SECONDS", 0)
    repository, upload = place.open(), new_id()
    send(repository, upload, cut(A)[1])
    assert place.blobs()
    repository.release(upload)
    while place.blobs():
        time.sleep(0.05)


def test_a_script_that_never_closes_frees_space_when_it_exits(directory):
    save(directory.open(), "r", A)
    script = """
import sys
from treevault_schemas.refs import Ref
from treevault_storage.repository import Repository
Repository(sys.argv[1]).delete(Ref("r"))
assert "alembic" not in sys.modules, "a current catalog needs no Alembic"
"""
    subprocess.run([sys.executable, "-c", script, directory.location], check=True)
    assert not directory.blobs()


def test_an_upload_holds_its_blobs_until_it_expires(place, repository, clock, sweep_due):
    (content, chunks), upload = cut(A), new_id()
    send(repository, upload, chunks)
    for _ in range(2):
        clock.ahead += HOLD_SECONDS - 60
        assert repository.gc().blobs == 0
        repository.renew(upload)
    clock.ahead += EXPIRY
    sweep_due(time.monotonic() + 45)
    assert not place.blobs()
    with pytest.raises(MissingBlobs, match="expired"):
        repository.commit(upload, Commit("r"), content)


def test_blobs_that_a_save_will_reuse_outlive_their_checkpoint(repository):
    save(repository, "old", A)
    (content, _), upload = cut(A), new_id()
    assert repository.missing(upload, content.blobs) == []
    repository.delete(Ref("old"))
    assert repository.gc().blobs == 0
    repository.commit(upload, Commit("new"), content)
    assert load(repository, "new") == A


@pytest.mark.parametrize("expires", [False, True])
def test_a_lease_holds_a_deleted_checkpoint_until_it_ends(place, repository, clock, expires):
    save(repository, "r", A)
    other, lease = place.open(), new_id()
    content = repository.lease(lease, Ref("r")).content
    other.delete(Ref("r"))
    assert other.gc().blobs == 0
    assert read(repository, content) == A
    if expires:
        clock.ahead += EXPIRY
    else:
        repository.release(lease)
    assert other.gc().blobs == 2


@pytest.mark.parametrize("inline", [False, True])
def test_a_save_that_stalls_past_its_upload_never_commits_what_gc_took(
    place, repository, clock, monkeypatch, inline
):
    write = Blobs.write

    def stall(*args):
        monkeypatch.setattr(Blobs, "write", write)
        written = write(*args)
        clock.ahead += EXPIRY
        assert place.open().gc().blobs == 2
        return written

    monkeypatch.setattr(Blobs, "write", stall)
    if inline:
        with pytest.raises(MissingBlobs):
            save(repository, "r", A, inline=True)
        assert not place.manifests()
    else:
        save(repository, "r", A)
        assert load(repository, "r") == A


def test_blobs_that_a_dead_gc_had_marked_are_stored_again(place, repository, clock, monkeypatch):
    save(repository, "r", A)
    repository.delete(Ref("r"))
    remove = type(place.files).remove

    def die(backend, keys):
        remove(backend, keys[:1])
        raise Unavailable("gone")

    with monkeypatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr(type(place.files), "remove", die)
        repository.gc()
    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(save, repository, "r", A)
        if place.files.late_removal:  # A request that timed out may still land.
            with pytest.raises(TimeoutError):
                saving.result(0.3)
            clock.ahead += place.files.late_removal
        assert saving.result().new_bytes == 2 * len(A["own"])
    assert repository.gc().blobs == 0
    assert load(repository, "r") == A


def test_gc_beside_saves_loads_and_deletes_never_takes_a_needed_blob(place):
    """Few distinct blobs, so that each is freed and wanted again all the time."""
    repositories, stop = [place.open(), place.open()], threading.Event()
    trees = [{"a": large(n), "b": large((n + 1) % 6)} for n in range(6)]

    def churn(number):
        dice, repository = random.Random(number), repositories[number % 2]
        for _ in range(300 if LONG else 20):
            tree = dice.choice(trees)
            save(repository, f"r{number}", tree, inline=dice.random() < 0.5)
            assert load(repository, f"r{number}") == tree
            with contextlib.suppress(NotFound):
                assert load(repository, f"r{dice.randrange(3)}") in trees
            repository.delete(Ref(f"r{number}"))

    def collect(repository):
        freed = 0
        while not stop.wait(0.005):
            freed += repository.gc().blobs
            assert repository.verify().ok
        return freed

    with ThreadPoolExecutor(5) as pool:
        collectors = [pool.submit(collect, repository) for repository in repositories]
        try:
            list(pool.map(churn, range(3)))
        finally:
            stop.set()
        assert sum(collector.result() for collector in collectors) > 0
    repositories[0].gc()
    assert (place.blobs(), place.manifests(), steps(repositories[0], "r0")) == (set(), set(), [])
