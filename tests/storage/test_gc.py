import contextlib
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.storage.places import (
    LONG,
    commit,
    contents,
    delete,
    hashes_of,
    large,
    load,
    new_id,
    read,
    save,
    send,
    steps,
    stored,
)
from treevault_schemas.errors import Forbidden, MissingChunks, NotFound, StorageFull, Unavailable
from treevault_schemas.runs.refs import Ref
from treevault_schemas.runs.reports import Collected
from treevault_schemas.store import HOLD_SECONDS
from treevault_storage.maintenance import compaction, scheduler
from treevault_storage.packs.manifests import Manifests
from treevault_storage.packs.reader import Packs
from treevault_storage.upload import LocalUpload

A = {"shared": large(0), "own": large(1)}
B = {"shared": large(0), "own": large(2)}
EXPIRY = HOLD_SECONDS + 10


def once(monkeypatch, owner, name, *, before=None, after=None):
    """Run something around the next call of a method."""
    real = getattr(owner, name)

    def around(*args):
        monkeypatch.setattr(owner, name, real)
        before and before()
        result = real(*args)
        after and after()
        return result

    monkeypatch.setattr(owner, name, around)


def test_gc_frees_exactly_what_nothing_uses(place, repository):
    save(repository, "a", A)
    save(repository, "b", B)
    delete(repository, "a")
    before, collected = place.pack_bytes(), repository.gc()
    assert collected == Collected(2, before - place.pack_bytes())
    assert repository.gc() == Collected(0, 0)
    assert (place.large_chunks(), load(place.open(), "b")) == (hashes_of(B), B)
    assert stored(repository) == place.pack_bytes()
    assert save(repository, "c", A).new_bytes == len(A["own"])


def test_after_gc_the_packs_are_within_a_quarter_of_the_live_bytes(place, repository):
    dice, tree = random.Random(0), {str(n): large(n) for n in range(24)}
    repository.set_retention("r", {"keep_last": 1})
    for step in range(1, 13):
        tree |= {name: large(100 * step + int(name)) for name in dice.sample(sorted(tree), 3)}
        save(repository, "r", tree)
        repository.gc()
        assert place.pack_bytes() <= 1.25 * sum(map(len, tree.values()))
        assert load(repository, "r") == tree
    assert repository.verify().ok


def test_a_load_follows_a_pack_that_is_rewritten_under_it(place, repository):
    tree = {str(n): large(n) for n in range(4)}
    save(repository, "r", tree)
    reader = place.open()
    for _ in range(3):
        tree.popitem()
        save(repository, "r", tree, 0, overwrite=True)
        content = reader.lease(lease := new_id(), Ref("r")).content
        assert repository.gc().nbytes >= len(large(0))
        assert read(reader, content) == tree
        reader.release(lease)


def test_two_collectors_may_rewrite_one_pack_at_once(place, repository, monkeypatch):
    save(repository, "a", A), save(repository, "b", B), delete(repository, "a")
    once(monkeypatch, Packs, "rewrite", after=place.open().gc)
    repository.gc()
    assert (place.large_chunks(), load(repository, "b")) == (hashes_of(B), B)


def test_a_read_finds_a_rewritten_pack_that_another_thread_has_just_found(
    place, repository, monkeypatch
):
    save(repository, "a", A), save(repository, "b", B), delete(repository, "a")
    repository.gc()
    reader, content = place.open(), repository.manifest(Ref("b")).content
    once(monkeypatch, Packs, "_look_again", before=lambda: read(reader, content))
    assert read(reader, content) == B


def test_a_collector_whose_pack_another_has_rewritten_leaves_no_file(
    place, repository, monkeypatch
):
    save(repository, "a", A), save(repository, "b", B), delete(repository, "a")
    once(monkeypatch, Packs, "rewrite", before=place.open().gc)
    repository.gc()
    assert (place.large_chunks(), load(place.open(), "b")) == (hashes_of(B), B)


@pytest.mark.parametrize("count", [None, 100])
def test_a_read_that_fails_in_a_rewrite_does_not_become_damage(
    place, repository, monkeypatch, count
):
    """A stale NFS handle looks like a file that is gone, and an I/O error like one that ends."""
    save(repository, "a", A), save(repository, "b", B), delete(repository, "a")
    with monkeypatch.context() as patch:
        patch.setattr(type(place.files), "read_into", lambda *_: count and min(count, len(_[3])))
        repository.gc()
    assert load(repository, "b") == B


def test_a_save_does_not_reuse_a_range_that_a_rewrite_is_dropping(place, repository, monkeypatch):
    save(repository, "a", A), save(repository, "b", B), delete(repository, "a")
    once(monkeypatch, Packs, "rewrite", before=lambda: save(place.open(), "c", A))
    repository.gc()
    assert load(repository, "c") == A and repository.verify().ok


