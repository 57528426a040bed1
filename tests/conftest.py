"""Fixtures for every folder: a real server process, and a vault on a directory and on a URL."""

import gc
import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

from tests.storage.services import azurite, fake_gcs, seaweed  # noqa: F401

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # The cores are shared out by pytest-xdist.

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail if any test is skipped")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the cycle collector from walking the frameworks' million objects again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    """Mark browser tests slow, and deselect those whose GPU, container engine or FUSE is absent."""
    for item in items:
        if "browser" in getattr(item, "fixturenames", ()):
            item.add_marker("slow")
    probes = {
        "gpu": ["nvidia-smi", "-L"],
        "container": ["docker", "info"],
        "fuse": [sys.executable, config.rootpath / "tests/storage/mounts.py"],
    }
    for marker, probe in probes.items():
        marked = [item for item in items if item.get_closest_marker(marker)]
        if marked and not answers(probe):
            config.hook.pytest_deselected(items=marked)
            items[:] = [item for item in items if not item.get_closest_marker(marker)]


def answers(command):
    return shutil.which(command[0]) and subprocess.run(command, capture_output=True).returncode == 0


def pytest_sessionfinish(session):
    if hasattr(session.config, "workerinput"):
        return
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("no_skips") and reporter.stats.get("skipped"):
        reporter.write_line("\nTests were skipped, which --no-skips forbids.", red=True)
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


@pytest.fixture
def server(tmp_path):
    from tests.servers import Server

    with Server(tmp_path / "served") as running:
        yield running
        running.kill()  # A graceful end takes longer than most tests.


@pytest.fixture(params=["directory", "url"])
def vault(request, tmp_path):
    import treevault

    local = request.param == "directory"
    with treevault.open(
        tmp_path / "vault" if local else request.getfixturevalue("server").url
    ) as opened:
        yield opened


@pytest.fixture
def local(tmp_path):
    """A vault on a directory, for what does not depend on the store."""
    import treevault

    with treevault.open(tmp_path / "local") as opened:
        yield opened
