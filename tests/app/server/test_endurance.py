"""Kills, SIGTERM and long use. TREEVAULT_LONG=1 runs the full counts; `pytest -s` shows them."""

import json
import os
import random
import signal
import statistics
import sys
import time

import httpx
import pytest
import safetensors.numpy

from tests.app.server.probes import LONG, MiB, begin_upload, eventually, memory, noise, reply_on
from tests.app.server.workload import working
from tests.servers import Server

# It starts a new server whenever one dies, by a fork, which spares each the time of the imports.
SUPERVISOR = """
import os, treevault_app.server.app, treevault_app.server.serve
while os.fork():
    os.wait()
treevault_app.server.serve.serve()
"""


def failures(server):
    return [record for record in server.requests() if record["status"] >= 500]


@pytest.fixture
def supervised(tmp_path):
    with Server(tmp_path / "data", wrapper=[sys.executable, "-c", SUPERVISOR]) as server:
        yield server
        server.kill()


@pytest.mark.timeout(3600)
@pytest.mark.slow
def test_killing_the_server_loses_and_doubles_nothing(supervised):
    kills, chance, killed = 200 if LONG else 8, random.Random(0), set()

    def serving():
        """The new process, once it has answered some requests."""
        done()
        pids = [record["pid"] for record in supervised.requests()[-requests:]]
        return len(set(pids)) == 1 and pids[0] not in killed and pids[0]

    with working(supervised.url, clients=6) as done:
        for _ in range(kills):
            requests = chance.randint(5, 40)
            pid = eventually(serving)
            time.sleep(chance.uniform(0, 0.05))
            os.kill(pid, signal.SIGKILL)
            killed.add(pid)
    assert failures(supervised) == []
    assert done().keys() >= {"save", "load", "delete"}
    print(f"{len(killed)} kills during {dict(done())}")


def test_sigterm_lets_a_running_save_finish(server):
    body = safetensors.numpy.save({"w": noise(6 * MiB)})
    target = "/v1/runs/run/checkpoints"
    with begin_upload(server, target, "application/x-safetensors", len(body)) as connection:
        connection.sendall(body[:MiB])
        os.kill(server.pid, signal.SIGTERM)
        eventually(lambda: "Waiting for connections to close" in server.log)
        connection.sendall(body[MiB:])
        assert json.load(reply_on(connection))["ref"] == "run@0"
    server.restart()
    loaded = httpx.get(f"{server.url}{target}/0?format=safetensors").content
    assert safetensors.numpy.load(loaded)["w"].tobytes() == noise(6 * MiB).tobytes()


@pytest.mark.timeout(3600)
@pytest.mark.slow
def test_32_clients_meet_no_error_and_memory_stays_flat(tmp_path):
    samples = []
    with Server(tmp_path / "data") as server:
        with working(server.url, clients=32, pause=1 if LONG else 0) as done:
            eventually(lambda: LONG or done().total() > 80)
            began = time.monotonic()
            for second in range(600 if LONG else 0):
                time.sleep(max(0, began + second + 1 - time.monotonic()))
                samples.append(memory(server, "VmRSS") / 1e6)
        assert failures(server) == []
        assert memory(server) < 500e6
        print(f"{dict(done())}; peak {memory(server) / 1e6:.0f} MB")
    if LONG:
        minutes = [round(statistics.median(samples[at : at + 60])) for at in range(0, 600, 60)]
        print(f"median MB by minute: {minutes}")
        assert minutes[-1] < 1.1 * minutes[2]