def leave_by_delete(repository):
    delete(repository, "r@0", trash=False)
    save(repository, "r", B)


def leave_by_retention(repository):
    repository.set_retention("r", {"keep_last": 1})
    save(repository, "r", B)


@pytest.mark.parametrize("leave", [leave_by_delete, leave_by_retention])
@pytest.mark.parametrize("closing", [False, True])
def test_space_comes_back_within_a_minute_or_by_close(place, repository, sweep_due, leave, closing):
    save(repository, "r", A)
    leave(repository)
    if closing:
        repository.close()
    else:
        sweep_due(time.monotonic() + 15)
    assert place.large_chunks() == hashes_of(B)


def test_the_background_thread_frees_an_abandoned_upload(place, sweep_due, monkeypatch):
    monkeypatch.setattr(scheduler, "sweep_due", sweep_due)
    monkeypatch.setattr(scheduler, "SOON_SECONDS", 0)
    repository, upload = place.open(), new_id()
    send(repository, upload, A)
    assert place.packs()
    repository.release(upload)
    while place.packs():
        time.sleep(0.05)


def test_a_script_that_never_closes_frees_space_when_it_exits(directory):
    save(directory.open(), "r", A)
    script = """
import sys
from treevault_schemas.runs.refs import Ref
from treevault_storage.repository import Repository
Repository(sys.argv[1]).delete([Ref("r")], trash=False)
"""
    subprocess.run([sys.executable, "-c", script, directory.location], check=True)
    assert not directory.packs()


@pytest.mark.slow
def test_a_script_s_last_background_save_commits_however_many_packs_it_has(directory):
    script = """
import sys, threading, treevault
from treevault_storage.packs.commit_checks import CommitChecks

vault, tree = treevault.open(sys.argv[1]), {}
for n in range(20):
    tree[str(n)] = bytes([n]) * 70_000
    vault.save("r", tree)
check = CommitChecks.check
CommitChecks.check = lambda *args: (threading.main_thread().join(), check(*args))
vault.save_async("r", tree, step=99)
"""
    subprocess.run([sys.executable, "-c", script, directory.location], check=True)
    assert directory.open().checkpoint(Ref("r")).step == 99


def test_the_log_stays_short_and_still_has_everything(place, repository, monkeypatch):
    monkeypatch.setattr(compaction, "ENTRIES_PER_SNAPSHOT", 4)
    repository.set_retention("r", {"keep_last": 2})
    for step in range(20):
        save(repository, "r", {"w": b"%d" % step}, inline=True)
        repository._housekeeping.sweep()
        assert len(place.files.keys("log")) <= 10
    assert repository.verify().ok and len(repository.events().items) == 39


def test_a_sweep_frees_space_though_a_snapshot_finds_none(place, repository, monkeypatch):
    def refuse(log):
        raise StorageFull("No space left on device")

    monkeypatch.setattr(compaction, "ENTRIES_PER_SNAPSHOT", 1)
    monkeypatch.setattr(compaction, "snapshot", refuse)
    save(repository, "a", A), delete(repository, "a", trash=False)
    repository._housekeeping.sweep()
    assert not place.packs()


def test_where_deletes_are_denied_sweeps_do_not_grow_the_log(place, repository, monkeypatch):
    def deny(backend, keys):
        raise Forbidden("AccessDenied")

    monkeypatch.setattr(compaction, "ENTRIES_PER_SNAPSHOT", 3)
    monkeypatch.setattr(type(place.files), "remove", deny)
    save(repository, "a", A), save(repository, "b", B), delete(repository, "a", trash=False)
    repository._housekeeping.sweep()
    files = place.files.keys("log")
    for _ in range(3):
        repository._housekeeping.sweep()
    assert sorted(place.files.keys("log")) == sorted(files) and load(repository, "b") == B


def test_an_upload_holds_its_packs_until_it_expires(place, repository, clock, sweep_due):
    content = send(repository, upload := new_id(), A)
    for _ in range(2):
        clock.ahead += HOLD_SECONDS - 60
        assert repository.gc().blobs == 0
        repository.renew(upload)
    clock.ahead += EXPIRY
    sweep_due(time.monotonic() + 45)
    assert not place.packs()
    with pytest.raises(MissingChunks, match="expired"):
        commit(repository, upload, content)


@pytest.mark.parametrize("run", ["old", "new"])
def test_chunks_that_a_save_will_reuse_outlive_their_checkpoint(repository, run):
    save(repository, "old", A)
    content = send(repository, upload := new_id(), A, run)
    delete(repository, "old")
    repository.gc()
    assert commit(repository, upload, content, run).new_bytes == 0
    assert load(repository, run) == A


