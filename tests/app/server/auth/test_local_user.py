"""A server without a token serves only the account that runs it."""

import json
import os
import socket
import subprocess
from contextlib import ExitStack

import pytest

from tests.app.server.probes import begin, reply_on
from treevault_app.server.auth.local_user import owns_in_proc, owns_in_processes

ANONYMOUS = 54321


def curl_as_a_stranger(*arguments):
    command = ["curl", "-q", "--silent", "--noproxy", "*", "-w", "\n%{http_code}", *arguments]
    done = subprocess.run(command, user=ANONYMOUS, cwd="/", capture_output=True, text=True)
    body, _, status = done.stdout.rpartition("\n")
    return int(status), body


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another account")
def test_another_account_is_told_how_to_get_a_token(shared, http, checkpoints):
    http.post(checkpoints, json="private").raise_for_status()
    url = f"{shared.url}{checkpoints}/0"
    with begin(shared, "GET /v1/runs") as owners:
        assert reply_on(owners).status == 200
        borrowed = f"X-Forwarded-For: 127.0.0.1:{owners.getsockname()[1]}"
        for options in [], ["-X", "DELETE"], ["-H", borrowed], ["-H", "Authorization: Bearer x"]:
            status, body = curl_as_a_stranger(url, *options)
            assert status == 403 and "TREEVAULT_TOKEN" in json.loads(body)["detail"]
    assert curl_as_a_stranger(shared.url)[0] == 403
    assert curl_as_a_stranger(f"{shared.url}/healthz")[0] == 200
    assert http.get(url).json() == "private"


@pytest.mark.parametrize("owns", [owns_in_proc, owns_in_processes])
def test_only_an_open_socket_of_this_account_counts(owns, monkeypatch):
    with ExitStack() as sockets:
        listener = sockets.enter_context(socket.create_server(("127.0.0.1", 0)))
        client = sockets.enter_context(socket.create_connection(listener.getsockname()))
        sockets.enter_context(listener.accept()[0])
        ends = client.getsockname(), listener.getsockname()
        assert owns(*ends)
        with monkeypatch.context() as patched:
            patched.setattr(os, "geteuid", lambda: ANONYMOUS)
            assert not owns(*ends)
        client.close()
        assert not owns(*ends)


def test_a_client_with_a_socket_for_both_families_is_recognised(shared):
    with socket.socket(socket.AF_INET6) as client:
        client.connect(("::ffff:127.0.0.1", shared.port))
        client.sendall(b"GET /v1/runs HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert reply_on(client).status == 200
