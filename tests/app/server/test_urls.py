"""Links, styles, scripts and `Location` behind a proxy's prefix."""

import re
from html import unescape
from urllib.parse import urljoin

import httpx
import pytest

from tests.app.server.probes import bearer, problem
from tests.app.server.relays import traefik
from tests.app.server.services import ADMIN, Administered
from tests.servers import Server


@pytest.fixture(scope="module")
def prefixed(tmp_path_factory):
    data = tmp_path_factory.mktemp("prefixed") / "data"
    with Server(data, token=ADMIN, prefix="tools/vault/") as server:
        Administered(server).project(name="vision")
        yield server


def check_links(outside, prefix, fetch):
    """Save, and follow the Location and every link of the main pages. `fetch` takes a path."""
    saved = fetch("POST", f"{outside}/v1/runs/run/checkpoints", json={"w": 1})
    assert saved.headers["location"].startswith(f"{outside}/v1/runs/run/")
    assert fetch("GET", saved.headers["location"]).json() == {"w": 1}
    assert fetch("GET", f"{outside}/openapi.json").json()["servers"] == [{"url": outside}]
    links = set()
    for page in "", "/", "/runs/run", "/runs/run/0", "/compare", "/docs":
        html = fetch("GET", outside + page).raise_for_status().text
        found = re.findall(r'\b(?:href|src)="(?!data:|#)([^"]+)"', html)
        links |= {urljoin(outside + page, unescape(link)) for link in found}
    assert any(link.endswith(".css") for link in links)
    assert [link for link in links if not link.startswith(f"{prefix}/")] == []
    assert [link for link in links if fetch("GET", link).status_code in (401, 403, 404)] == []


@pytest.mark.parametrize("project", ["", "/p/vision"])
@pytest.mark.parametrize("stripped", ["", "/tools/vault"])
def test_the_prefix_is_in_every_link_whether_or_not_the_proxy_strips_it(
    prefixed, project, stripped
):
    with httpx.Client(base_url=prefixed.url, headers=bearer(ADMIN)) as http:

        def fetch(method, path, **more):
            return http.request(method, path.removeprefix(stripped), **more)

        check_links(f"/tools/vault{project}", "/tools/vault", fetch)


@pytest.mark.slow
def test_traefik_needs_no_setting(tmp_path):
    with Server(tmp_path / "data", token=ADMIN) as server, traefik(server, tmp_path, "/v") as url:
        Administered(server).project(name="vision")
        with httpx.Client(base_url=url.removesuffix("/v"), headers=bearer(ADMIN)) as http:
            check_links("/v/p/vision", "/v", http.request)


@pytest.mark.parametrize("prefix", ["//other.test", "https://other.test", '/"><b>', "/..", "/\\a"])
def test_a_forwarded_prefix_is_only_ever_a_plain_path(prefixed, prefix):
    reply = httpx.get(f"{prefixed.url}/healthz", headers={"x-forwarded-prefix": prefix})
    problem(reply, 422, "invalid_input")
