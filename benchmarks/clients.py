"""Small saves from several processes. This module imports no torch, so that they start quickly."""

import multiprocessing
import statistics
import time

import numpy as np

import treevault


def small_saves(location: str, clients: int, count: int) -> tuple[float, float]:
    """Return saves a second and the median latency, for new trees of 10 arrays of 1 KB."""
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, spawn.Pool(clients) as pool:
        barrier = manager.Barrier(clients)
        logs = pool.starmap(
            _client, [(location, f"run {n}", count, barrier) for n in range(clients)], 1
        )
    times = [pair for log in logs for pair in log]
    elapsed = max(end for _, end in times) - min(start for start, _ in times)
    return len(times) / elapsed, statistics.median(end - start for start, end in times)


def _client(location: str, run: str, count: int, barrier) -> list[tuple[float, float]]:
    random, times = np.random.default_rng(), []
    with treevault.open(location) as vault:
        for number in range(-5, count):
            if number == 0:
                barrier.wait()
            tree = {f"w{n}": random.random(250, np.float32) for n in range(10)}
            start = time.monotonic()
            vault.save(run, tree, metrics={"loss": 1.0})
            times.append((start, time.monotonic()))
    return times[5:]
