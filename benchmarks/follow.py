"""A trainer and a follower of bfloat16 weights, of which 1% move a little at each of 100 steps."""

import queue
import socket
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import safetensors.torch
import torch

import treevault
from benchmarks import idle
from benchmarks.link import Link
from benchmarks.measure import Figure, Report, evict, fresh, interleaved, seconds
from benchmarks.workloads import State, nbytes
from tests.servers import Server

GIGABIT = 1e9
TABLE = "Following a run"


def follow(
    report: Report, folder: Path, rounds: int, size: int = 250_000_000, steps: int = 100
) -> None:
    with Server(fresh(folder / "served")) as server:
        latencies = _publish_and_follow(report, server, size, steps)
    _against_a_file(report, latencies, size, rounds)
    _from_nothing(report, folder / "served", rounds)
    _disk(report, fresh(folder / "kept"), size, steps)


def _training(size: int, steps: int) -> Iterator[State]:
    """Yield one state, changed in place: random items move by 1 to 3 units in the last place."""
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    state = {f"layer.{n}": (torch.randn(size // 2 // 50) * 0.02).bfloat16() for n in range(50)}
    for _ in range(steps + 1):
        yield state
        for tensor in state.values():
            bits = tensor.view(torch.int16).numpy()
            places = random.choice(len(bits), len(bits) // 100, replace=False)
            bits[places] += random.choice(np.array([-3, -2, -1, 1, 2, 3], np.int16), len(places))


def _publish_and_follow(report: Report, server: Server, size: int, steps: int) -> list[float]:
    """Return the seconds from the trainer's call to the follower's yield, for each step but 0."""
    moved: dict[str, list[float]] = {"stored": [], "uploaded": [], "downloaded": []}
    latencies, pauses, copies, target = [], [], [], next(_training(size, 0))
    for tensor in target.values():
        tensor.zero_()
    with (
        Link(server.port).throttle(GIGABIT) as out,
        Link(server.port).throttle(GIGABIT) as back,
        treevault.open(out.url) as trainer,
        treevault.open(back.url) as worker,
        ThreadPoolExecutor(1) as consumer,
    ):
        follower = worker.follow("policy", into=target, timeout=120)
        spare = {name: tensor.clone() for name, tensor in target.items()}
        for state in _training(size, steps):
            before = trainer.store.summary().stored_bytes, out.up.bytes, back.down.bytes
            arrival = consumer.submit(follower.fetch)
            start = time.perf_counter()
            saving = trainer.save_async("policy", state)
            update = arrival.result()
            pauses.append(seconds(update.apply, collect=False))
            latencies.append(time.perf_counter() - start)
            assert update.checkpoint.step == saving.result().step
            copies.append(seconds(partial(_copy, state, spare), collect=False))
            for name, tensor in state.items():
                assert torch.equal(tensor.view(torch.int16), target[name].view(torch.int16))
            after = trainer.store.summary().stored_bytes, out.up.bytes, back.down.bytes
            for shares, first, last in zip(moved.values(), before, after, strict=True):
                shares.append(100 * (last - first) / nbytes(state))
    for name, shares in moved.items():
        # The first step is whole however it is sent. It counts only towards what is stored.
        mean = statistics.mean(shares if name == "stored" else shares[1:])
        report.add(TABLE, "bytes in the median step", {name: f"{statistics.median(shares):.2f}%"})
        report.add(TABLE, "on average", {name: f"{mean:.2f}%"})
        report.at_most(
            f"following: bytes {name} on average", mean, 8.9 if name == "stored" else 1, "%"
        )
    hiccup = max(latencies[1:]) / statistics.median(latencies[1:])
    report.at_most("following at 1 Gbit/s: the worst step over the median", hiccup, 2)
    pause = statistics.median(pauses[1:]) / statistics.median(copies)
    report.at_most("following: the pause of `apply` over a copy of the weights", pause, 0.5)
    return latencies[1:]


def _copy(state: State, into: State) -> None:
    for name, tensor in state.items():
        into[name].copy_(tensor)


def _against_a_file(report: Report, latencies: list[float], size: int, rounds: int) -> None:
    """The file goes through a server that keeps nothing, and is written and parsed in memory."""
    state = next(_training(size, 0))

    def send(port: int) -> None:
        file = safetensors.torch.save(state)
        idle.upload(port, len(file))
        idle.download(port, len(file))
        safetensors.torch.load(file)

    with idle.serving() as port, Link(port).throttle(GIGABIT) as link:
        figures = interleaved({"safetensors": partial(seconds, partial(send, link.port))}, rounds)
    figures["treevault"] = Figure.of(latencies)
    report.add("From trainer to follower at 1 Gbit/s", "a step", figures)
    speed = figures["safetensors"].median / figures["treevault"].median
    report.at_least("following at 1 Gbit/s: speed over a safetensors file's", speed, 5)


def _from_nothing(report: Report, data: Path, rounds: int) -> None:
    """Step 0 is stored whole. The slowest step is found in one pass, and then timed properly."""
    with treevault.open(data) as vault:
        loads = {
            checkpoint.step: partial(seconds, partial(vault.load, checkpoint.ref))
            for checkpoint in vault.checkpoints("policy")
        }
        slowest = max(list(loads)[1:], key=lambda step: min(loads[step](), loads[step]()))
        warm = {"stored whole": loads[0], "the slowest step": loads[slowest]}
        cold = {name: lambda load=load: evict(data) or load() for name, load in warm.items()}
        for cache, trials in (("warm", warm), ("cold", cold)):
            figures = interleaved(trials, rounds)
            report.add("Loading a patched step from nothing", f"load, {cache}", figures)
            slowdown = figures["the slowest step"].median / figures["stored whole"].median
            report.at_most(f"the slowest patched step, {cache}: over a plain load", slowdown, 2.5)


def _disk(report: Report, data: Path, size: int, steps: int) -> None:
    copies = []
    with treevault.open(data) as vault:
        vault.set_retention("policy", keep_last=2)
        for state in _training(size, steps):
            vault.save("policy", state)
            vault.gc()
            used = sum(file.stat().st_size for file in data.rglob("*") if file.is_file())
            copies.append(used / nbytes(state))
    report.at_most("keep_last=2: the most disk after gc, in whole copies", max(copies), 3, "")


def watchers(report: Report, folder: Path, rounds: int, count: int = 500) -> None:
    """Two servers take turns: one with a single watcher, and one with many idle ones besides."""
    crowded = f"with {count} idle watchers"
    with ExitStack() as exits:
        servers = {
            name: exits.enter_context(Server(fresh(folder / str(number))))
            for number, name in enumerate(["alone", crowded])
        }
        process = psutil.Process(servers[crowded].pid)
        trials = {name: _Watched(exits, server) for name, server in servers.items()}
        trials[crowded].save()
        threads = process.num_threads()
        for _ in range(count):
            address = "127.0.0.1", servers[crowded].port
            listener = exits.enter_context(socket.create_connection(address))
            listener.sendall(b"GET /v1/events?run=idle HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
            assert listener.recv(12) == b"HTTP/1.1 200"
        saves = interleaved({name: trial.save for name, trial in trials.items()}, 40 * rounds)
        added = process.num_threads() - threads
        delays = {name: Figure.of(trial.delays) for name, trial in trials.items()}
    report.add("Watchers on one server", "a small save", saves)
    report.add("Watchers on one server", "from its return until a watcher hears", delays)
    report.at_most("a watcher hears of a commit, at worst", 1000 * delays[crowded].high, 100, " ms")
    report.at_most(f"threads for {count} idle watchers", added, 4, "")
    slowdown = saves[crowded].median / saves["alone"].median
    report.at_most(f"a save {crowded}: time over one without", slowdown, 1.1)


class _Watched:
    """A run whose watcher is waiting whenever it is saved to."""

    def __init__(self, exits: ExitStack, server: Server) -> None:
        self._vault = exits.enter_context(treevault.open(server.url))
        self._watcher = self._vault.watch("run", timeout=60)
        self._heard: queue.Queue[float] = queue.Queue()
        self._random = np.random.default_rng(0)
        self.delays: list[float] = []

    def save(self) -> float:
        threading.Thread(target=self._listen).start()
        time.sleep(self._random.uniform(0.01, 0.035))  # At any point between two of the polls.
        took = seconds(partial(self._vault.save, "run", self._random.random(1000)), collect=False)
        returned = time.perf_counter()
        self.delays.append(max(0, self._heard.get(timeout=60) - returned))
        return took

    def _listen(self) -> None:
        next(self._watcher)
        self._heard.put(time.perf_counter())
