import asyncio
import json
import select
import socket
from contextlib import ExitStack
from http.client import IncompleteRead

import httpx
import pytest
import safetensors.numpy

import treevault
from tests.app.server.probes import MiB, begin, begin_upload, eventually, noise, problem, reply_on
from tests.servers import Server
from treevault_app.server.limits.concurrency import Budget
from treevault_schemas.errors import TooLarge, Unavailable

JSON = {"content-type": "application/json"}
SAFETENSORS = "application/x-safetensors"


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    """Small limits, one turn of each kind, and hardly any queue."""
    settings = {
        "max_depth": 4,
        "max_nodes": 50,
        "max_json_bytes": "1MiB",
        "max_manifest_bytes": "8KiB",
        "max_checkpoint_bytes": "6MiB",
        "max_uploads": 1,
        "queue_seconds": 0.05,
    }
    with Server(tmp_path_factory.mktemp("tight") / "data", **settings) as server:
        yield server


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    settings = {"stall_seconds": 1, "max_uploads": 1, "max_downloads": 1}
    with Server(tmp_path_factory.mktemp("impatient") / "data", **settings) as server:
        yield server


@pytest.mark.parametrize(
    "tree",
    [[[[[[1]]]]], [0] * 50, [str(i) * 900 for i in range(10)], noise(7 * MiB)],
    ids=["depth", "nodes", "manifest", "checkpoint"],
)
def test_the_settings_limit_what_a_client_saves(tight, run, tree):
    with treevault.open(tight.url) as vault:
        with pytest.raises(TooLarge):
            vault.save(run, tree)
        assert vault.checkpoints(run) == []


def test_the_settings_limit_a_body(tight, checkpoints):
    url = tight.url + checkpoints
    problem(httpx.post(url, json=[[[[[1]]]]]), 413, "too_large")
    problem(httpx.post(url, json=[0] * 50), 413, "too_large")
    chunked = httpx.post(url, content=iter([b" " * MiB, b"1"]), headers=JSON)
    assert "msgpack" in problem(chunked, 413, "too_large")["detail"]


@pytest.mark.parametrize(
    ("request_line", "media_type", "size"),
    [
        ("POST /v1/runs/r/checkpoints", "application/json", 64 * MiB + 1),
        ("POST /v1/runs/r/checkpoints", SAFETENSORS, 2**42 + 1),
        ("PUT /v1/runs/r/retention", "application/json", 3 * MiB),
    ],
)
def test_a_declared_size_is_refused_before_the_body_comes(shared, request_line, media_type, size):
    head = f"Content-Type: {media_type}", f"Content-Length: {size}"
    with begin(shared, request_line, *head) as connection:
        assert json.load(reply_on(connection))["code"] == "too_large"


def test_endless_headers_are_refused(shared):
    connection = socket.create_connection(("127.0.0.1", shared.port), timeout=60)
    with connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET / HTTP/1.1\r\nX: " + b"x" * 64 * MiB)


@pytest.mark.parametrize(
    ("target", "media_type", "body"),
    [
        ("/v1/runs/busy/checkpoints", SAFETENSORS, safetensors.numpy.save({"w": noise(MiB)})),
        ("/v1/runs/busy/checkpoints", "application/json", b"1".ljust(MiB)),
    ],
    ids=["safetensors", "json"],
)
def test_a_full_server_says_when_to_retry_and_still_takes_small_saves(
    tight, checkpoints, target, media_type, body
):
    def post():
        return httpx.post(tight.url + target, content=body, headers={"content-type": media_type})

    with begin_upload(tight, target, media_type, len(body)):
        refused = post()
        problem(refused, 503, "unavailable")
        assert refused.headers["retry-after"] == "1"
        assert httpx.post(tight.url + checkpoints, json=1).status_code == 201
    eventually(lambda: post().status_code != 503)


def test_many_slow_uploads_leave_threads_for_other_requests(tmp_path):
    with Server(tmp_path / "data", max_uploads=64) as server, ExitStack() as uploads:
        for _ in range(60):
            uploads.enter_context(begin_upload(server, "/v1/runs/r/checkpoints", SAFETENSORS, MiB))
        assert httpx.get(f"{server.url}/healthz", timeout=30).status_code == 200
        assert (
            httpx.post(f"{server.url}/v1/runs/r/checkpoints", json=1, timeout=30).status_code == 201
        )


def test_a_stalled_body_is_dropped_and_gives_up_its_turn(impatient, checkpoints):
    body = safetensors.numpy.save({"w": noise(6 * MiB)})
    with begin_upload(impatient, checkpoints, SAFETENSORS, len(body)) as connection:
        connection.sendall(body[: 5 * MiB])
        assert json.load(reply_on(connection))["code"] == "stalled"
    saved = httpx.post(f"{impatient.url}{checkpoints}?format=safetensors", content=body, timeout=60)
    assert saved.json()["step"] == 0


def test_a_trickle_counts_as_stalled(impatient, checkpoints):
    with begin_upload(impatient, checkpoints, "application/json", 600) as connection:
        while not select.select([connection], [], [], 0.1)[0]:
            connection.sendall(b" ")
        assert reply_on(connection).status == 408


@pytest.mark.slow
def test_a_stalled_reader_is_dropped_and_gives_up_its_turn(impatient, run, checkpoints):
    with treevault.open(impatient.url) as vault:
        vault.save(run, {"w": noise(64 * MiB), "step": 3})
    with begin(impatient, f"GET {checkpoints}/0?format=msgpack") as connection:
        stalled = reply_on(connection)
        assert httpx.get(f"{impatient.url}{checkpoints}/0?path=['step']", timeout=60).json() == 3
        with pytest.raises((IncompleteRead, ConnectionError)):
            stalled.read()


@pytest.mark.parametrize("sent", [b"", b"GET /healthz HTTP/1.1\r\nHo"])
def test_a_request_that_never_comes_is_dropped(impatient, sent):
    with socket.create_connection(("127.0.0.1", impatient.port), timeout=60) as connection:
        connection.sendall(sent)
        assert connection.recv(1) == b""


def test_a_budget_serves_in_order_and_forgets_those_that_gave_up():
    async def scenario():
        budget, order = Budget("tests", 10, patience=60), []

        async def borrow(amount):
            async with budget.take(amount):
                order.append(amount)

        async with budget.take(6):
            large, gone, small = (asyncio.create_task(borrow(amount)) for amount in (99, 5, 1))
            await asyncio.sleep(0)
            gone.cancel()
            assert order == []
        await asyncio.gather(large, small, borrow(10))
        assert order == [99, 1, 10]
        full = Budget("tests", 1, patience=0.001)
        async with full.take():
            with pytest.raises(Unavailable, match="busy with tests"):
                await full.take().__aenter__()

    asyncio.run(scenario())
