"""Several servers on one repository in S3."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import treevault
from tests.app.server.probes import MiB, eventually, noise, problem
from tests.app.server.proxy import Proxy
from tests.app.server.workload import working
from tests.servers import Server
from tests.storage.services import Seaweed

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def links():
    """The way to the bucket, to be cut without disturbing the service itself."""
    with Seaweed() as seaweed, Proxy(seaweed.port) as to_s3:
        yield {
            "s3": to_s3,
            "settings": {
                "data": seaweed.location(),
                "environment": seaweed.environment | {"AWS_ENDPOINT_URL": to_s3.url},
            },
            "password": seaweed.environment["AWS_SECRET_ACCESS_KEY"],
        }


@pytest.fixture(scope="module")
def first(links):
    with Server(**links["settings"]) as server:
        yield server


@pytest.fixture(scope="module")
def second(links):
    with Server(**links["settings"], workers=2) as server:
        yield server


def test_clients_of_different_replicas_and_workers_share_one_repository(first, second):
    with Proxy(first.port, second.port) as balancer, working(balancer.url, clients=4) as done:
        for round in range(1, 5):
            eventually(lambda round=round: done().total() > 15 * round)
            balancer.ports = balancer.ports[::-1]
            balancer.cut()
    assert first.requests() and second.requests()


@pytest.mark.parametrize("way", ["balancer", "two urls"])
def test_an_upload_finishes_through_the_other_replica(first, second, run, way):
    array = noise(48 * MiB, uuid.UUID(run).int)
    ports = [first.port, second.port] if way == "balancer" else [first.port]
    with Proxy(*ports) as proxy:
        proxy.after("sent", 30 * MiB, first.kill)
        with treevault.open(
            proxy.url if way == "balancer" else f"{proxy.url},{second.url}"
        ) as vault:
            vault.store._session._current = 0
            saved = vault.save(run, array)
        assert proxy.all_happened
    first.start()
    with treevault.open(first.url) as vault:
        assert vault.checkpoints(run) == [saved]
        assert np.array_equal(vault.load(run), array)


def test_an_outage_is_a_503_and_loses_nothing(links, first, run, checkpoints):
    link, before, during = (
        links["s3"],
        noise(MiB, uuid.UUID(run).int),
        noise(9 * MiB, 2),
    )
    with treevault.open(first.url) as vault, ThreadPoolExecutor() as pool:
        vault.save(run, before)
        link.down = True
        link.cut()
        try:
            saving = pool.submit(vault.save, run, during)
            eventually(lambda: httpx.get(f"{first.url}/healthz").status_code == 503)
            requests = [("GET", f"{checkpoints}/0"), ("POST", f"{checkpoints}?format=json")]
            for reply in pool.map(
                lambda asked: httpx.request(
                    asked[0], first.url + asked[1], content=b"1", timeout=200
                ),
                requests,
            ):
                problem(reply, 503, "unavailable")
                assert "retry-after" in reply.headers and links["password"] not in reply.text
            assert not saving.done()
        finally:
            link.down = False
        assert saving.result().step == 1
        assert [item.step for item in vault.checkpoints(run)] == [0, 1]
        assert np.array_equal(vault.load(f"{run}@0"), before)
        assert np.array_equal(vault.load(f"{run}@1"), during)
        assert vault.verify().ok
    assert links["password"] not in first.log
