"""The cookie of a browser's session. The pages' tests sign in with a real browser."""

import time

import httpx
import pytest

from tests.app.server.probes import problem
from treevault_app.server.auth import sessions
from treevault_app.server.auth.sessions import BrowserSession, find_session, start_session
from treevault_app.server.projects.service import FRESH_SECONDS
from treevault_schemas.errors import Unauthorized
from treevault_storage.repository import Repository


def signed_in(service, token, **headers):
    """The reply to signing in, and the headers with which a browser would go on."""
    reply = httpx.post(f"{service.url}/sign-in", data={"token": f" {token}\n"}, headers=headers)
    cookie = reply.headers["set-cookie"].partition(";")[0]
    return reply, {"cookie": cookie, "host": service.url.removeprefix("http://")}


def test_a_session_holds_on_every_replica_until_it_is_signed_out(service, other):
    project = service.project()
    token = service.token(project, "read")
    reply, browser = signed_in(service, token)
    flags = reply.headers["set-cookie"].lower()
    assert "httponly" in flags and "samesite=lax" in flags and "secure" not in flags
    assert token[-48:] not in flags and token[-48:].encode().hex() not in flags
    runs = f"{other.url}/p/{project}/v1/runs"
    assert httpx.get(runs, headers=browser).is_success
    problem(httpx.get(f"{other.url}/v1/runs", headers=browser), 403, "forbidden")
    httpx.post(f"{service.url}/sign-out", headers=browser)
    time.sleep(FRESH_SECONDS)
    problem(httpx.get(runs, headers=browser), 401, "unauthorized")


def test_revoking_a_token_ends_its_sessions(service):
    project = service.project()
    _, browser = signed_in(service, service.token(project, "read", "ana"))
    service.http.delete(f"/p/{project}/v1/tokens/ana").raise_for_status()
    problem(httpx.get(f"{service.url}/p/{project}/v1/runs", headers=browser), 401, "unauthorized")


def test_another_site_cannot_use_a_session_or_start_one(service):
    token = service.token("", "write")
    _, browser = signed_in(service, token)
    assert httpx.post(f"{service.url}/v1/gc", headers=browser | {"origin": service.url}).is_success
    for foreign in (
        {"origin": "https://other.test"},
        {"origin": "null"},
        {"sec-fetch-site": "same-site", "sec-fetch-dest": "document"},
    ):
        for path in "/v1/gc", "/sign-in", "/sign-out":
            reply = httpx.post(service.url + path, data={"token": token}, headers=browser | foreign)
            problem(reply, 403, "forbidden")


def test_the_cookie_is_secure_where_the_browser_speaks_https(service):
    origin = service.url.replace("http:", "https:")
    reply, _ = signed_in(service, service.token("", "read"), origin=origin)
    assert "secure" in reply.headers["set-cookie"].lower()


def test_sessions_expire_and_do_not_pile_up(tmp_path, monkeypatch):
    with Repository(tmp_path) as root:
        monkeypatch.setattr(sessions, "_SESSIONS_PER_HOLDER", 2)
        kept = start_session(root, BrowserSession("other"), "bob")
        made = [start_session(root, BrowserSession("token"), "ana") for _ in range(4)]
        monkeypatch.setattr(sessions, "LIFE_SECONDS", -1)
        expired = start_session(root, BrowserSession("token"), "eve")
        assert [find_session(root, c).secret for c in (kept, made[3])] == ["other", "token"]
        for ended in made[1], expired:
            with pytest.raises(Unauthorized):
                find_session(root, ended)
        start_session(root, BrowserSession("token"), "eve")
        assert len(root.settings("session/")) == 4


def test_a_persons_cookie_cannot_be_made_from_the_repository(tmp_path):
    with Repository(tmp_path) as root:
        cookie = start_session(root, session := BrowserSession("secret", {"sub": "ana"}), "ana")
        assert find_session(root, cookie) == session
        with pytest.raises(Unauthorized):
            find_session(root, cookie.partition(".")[0] + ".00")
