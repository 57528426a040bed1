"""What the tests run in processes of their own: `python -m tests.storage.programs NAME …`."""

import multiprocessing
import os
import random
import shutil
import sys
import threading
from contextlib import suppress
from pathlib import Path

import treevault
from tests.storage.places import LONG, delete, large, load, save, steps
from treevault_schemas.errors import Forbidden, NotFound, RepositoryError, StorageFull
from treevault_storage.repository import Repository

ROUNDS = 100 if LONG else 6
TREES = [{"a": large(n), "b": large((n + 1) % 5)} for n in range(5)]


def work(repository, number):
    """Saves to a run that all share, while fighting over a few chunks that keep being collected."""
    dice = random.Random(number)
    for round in range(ROUNDS):
        save(repository, "shared", {"by": f"{number} {round}".encode()}, inline=True)
        tree = dice.choice(TREES)
        save(repository, "contested", tree, dice.randrange(3), overwrite=True)
        with suppress(NotFound):
            assert load(repository, "contested") in TREES
        with suppress(NotFound):
            delete(repository, f"contested@{dice.randrange(3)}")
        repository.gc()


def alone(location, *numbers):
    with Repository(location) as repository:
        for number in numbers:
            work(repository, int(number))


def forking(location, *numbers):
    """The children use the parent's Repository, forked while a thread is writing through it."""
    repository, done = Repository(location), threading.Event()
    repository.set_retention("busy", {"keep_last": 1})

    def keep_busy():
        while not done.is_set():
            save(repository, "busy", {"w": b"w"}, inline=True)

    (thread := threading.Thread(target=keep_busy)).start()
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=work, args=(repository, int(n))) for n in numbers[1:]]
    for child in children:
        child.start()
    done.set()
    thread.join()
    work(repository, int(numbers[0]))
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * len(children)


def forking_s3(location):
    repository = Repository(location)
    if os.fork() == 0:
        try:
            save(repository, "r", TREES[0])
        except RepositoryError as error:
            os._exit(0 if "spawn" in str(error) else 1)
        os._exit(1)
    assert os.wait()[1] == 0
    save(repository, "r", TREES[0])


def fill(location):
    """`location` is on a small file system."""
    repository, saved = Repository(location), []
    for inline, size in [(False, 1 << 20), (True, 70_000), (True, 100)]:
        with suppress(StorageFull):
            while True:
                tree = {"w": large(len(saved), size)}
                save(repository, "r", tree, len(saved), inline=inline, tags=(f"t{len(saved)}",))
                saved.append(tree)
    repository.close()
    with suppress(OSError), open(f"{location}/theirs", "ab", 0) as theirs:
        while True:
            theirs.write(bytes(4096))
    assert shutil.disk_usage(location).free == 0

    repository = Repository(location)
    assert len(saved) > 3 and steps(repository, "r") == list(range(len(saved)))
    assert [load(repository, f"r@{step}") for step in range(len(saved))] == saved
    assert repository.verify().ok
    for step in (0, 1):
        delete(repository, f"r@{step}", force=True)
    save(repository, "r", tree := {"w": large(-1000, 1 << 20)})
    assert load(repository, "r") == tree and repository.verify().ok
    assert os.path.getsize(f"{location}/treevault.tmp/reserve-23") > 0


def other_program_writes(location):
    with suppress(OSError), open(f"{location}/theirs", "ab", 0) as theirs:
        while True:
            theirs.write(bytes(4096))


def delete_again_and_again(location):
    """Another program takes whatever space becomes free."""
    repository = Repository(location)
    for step in range(12):
        save(repository, "r", {"w": large(step, 500_000)})
    for step in range(11):
        other_program_writes(location)
        delete(repository, f"r@{step}")
        other_program_writes(location)
        assert repository.gc().nbytes >= 500_000
    assert load(repository, "r") == {"w": large(11, 500_000)} and repository.verify().ok


