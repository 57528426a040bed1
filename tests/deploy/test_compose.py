import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.skipif(
    not shutil.which("docker-compose"),
    reason="`docker-compose` is not on PATH (conda-forge has it)",
)


def services(*options):
    """As Compose resolves them when no variable is set."""
    command = ["docker-compose", "--env-file", os.devnull, *options, "config", "--format", "json"]
    done = subprocess.run(command, cwd=ROOT, env={"PATH": os.environ["PATH"]}, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    return json.loads(done.stdout)["services"]


def test_plain_compose_is_one_server_that_needs_no_variables():
    assert list(services()) == ["treevault"]


def test_ports_are_published_on_loopback_only():
    cluster = services("--profile", "cluster")
    published = {
        (name, port["host_ip"]) for name in cluster for port in cluster[name].get("ports", [])
    }
    assert published == {("treevault", "127.0.0.1"), ("replica", "127.0.0.1")}


def test_no_secret_has_a_default():
    secrets = [
        value
        for service in services("--profile", "cluster").values()
        for name, value in service["environment"].items()
        if any(word in name for word in ("PASSWORD", "SECRET", "TOKEN"))
    ]
    assert set(secrets) == {""}
