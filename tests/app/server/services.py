"""Two replicas of one service, on a directory and on S3."""

import uuid

import httpx
import pytest

import treevault
from tests.app.server.probes import bearer

ADMIN, READER = "admin-4f9c2e7b1a", "reader-8d3b6a5c0e"
BACKENDS = ["embedded", pytest.param("cluster", marks=pytest.mark.slow)]


def new_place(request, folder):
    """The settings of a server on empty storage of the kind `request.param`."""
    settings = {"data": folder / "data", "token": ADMIN, "read_token": READER}
    if request.param == "cluster":
        s3 = request.getfixturevalue("seaweed")
        settings |= {"data": s3.location()}
        settings["environment"] = s3.environment
    return settings


class Administered:
    """A running server, as its administrator uses it."""

    def __init__(self, server):
        self.server, self.url = server, server.url
        self.http = httpx.Client(
            base_url=server.url, headers=bearer(ADMIN), timeout=120, trust_env=False
        )

    def project(self, quota=None, name=None):
        name = name or f"team-{uuid.uuid4().hex[:8]}"
        self.http.post("/v1/projects", json={"name": name, "quota": quota}).raise_for_status()
        return name

    def token(self, project, role, name=None, **more):
        new = {"name": name or f"{role}-{uuid.uuid4().hex[:8]}", "role": role, **more}
        reply = self.http.post(f"{base(project)}/v1/tokens", json=new)
        return reply.raise_for_status().json()["token"]

    def open(self, project, token=ADMIN):
        return treevault.open(self.url + base(project), token)

    def get(self, project, token, path="/v1/runs"):
        return self.http.get(base(project) + path, headers=bearer(token))


def base(project):
    return project and f"/p/{project}"
