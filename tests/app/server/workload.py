"""Clients that save, load, delete and collect at random, and know what must be there."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

import treevault
from tests.app.server.probes import MiB, noise


def tree_of(seed):
    """Clients share some chunks and not others, so that gc has something to get wrong."""
    return {
        "seed": seed,
        "shared": noise(MiB // 8, seed % 5),
        "own": noise([100, MiB // 4, MiB, 5 * MiB][seed % 4], seed),
        "small": [noise(50, seed + i) for i in range(3)],
    }


def check_tree(loaded, seed):
    np.testing.assert_equal(
        loaded | {name: loaded[name].tobytes() for name in ("shared", "own")},
        (tree := tree_of(seed)) | {name: tree[name].tobytes() for name in ("shared", "own")},
    )


class Worker:
    """The only writer of its run. No call may fail: the client is to hide every restart."""

    def __init__(self, url, number):
        self.vault, self.run = treevault.open(url), f"run{number}"
        self.random, self.done = random.Random(number), Counter()
        self.acknowledged = {}

    def step(self):
        action = self.random.choices(["save", "load", "delete", "gc"], [8, 8, 4, 1])[0]
        if len(self.acknowledged) < 2:
            action = "save"
        elif len(self.acknowledged) > 6:
            action = "delete"
        if action == "save":
            seed = self.random.randrange(10**9)
            expected = max(self.acknowledged, default=-1) + 1
            assert self.vault.save(self.run, tree_of(seed)).step == expected
            self.acknowledged[expected] = seed
        elif action == "load":
            self._load(self.random.choice(list(self.acknowledged)))
        elif action == "delete":
            step = self.random.choice(list(self.acknowledged))
            self.vault.delete(f"{self.run}@{'latest' if step == max(self.acknowledged) else step}")
            del self.acknowledged[step]
        else:
            self.vault.gc()
        self.done[action] += 1

    def check(self):
        assert [item.step for item in self.vault.checkpoints(self.run)] == sorted(self.acknowledged)
        for step in self.acknowledged:
            self._load(step)

    def _load(self, step):
        check_tree(self.vault.load(f"{self.run}@{step}"), self.acknowledged[step])


@contextmanager
def working(url, clients, pause=0):
    """Gives a function that counts what was done. Afterwards, all that was saved must be there."""
    workers, stop = [Worker(url, number) for number in range(clients)], threading.Event()

    def work(worker):
        while not stop.wait(worker.random.uniform(0, 2 * pause)):
            worker.step()

    def done():
        for future in futures:
            if future.done():
                future.result()
        return sum((worker.done.copy() for worker in workers), Counter())

    for worker in workers:
        worker.step()
    with ThreadPoolExecutor(clients) as pool:
        futures = [pool.submit(work, worker) for worker in workers]
        try:
            yield done
        finally:
            stop.set()
    done()
    for worker in workers:
        worker.check()
    verified = workers[0].vault.verify()
    assert verified.ok, verified
    for worker in workers:
        worker.vault.close()
