"""A vault on a bucket: a store in memory, made to seem as far away as a cloud's."""

import os
import re
import socket
import statistics
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

import treevault
from benchmarks import light_store
from benchmarks.link import Direction, Link
from benchmarks.measure import Report, interleaved, ratio, seconds
from benchmarks.revisions import Revision
from tests.servers import Server

DELAY = 0.030
CONNECTION_SPEED = 80e6
OURS, DCP, STREAMER = "treevault", "DCP through s3fs", "Run:ai model streamer"
_REQUEST = re.compile(rb"(GET|PUT|HEAD|POST|DELETE) (/|http:)")


class Distance(Link):
    """Delays each request, limits the speed of each connection, and notes when requests ran."""

    def __init__(self, port: int) -> None:
        self._requests: list[list[float]] = []
        super().__init__(port)

    def count(self, work: Callable[[], object]) -> tuple[int, int]:
        """Give the requests that `work` made, and the most of them that ran one after another."""
        self._requests = []
        work()
        requests, in_a_row, free_at = sorted(self._requests, key=lambda r: r[1]), 0, 0.0
        for start, end in requests:
            if start >= free_at:
                in_a_row, free_at = in_a_row + 1, end
        return len(requests), in_a_row

    def _join(self, near: socket.socket) -> None:
        request = [0.0, 0.0]

        def asked(data: bytes) -> None:
            nonlocal request
            if _REQUEST.match(data):
                self._requests.append(request := [time.perf_counter(), float("inf")])
                time.sleep(DELAY)

        def answered(data: bytes) -> None:
            request[1] = time.perf_counter()

        with suppress(OSError):
            self._carry(
                near, Direction(CONNECTION_SPEED, asked), Direction(CONNECTION_SPEED, answered)
            )


@contextmanager
def distant_store() -> Iterator[Distance]:
    """Start the store, and set the environment that leads to it through the link."""
    with light_store.serving() as port, Distance(port) as link:
        settings = {"AWS_ENDPOINT_URL": link.url, "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0"}
        with mock.patch.dict(os.environ, light_store.ENVIRONMENT | settings):
            os.environ.pop("AWS_ENDPOINT_URL_S3", None)  # It would lead to another store.
            yield link


def _new_place() -> str:
    return f"s3://vaults/{uuid.uuid4().hex}"


def bucket(report: Report, folder: Path, rounds: int, share: float = 2) -> None:
    """`share` is the multiple of GPT-2's 498 MB to measure with."""
    with distant_store(), closing(Revision(None, folder)) as process:
        places = {name: _new_place() for name in (OURS, DCP, STREAMER)}
        trials = {
            call: {name: partial(process.call, call, name, places[name], share) for name in names}
            for call, names in [(_save, [OURS, DCP]), (_load, places)]
        }
        saves = interleaved(trials[_save], rounds)
        process.call(_save, STREAMER, places[STREAMER], share)
        loads = interleaved(trials[_load], rounds)
    table = f"{0.498 * share:.2g} GB on a bucket"
    report.add(table, "save", saves)
    report.add(table, "load", loads)
    report.at_least("a save to a bucket: speed over DCP's", ratio(saves, DCP, OURS), 2)
    report.at_least("a load from a bucket: speed over DCP's", ratio(loads, DCP, OURS), 2)
    report.at_least("a load from a bucket: speed over Run:ai's", ratio(loads, STREAMER, OURS), 1)


@cache
def _state(share: float) -> dict:
    from benchmarks.workloads import random_weights

    return random_weights(share)


def _save(contender: str, place: str, share: float) -> float:
    import s3fs
    import safetensors.torch
    import torch.distributed.checkpoint as dcp

    state, files = _state(share), s3fs.S3FileSystem()
    with suppress(FileNotFoundError):
        files.rm(place, recursive=True)
    if contender == DCP:
        return seconds(partial(dcp.save, state, checkpoint_id=place, no_dist=True))
    if contender == STREAMER:
        files.pipe(f"{place}/model.safetensors", safetensors.torch.save(state))
        return 0
    with treevault.open(place) as vault:
        return seconds(partial(vault.save, "run", state))