@pytest.mark.parametrize("expires", [False, True])
def test_a_lease_holds_a_deleted_checkpoint_until_it_ends(place, repository, clock, expires):
    save(repository, "r", A)
    other, lease = place.open(), new_id()
    content = repository.lease(lease, Ref("r")).content
    delete(other, "r")
    assert other.gc().blobs == 0
    assert read(repository, content) == A
    if expires:
        clock.ahead += EXPIRY
    else:
        repository.release(lease)
    other.gc()
    assert not place.packs()


def test_a_load_that_a_delete_overtakes_before_its_manifest_is_read_leaves_nothing(
    place, repository, monkeypatch
):
    """A lease that fails is never released by its caller, so it must not fail here."""
    save(repository, "r", A)
    once(monkeypatch, Manifests, "text", before=lambda: (delete(repository, "r"), repository.gc()))
    assert load(repository, "r") == A
    repository.gc()
    assert not place.packs()


@pytest.mark.parametrize("inline", [False, True])
def test_a_save_that_stalls_past_its_upload_never_commits_what_gc_took(
    place, repository, clock, monkeypatch, inline
):
    def stall():
        clock.ahead += EXPIRY
        assert place.open().gc().blobs > 0

    once(monkeypatch, LocalUpload, "_store_manifest", after=stall)
    if inline:  # It still has its bytes, and writes them again.
        save(repository, "r", A, inline=True)
        assert load(repository, "r") == A
    else:
        with pytest.raises(MissingChunks):
            save(repository, "r", A)
        assert contents(repository) == {}


def test_a_small_save_whose_reused_chunk_gc_takes_writes_it_again(place, repository, monkeypatch):
    save(repository, "old", A)
    once(
        monkeypatch,
        LocalUpload,
        "_store_manifest",
        after=lambda: (delete(repository, "old"), repository.gc()),
    )
    assert save(repository, "r", A, inline=True).new_bytes == 2 * len(A["own"])
    assert load(repository, "r") == A


def test_packs_that_a_dead_gc_had_given_up_are_not_reused(place, repository, monkeypatch):
    save(repository, "r", A)
    delete(repository, "r")

    def die(backend, keys):
        raise Unavailable("gone")

    with monkeypatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr(type(place.files), "remove", die)
        repository.gc()
    assert save(repository, "r", A).new_bytes == 2 * len(A["own"])
    repository.gc()
    assert (load(repository, "r"), place.large_chunks()) == (A, hashes_of(A))


def test_gc_beside_saves_loads_and_deletes_never_takes_a_needed_chunk(place):
    """Few distinct chunks, so that each is freed and wanted again all the time."""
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
            delete(repository, f"r{number}")

    def collect(repository):
        freed = 0
        while not stop.wait(0.005):
            freed += repository.gc().blobs
            report = repository.verify()
            assert report.ok, report
        return freed

    with ThreadPoolExecutor(5) as pool:
        collectors = [pool.submit(collect, repository) for repository in repositories]
        try:
            list(pool.map(churn, range(3)))
        finally:
            stop.set()
        assert sum(collector.result() for collector in collectors) > 0
    repositories[0].gc()
    assert (place.packs(), steps(repositories[0], "r0")) == ([], [])


@pytest.mark.parametrize("days", [-8, 8])
def test_ages_go_by_the_stores_clock_and_not_by_a_machines(place, repository, monkeypatch, days):
    def with_wrong_clock(act):
        with monkeypatch.context() as patch:
            wrong = SimpleNamespace(time_ns=lambda: time.time_ns() + days * 86400 * 10**9)
            patch.setattr("treevault_storage.clock.time", wrong)
            act(other := place.open())
            other.close()

    save(repository, "r", A), save(repository, "s", A)
    content = send(repository, upload := new_id(), B)
    delete(repository, "r")
    with_wrong_clock(lambda other: delete(other, "s"))
    repository._housekeeping.sweep()
    assert [deletion.run for deletion in repository.trash()] == ["r", "s"]
    assert commit(repository, upload, content, "b").step == 0


def test_a_process_that_only_reads_removes_and_writes_nothing(place, repository, clock):
    save(repository, "r", A), save(repository, "kept", B), delete(repository, "r")
    repository.close()
    before = place.packs(), place.log_files()
    clock.ahead += 8 * 86400
    (reader := place.open()).runs(), reader.trash(), load(reader, "kept")
    reader.close()
    assert (place.packs(), place.log_files()) == before and not place.files.keys("holds")
    save(writer := place.open(), "kept", B)
    writer.close()
    assert place.large_chunks() == hashes_of(B)
