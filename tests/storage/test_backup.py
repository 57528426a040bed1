"""The recipe of docs/runs.md, while a job keeps saving and retention keeps deleting."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import treevault
from tests.storage.places import contents, large, save
from treevault_schemas.runs.refs import parse_ref


def tree_at(step):
    return {"frozen": large(-1), "trained": large(step + 2)}


@contextmanager
def training(repository):
    repository.set_retention("r", {"keep_last": 3})
    save(repository, "r", tree_at(0), 0, tags=("prod",))
    stop = threading.Event()

    def train():
        for step in itertools.takewhile(lambda _: not stop.is_set(), itertools.count(1)):
            save(repository, "r", tree_at(step), step)
            repository.gc()

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(train)
        try:
            yield
        finally:
            stop.set()
        job.result()


def check(repository):
    found = contents(repository)
    assert found["r@0"][1] == ("prod",)
    assert all(tree == tree_at(parse_ref(ref).at) for ref, (tree, _) in found.items())
    assert repository.verify().ok


def test_a_copy_of_a_live_repository_is_whole_and_restores(directory, tmp_path):
    with (
        training(directory.open()),
        treevault.open(directory.location) as vault,
        treevault.open(tmp_path / "backup") as backup,
    ):
        for _ in range(8):
            vault.copy(backup)
    with treevault.open(tmp_path / "backup") as backup, treevault.open(tmp_path / "new") as new:
        backup.copy(new)
        check(new.store)