def _load(contender: str, place: str, share: float) -> float:
    """Each contender fills tensors that exist, as a job that resumes does."""
    import torch
    import torch.distributed.checkpoint as dcp
    from runai_model_streamer import SafetensorsStreamer

    def stream() -> None:
        with SafetensorsStreamer() as streamer:
            streamer.stream_file(f"{place}/model.safetensors")
            for name, tensor in streamer.get_tensors():
                target[name].copy_(tensor)

    def load() -> None:
        with treevault.open(place) as vault:
            vault.load("run", into=target)

    target = {name: torch.zeros_like(tensor) for name, tensor in _state(share).items()}
    resume = partial(dcp.load, target, checkpoint_id=place, no_dist=True)
    took = seconds({OURS: load, DCP: resume, STREAMER: stream}[contender])
    assert all(torch.equal(target[name], tensor) for name, tensor in _state(share).items())
    return took


def direct(report: Report, folder: Path, rounds: int, share: float = 2) -> None:
    """Compare a client of a server that signs URLs with a client that has the bucket's keys."""

    def trial(call: Callable, location: str) -> float:
        before = sum(served.cpu_times()[:2])
        took = process.call(call, location, share)
        if location == server.url:
            spent[call].append(sum(served.cpu_times()[:2]) - before)
        process.call(_collect, location)
        return took

    with (
        distant_store(),
        Server(_new_place(), direct=True, fresh=True) as server,
        closing(Revision(None, folder)) as process,
    ):
        served, spent = psutil.Process(server.pid), {_save_new: [], _load_newest: []}
        places = {"signed URLs": server.url, "the bucket's keys": _new_place()}
        for name, call in ("save", _save_new), ("load", _load_newest):
            times = interleaved({n: partial(trial, call, at) for n, at in places.items()}, rounds)
            report.add("Bytes that bypass the server", name, times)
            report.at_most(f"a direct {name}: time over one with keys", ratio(times, *places), 1.2)
            each = statistics.median(spent[call][1:]) / (0.498 * share)
            report.at_most(f"a direct {name}: the server's CPU for each GB", each, 0.2, " s")


def _save_new(location: str, share: float) -> float:
    for tensor in (state := _state(share)).values():
        tensor.add_(1)
    with treevault.open(location) as vault:
        return seconds(partial(vault.save, "run", state))


def _collect(location: str) -> None:
    """Free the earlier steps, since the store is in memory."""
    with treevault.open(location) as vault:
        for checkpoint in vault.checkpoints("run")[:-1]:
            vault.delete(checkpoint)
        vault.gc()


def _load_newest(location: str, share: float) -> float:
    with treevault.open(location) as vault:
        return seconds(partial(vault.load, "run", into=_state(share)))


def commits(report: Report, folder: Path, rounds: int, writers: int = 64) -> None:
    def tree() -> dict:
        return {"w": np.frombuffer(os.urandom(10_000), np.uint8)}

    def commit(vault: treevault.Vault) -> float:
        vault.runs()
        together.wait()
        return seconds(partial(vault.save, uuid.uuid4().hex, tree()), collect=False)

    with distant_store() as link, ExitStack() as exits:
        place = _new_place()
        trainer, worker = (exits.enter_context(treevault.open(place)) for _ in range(2))
        trainer.save("run", tree()), worker.load("run")
        calls = {"save": lambda: trainer.save("run", tree()), "load": lambda: worker.load("run")}
        counts = [{name: link.count(call) for name, call in calls.items()} for _ in range(rounds)]
        for name in calls:
            made, in_a_row = np.max([count[name] for count in counts], axis=0).tolist()
            report.add("10 KB on a bucket", "requests", {name: str(made)})
            report.at_most(f"a 10 KB {name} on a bucket: requests in a row", in_a_row, 3, "")

        vaults = [exits.enter_context(treevault.open(place)) for _ in range(writers)]
        together = threading.Barrier(writers)
        with ThreadPoolExecutor(writers) as threads:
            slowest = max(threads.map(commit, vaults))
        assert len(worker.runs()) == 1 + writers
        report.at_most(f"{writers} writers at once on a bucket: the slowest", slowest, 5, " s")