def out_of_inodes(location):
    repository = Repository(location)
    for _ in range(3):
        with suppress(StorageFull):
            while True:
                save(repository, "r", {"w": os.urandom(100)}, inline=True)
        saved = steps(repository, "r")
        assert len(saved) > 10
        for step in saved:
            delete(repository, f"r@{step}", trash=False)
            repository.gc()
    assert repository.verify().ok


def inodes_taken_by_another_program(location):
    def take_inodes():
        with suppress(OSError):
            while True:
                open(f"{location}/theirs-{os.urandom(8).hex()}", "x").close()

    with Repository(location) as repository:
        for step in range(12):
            save(repository, "r", {"w": large(step)})
    for step in range(11):
        take_inodes()
        with Repository(location) as repository:
            delete(repository, f"r@{step}")
            take_inodes()
            assert repository.gc().blobs == 2
    assert load(Repository(location), "r") == {"w": large(11)}


def trash_makes_room(location):
    """Of 8 MB, four deletions of 1.5 MB each are in the trash."""
    with treevault.open(location) as vault:
        for step in range(4):
            vault.save("old", large(step, 1_500_000))
        for step in range(4):
            vault.delete(f"old@{step}")
        with suppress(StorageFull):
            vault.save("hopeless", large(9, 20_000_000))
        assert len(vault.trash()) == 4 and not vault.runs()
        lazy = vault.load(vault.undelete("old@0")[0], lazy=True)
        vault.delete("old@0")
        with suppress(StorageFull):  # Only the trash that is being read would make enough room.
            vault.save("hopeless", large(9, 6_500_000))
        assert len(vault.trash()) == 4 and not vault.runs()
        del lazy
        vault.save("new", large(10, 2_500_000))
        assert [d.checkpoints[0].step for d in vault.trash()] == [2, 3, 0]


def refused_saves_purge_nothing(location):
    from tests.servers import Server

    with treevault.open(location) as vault:
        for step in range(4):
            vault.save("old", large(step, 1_500_000))
        vault.save("run", 0, step=7, tags=["prod"]), vault.delete_run("old")
    with Server(Path(location)) as server:
        for place in (location, server.url):
            with treevault.open(place) as vault:
                for refused in (
                    {"step": 7},
                    {"step": 7, "overwrite": True},
                    {"parent": "nothing@1"},
                    {"files": {"large": os.urandom(9_000_000)}},
                ):
                    with suppress(StorageFull, treevault.Conflict, treevault.NotFound):
                        vault.save("run", large(9, 3_000_000), **refused)
                    assert len(vault.trash()) == 1 and vault.load("run") == 0, (place, refused)
        with treevault.open(server.url) as vault:
            vault.save("run", large(9, 3_000_000), step=7, overwrite=True, force=True)
            assert [deletion.cause for deletion in vault.trash()] == ["overwrite"]


def many_threads_need_the_trash(location):
    with treevault.open(location) as vault:
        for round in range(4):
            vault.save("old", large(round, 30_000_000)), vault.delete_run("old")
            free = shutil.disk_usage(location).free
            vault.save("new", large(-round - 1, free + 5_000_000))
            vault.delete_run("new"), vault.gc()


def dead_bytes_beside_live_ones(location):
    repository = Repository(location)
    save(repository, "r", {"w": large(0, 2_000_000), "opt": large(1, 2_000_000)})
    save(repository, "r", tree := {"w": large(0, 2_000_000)})
    other_program_writes(location)
    delete(repository, "r@0"), repository.gc()
    assert shutil.disk_usage(location).free > 1_500_000
    assert load(repository, "r") == tree and repository.verify().ok


def read_only_format_1(location):
    from tests.storage.test_format1 import check_values

    with treevault.open(location) as vault:
        check_values(vault)
        with suppress(Forbidden):
            vault.save("plain", {"w": 1})
            raise AssertionError("it should have been refused")


def read_only(location):
    with Repository(location) as repository:
        assert load(repository, "r") == TREES[0]
        assert repository.verify().ok
        for change in (
            lambda: save(repository, "r", TREES[1]),
            lambda: delete(repository, "r"),
        ):
            with suppress(Forbidden):
                change()
                raise AssertionError("it should have been refused")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
