"""The server's memory stays within its budget. TREEVAULT_LONG=1 uses the default one."""

import asyncio
import json
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import msgpack
import pytest
import zstandard
from fastapi.routing import iter_route_contexts

import treevault
from tests.app.server.probes import LONG, MiB, begin, eventually, memory, noise, problem, reply_on
from tests.servers import Server
from treevault.client import wire
from treevault_app.server.app import create_app
from treevault_app.server.limits import estimates
from treevault_app.server.limits.concurrency import Budget
from treevault_app.server.limits.memory import Memory
from treevault_app.server.settings import read_settings
from treevault_schemas.budget import reserve
from treevault_schemas.chunks.chunk import Piece, chunk_hash
from treevault_schemas.errors import TooLarge, Unavailable
from treevault_schemas.manifest.content import Content, dumps
from treevault_schemas.tree.nodes import LIST, Node

BUDGET = (1200 if LONG else 200) * MiB


def array(number):
    return {"$array": number.to_bytes(4), "dtype": "int32", "shape": [1]}


# Each makes a tree of a size, with a size near the most that 200 MiB can save.
SHAPES = {
    "arrays": (60_000, lambda n: {f"model.layers.{i}.weight": array(i) for i in range(n)}),
    "dicts": (70_000, lambda n: [{f"k{i}": i} for i in range(n)]),
    "paths": (15_000, lambda n: {"k" * 1000: {"é" * 1000: [array(i) for i in range(n)]}}),
    "text": (2_000_000, lambda n: ["\0" * n + "😀", "a" * 2 * n]),
}


