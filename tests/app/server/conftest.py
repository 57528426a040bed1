"""Most tests share one server, each in a run of its own, since a start takes seconds."""

import uuid
from contextlib import ExitStack

import httpx
import pytest

from tests.app.server.services import BACKENDS, Administered, new_place
from tests.servers import Server


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("shared") / "data") as server:
        yield server


@pytest.fixture(scope="session")
def http(shared):
    with httpx.Client(base_url=shared.url, timeout=120, trust_env=False) as client:
        yield client


@pytest.fixture
def run():
    return uuid.uuid4().hex


@pytest.fixture
def checkpoints(run):
    return f"/v1/runs/{run}/checkpoints"


@pytest.fixture(scope="session", params=BACKENDS)
def replicas(request, tmp_path_factory):
    settings = new_place(request, tmp_path_factory.mktemp("service"))
    with ExitStack() as running:
        pair = [Administered(running.enter_context(Server(**settings))) for _ in range(2)]
        yield pair
        for replica in pair:
            replica.http.close()


@pytest.fixture
def service(replicas):
    return replicas[0]


@pytest.fixture
def other(replicas):
    return replicas[1]


@pytest.fixture(params=BACKENDS)
def place(request, tmp_path):
    return new_place(request, tmp_path)
