"""Most tests share one server, each in a run of its own, since a start takes seconds."""

import uuid

import httpx
import pytest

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
