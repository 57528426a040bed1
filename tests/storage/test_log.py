"""The log as a sorted map, and the threads of one process on it."""

import builtins
import errno
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.storage.places import delete, large, load, save, snapshot, steps
from treevault_schemas.errors import Conflict, Unavailable
from treevault_schemas.runs.refs import Ref
from treevault_storage.backends import directory as local
from treevault_storage.log import snapshots, state
from treevault_storage.log.records import Records


def insert(name, error=None):
    def write(records):
        records.put(f"test/{name}", 1)
        if error:
            raise error
        return name

    return write


def names(repository):
    return repository._log.read(lambda records: records.keys("test/"))


def all_at_once(log, functions):
    """Their futures, after all have had to wait for one commit."""
    busy = threading.Event()

    def block(records):
        busy.set()
        while len(log._queues[os.getpid()][1]) < len(functions):
            time.sleep(0.001)

    log.start()
    with ThreadPoolExecutor(len(functions) + 1) as pool:
        pool.submit(log.change, block)
        busy.wait()
        return [pool.submit(log.change, function) for function in functions]


def test_waiting_writers_share_an_entry_and_fail_alone(place, repository):
    a, b, c = all_at_once(repository._log, [insert("a"), insert("b", Conflict("no")), insert("c")])
    assert (a.result(), type(b.exception()), c.result()) == ("a", Conflict, "c")
    assert len(place.entries()) == 2 and names(place.open()) == ["a", "c"]


def test_ctrl_c_undoes_its_change_and_delays_nobody(repository):
    with pytest.raises(KeyboardInterrupt):
        repository._log.change(insert("a", KeyboardInterrupt()))
    repository._log.change(insert("b"))
    assert names(repository) == ["b"]


def test_ctrl_c_in_one_thread_loses_no_other_threads_change(repository):
    errors = [KeyboardInterrupt()]

    def interrupted_once(name):
        return lambda records: insert(name, errors and errors.pop())(records)

    futures = all_at_once(repository._log, [interrupted_once(name) for name in "abc"])
    done = [future.result() for future in futures if not future.exception()]
    assert len(done) == 2 and names(repository) == done


def test_a_signal_handler_may_save_in_the_middle_of_a_commit(repository):
    handled = []

    def interrupted(records):
        if not handled:
            handled.append(save(repository, "r", {"w": b"w"}))
        return insert("a")(records)

    repository.create()
    repository._log.change(interrupted)
    assert (names(repository), load(repository, "r")) == (["a"], {"w": b"w"})


def test_the_records_behave_like_a_dict_through_snapshots(directory, monkeypatch):
    monkeypatch.setattr(snapshots, "PIECE_BYTES", 1000)
    dice, model, repositories = random.Random(0), {}, [directory.open(), directory.open()]

    def change(records):
        for _ in range(dice.randrange(12)):
            key = dice.choice(["a", "b", "é"]) * dice.randint(1, 3) + dice.choice("01234")
            assert records.get(f"test/{key}") == model.get(key)
            model[key] = dice.choice([None, dice.randint(1, 9)])
            records.put(f"test/{key}", model[key])
            after, limit = dice.choice(["", *model]), dice.choice([None, 1, 3])
            present = sorted(item for item in model.items() if item[1])
            later = [item for item in present if item[0] > after]
            earlier = [item for item in present[::-1] if item[0] < after or not after]
            assert list(records.scan("test/", after, limit)) == later[:limit]
            assert list(records.scan("test/", after, limit, reverse=True)) == earlier[:limit]

    repositories[0].create()
    for _ in range(150):
        (repository := dice.choice(repositories))._log.change(change)
        if dice.random() < 0.2:
            snapshot(repository)
    pieces = repository._log.state.snapshot.pieces
    assert 3 < len(pieces) == len(directory.files.keys("snapshots")) // 2


def test_the_work_of_a_save_a_list_and_a_sweep_does_not_grow_with_the_repository(
    directory, monkeypatch
):
    """Counted in records that are read."""
    repository, counted = directory.open(), []
    repository.set_retention(
        "r", {"keep_last": 2, "keep_every": 2, "keep_best": 2, "metric": "m", "mode": "min"}
    )
    get, scan = Records.get_text, state.State.scan
    monkeypatch.setattr(Records, "get_text", lambda *a: counted.append(1) or get(*a))
    monkeypatch.setattr(state.State, "scan", lambda *a: (counted.append(1) or r for r in scan(*a)))

    def grow_to(count):
        for step in range(2 * len(steps(repository, "r")), 2 * count, 2):
            save(repository, "r", {"w": b"%d" % step}, step, metrics={"m": 1.0}, inline=True)
        repository.gc()

    def work(seed, step):
        counted.clear()
        save(repository, "r", {"w": large(seed)}, step, metrics={"m": 2.0})
        save(repository, "other", {"w": large(-seed)}), delete(repository, "other", trash=False)
        repository._housekeeping.sweep()
        repository.runs(), repository.checkpoints("r", limit=3)
        repository.checkpoint(Ref("r", "best"))
        return len(counted)

    grow_to(10), work(10, 20), grow_to(12)
    few = work(11, 24)
    grow_to(100)
    assert work(12, 200) < few * 1.1


def test_a_writer_that_was_paused_past_the_logs_memory_does_not_guess(directory, monkeypatch):
    monkeypatch.setattr(state, "REMEMBERED_COMMITS", 3)
    (paused := directory.open()).create()
    other, add = directory.open(), local.Directory.add

    def pause_after_adding(*args):
        monkeypatch.setattr(local.Directory, "add", add)
        added = add(*args)
        for name in "bcde":
            other._log.change(insert(name))
        snapshot(other)
        return added

    monkeypatch.setattr(local.Directory, "add", pause_after_adding)
    with pytest.raises(Unavailable, match="no longer says whether"):
        paused._log.change(insert("a"))


def test_a_mount_that_remembers_absent_names_still_gives_the_newest_save(directory, monkeypatch):
    """As on a FUSE mount, only an attempt to create the name makes the client ask again."""
    absent, link = set(), os.link

    def remembering(path, *args):
        if path in absent or (type(path) is str and not os.path.exists(path)):
            absent.add(path)
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", path)
        return builtins.open(path, *args)

    monkeypatch.setattr(local, "open", remembering, raising=False)
    monkeypatch.setattr(os, "link", lambda source, name: absent.discard(name) or link(source, name))
    reader = directory.open()
    assert absent and reader.runs().items == []
    hidden, _ = absent.copy(), absent.clear()
    save(writer := directory.open(), "r", {"w": b"1"})
    save(writer, "r", {"w": b"2"})
    absent |= hidden | {f"{directory.location}/{key}" for key in directory.entries()}
    assert load(reader, "r") == {"w": b"2"}


def test_without_hard_links_or_folder_syncs_writers_still_take_turns(directory, monkeypatch):
    fsync = os.fsync

    def no_links(*args):
        raise OSError(errno.EPERM, "Operation not permitted")

    def only_files(file):
        if os.path.isdir(f"/proc/self/fd/{file}"):
            raise OSError(errno.EINVAL, "Invalid argument")
        fsync(file)

    monkeypatch.setattr(os, "link", no_links)
    monkeypatch.setattr(os, "fsync", only_files)
    with ThreadPoolExecutor(6) as pool:
        taken = pool.map(lambda n: save(directory.open(), "r", {"n": b"%d" % n}).step, range(18))
        assert sorted(taken) == list(range(18))
    (repository := directory.open()).gc()
    assert len(directory.entries()) == 1 and repository.verify().ok
    assert len(steps(directory.open(), "r")) == 18
