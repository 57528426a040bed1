"""The image: its lock file anywhere, and a build and a run where a container engine answers."""

import re
import subprocess
import tomllib
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import treevault
from tests.app.server.probes import eventually

ROOT = Path(__file__).parents[2]


def test_the_lock_file_meets_every_dependency():
    """If this fails, run the command at the top of deploy/requirements.lock."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    lock = (ROOT / "deploy/requirements.lock").read_text()
    locked = dict(re.findall(r"^([\w.-]+)==(\S+)", lock, re.M))
    for wanted in map(Requirement, project["dependencies"] + extras["s3"] + extras["oidc"]):
        assert locked[canonicalize_name(wanted.name)] in wanted.specifier


def docker(*words):
    done = subprocess.run(["docker", *words], check=True, stdout=subprocess.PIPE, text=True)
    return done.stdout.strip()


@pytest.mark.container
@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("variable", "port"), [("9000", 9000), ("tcp://127.0.0.1:8700", 8700)])
def test_the_image_serves_under_any_uid(variable, port):
    options = f"--user 54321:54321 --read-only --tmpfs /tmp --publish 127.0.0.1::{port}"
    options += f" --env TREEVAULT_PORT={variable} --detach"
    container = docker("run", *options.split(), docker("build", "--quiet", ROOT))
    try:
        url = f"http://{docker('port', container, str(port))}"

        def answers():
            with suppress(httpx.TransportError):
                return httpx.get(f"{url}/healthz").is_success

        eventually(answers)
        with treevault.open(url, docker("exec", container, "cat", "/data/token")) as vault:
            vault.save("run", [1])
            assert vault.load("run") == [1]
        docker("exec", container, "python", "-m", "treevault_app.server.healthcheck")
    finally:
        docker("rm", "--force", "--volumes", container)