def requests_about(http, tree):
    """Every kind of request that builds something as large as a tree."""
    saved = "/v1/runs/r/checkpoints"
    yield "POST", f"{saved}?format=msgpack", msgpack.packb(tree)
    for format in "json", "safetensors", "npz":
        if (body := http.get(f"{saved}/0?format={format}")).is_success:
            yield "POST", f"{saved}?format={format}", body.content
    for query in "?format=msgpack", "?flat=true", "/treespec", "/stats":
        yield "GET", f"{saved}/0{query}", None
    content = http.get(f"{saved}/0/manifest").json()["content"]
    document = {"commit": {"run": "copy"}, "content": content, "pieces": []}
    packed = zstandard.compress(dumps(document))
    yield "POST", f"/v1/uploads/{uuid.uuid4().hex}/commit", wire.HEAD.pack(len(packed)) + packed
    yield "PUT", f"{saved}/0/files/notes", b"words"
    yield "POST", "/v1/runs/mean/average", json.dumps({"refs": ["r@0"]})
    http.post("/v1/runs/other/checkpoints", json=[])
    for target in "/v1/diff?a=other&b=r@0", "/v1/runs/r/nonfinite", "/runs/r/0", "/api/models/r":
        yield "GET", target, None


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("shape", SHAPES)
def test_no_request_takes_more_than_the_budget(tmp_path, shape):
    size, make = SHAPES[shape]
    with (
        Server(tmp_path / "data", tree_memory=BUDGET, fresh=True) as server,
        httpx.Client(base_url=server.url, timeout=600, trust_env=False) as http,
    ):
        idle, statuses = memory(server), []
        for method, target, body in requests_about(http, make(size * BUDGET // (200 * MiB))):
            media_type = wire.FRAMES if target.endswith("commit") else "application/json"
            reply = http.request(method, target, content=body, headers={"content-type": media_type})
            statuses.append(reply.status_code)
            print(reply.status_code, method, target, (memory(server) - idle) // MiB, "MiB")
        assert statuses[0] == 201 and set(statuses) <= {200, 201, 413, 422}
        assert memory(server) - idle < BUDGET + 40 * MiB  # Storage keeps a few caches.


def test_bodies_that_do_not_fit_together_take_turns(tmp_path):
    body = msgpack.packb([[]] * 12_000)
    with Server(tmp_path / "data", tree_memory="32MiB", queue_seconds=300) as server:

        def save(_):
            url = f"{server.url}/v1/runs/r/checkpoints?format=msgpack"
            while (reply := httpx.post(url, content=body, timeout=600)).status_code == 503:
                time.sleep(0.1)
            return reply.status_code

        save(0)
        alone = memory(server)
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(save, range(8))) == [201] * 8
        assert memory(server) - alone < 32 * MiB
        too_many = msgpack.packb([[]] * 40_000)
        reply = httpx.post(f"{server.url}/v1/runs/r/checkpoints?format=msgpack", content=too_many)
        assert "TREEVAULT_TREE_MEMORY" in problem(reply, 413, "too_large")["detail"]


@pytest.mark.slow
def test_a_reply_counts_until_its_reader_has_taken_it(tmp_path):
    target = "/v1/runs/r/checkpoints/0/manifest"
    with Server(tmp_path / "data", tree_memory="200MiB", queue_seconds=0.2) as server:
        with treevault.open(server.url) as vault:
            vault.save("r", ["x" * MiB] * 20)
        statuses = []
        with ExitStack() as unread:
            for _ in range(12):
                reply = reply_on(unread.enter_context(begin(server, f"GET {target}")))
                statuses.append(unread.enter_context(reply).status)
        assert statuses[0] == 200 and statuses[-1] == 503
        eventually(lambda: httpx.get(server.url + target).is_success)


def test_a_list_with_large_labels_comes_in_short_pages(tmp_path):
    meta = {"rows": "x" * 400_000}
    with treevault.open(tmp_path / "data") as vault:
        for step in range(6):
            vault.save("r", step, meta=meta)
    with Server(tmp_path / "data") as server:
        page = httpx.get(f"{server.url}/v1/runs/r/checkpoints", timeout=60).json()
    assert 0 < len(page["items"]) < 6 and page["next"]


def test_slow_transfers_hold_up_no_load_and_no_save(tmp_path):
    weights = noise(24 * MiB)
    with (
        Server(tmp_path / "data", blob_memory="8MiB", queue_seconds=30) as server,
        treevault.open(server.url, timeout=1) as vault,
        ExitStack() as slow,
    ):
        vault.save("run", weights)
        data = weights[: 4 * MiB].data
        frames = b"".join(wire.frames([Piece(data, hash=chunk_hash(data))]))
        spans = [list(c[2:5]) for c in vault.inspect("run").content.arrays[0].data]
        asked = json.dumps({"spans": spans}).encode()
        for _ in range(3):
            head = f"Content-Type: {wire.FRAMES}", f"Content-Length: {len(frames)}"
            upload = begin(server, f"POST /v1/uploads/{uuid.uuid4().hex}/chunks", *head)
            slow.enter_context(upload).sendall(frames[:MiB])
            head = "Content-Type: application/json", f"Content-Length: {len(asked)}"
            slow.enter_context(read := begin(server, "POST /v1/packs/read", *head)).sendall(asked)
            assert reply_on(read).status == 200
        assert (vault.load("run") == weights).all()
        vault.save("run", noise(MiB, 1))
        assert [record for record in server.requests() if record["status"] >= 400] == []


def test_a_turn_that_ends_early_is_given_back_once():
    async def scenario():
        budget = Budget("tests", 1, patience=0.2)
        async with budget.take(1, seconds=0.001), budget.take():
            pass
        async with budget.take():
            with pytest.raises(Unavailable):
                await budget.take().__aenter__()

    asyncio.run(scenario())


def as_request(budget, work):
    """Run `work` as the server does: in another thread than the one that opened the account."""

    async def request():
        with budget.account():
            return await asyncio.to_thread(work)

    return asyncio.run(request())


def test_readers_share_one_manifest_which_is_dropped_for_room():
    budget, decoded, together = Memory(100 * MiB, 60), [], threading.Barrier(6)

    def decode():
        decoded.append(1)
        return Content(Node(LIST, ["x" * 20 * MiB]))

    def read():
        together.wait()
        return id(budget.manifest("key", decode))

    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(as_request, [budget] * 6, [read] * 6))) == len(decoded) == 1
    assert 20 * MiB < budget.used < 21 * MiB
    with pytest.raises(TooLarge):
        as_request(budget, lambda: (budget.manifest("key", decode), reserve(80 * MiB)))
    as_request(budget, lambda: reserve(80 * MiB))
    assert budget.used == 0


def test_of_requests_that_wait_for_each_other_one_gives_up():
    budget, together = Memory(100 * MiB, 3600), threading.Barrier(2)

    def grow():
        reserve(40 * MiB)
        together.wait()
        reserve(40 * MiB)

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(as_request, budget, grow) for _ in range(2)]
    assert {type(future.exception()) for future in futures} == {Unavailable, type(None)}
    assert budget.used == 0


def test_small_requests_pass_while_a_large_one_waits():
    budget, done = Memory(400 * MiB, 3600), threading.Event()

    def hold():
        reserve(370 * MiB)
        done.wait()

    with ThreadPoolExecutor(2) as pool:
        pool.submit(as_request, budget, hold)
        eventually(lambda: budget.used)
        large = pool.submit(as_request, budget, lambda: reserve(28 * MiB))
        try:
            as_request(budget, lambda: reserve(20 * MiB))
            assert not large.done()
        finally:
            done.set()
    large.result()


def test_the_estimates_name_only_routes_that_exist():
    routes = iter_route_contexts(create_app(read_settings()).routes)
    assert {*estimates._COSTS, *estimates._LISTS} <= {route.endpoint.__name__ for route in routes}
