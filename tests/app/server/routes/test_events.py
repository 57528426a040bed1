import json
import socket
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

import treevault
from tests.servers import Server


@pytest.fixture
def remote(server):
    with treevault.open(server.url) as opened:
        yield opened


def heard(text):
    """The (id, kind, run) of each message."""
    blocks = [dict(line.split(": ", 1) for line in b.splitlines()) for b in text.split("\n\n")]
    events = [(block["id"], json.loads(block["data"])) for block in blocks if "data" in block]
    assert all(id == str(event["id"]) for id, event in events)
    return [(event["id"], event["kind"], event["run"]) for _, event in events]


def test_the_history_streams_from_an_id_and_for_one_run(server, remote):
    remote.save("a", 1), remote.save("b", 1), remote.tag("a", "x")

    def get(headers=None, **query):
        reply = httpx.get(
            f"{server.url}/v1/events", params={"timeout": 0, **query}, headers=headers
        )
        assert reply.headers["content-type"].startswith("text/event-stream")
        return reply.text

    assert heard(get(after=0)) == [(1, "saved", "a"), (2, "saved", "b"), (3, "tagged", "a")]
    assert heard(get({"Last-Event-ID": "1"}, after=0, run="a")) == [(3, "tagged", "a")]
    assert heard(get()) == [] and "id: 3\n" in get()
    for query, status in (
        ("after=4", 409),
        ("after=-1", 422),
        ("run=a/b", 422),
        ("timeout=nan", 422),
    ):
        assert httpx.get(f"{server.url}/v1/events?{query}").status_code == status


def test_a_stream_brings_news_and_ends_cleanly_when_the_server_stops(server, remote):
    with httpx.stream("GET", f"{server.url}/v1/events?run=a", timeout=60) as reply:
        remote.save("b", 1), remote.save("a", 1), remote.rename("a", "c")
        pieces, text = reply.iter_text(), ""
        while "renamed" not in text:
            text += next(pieces)
        server.stop()
        text += "".join(pieces)  # A connection that was cut would raise.
    assert heard(text) == [(2, "saved", "a"), (3, "renamed", "c")]


def test_listeners_hold_no_threads_and_all_hear(server, remote):
    def wait_for(word, listener):
        while word not in (data := listener.recv(1 << 16)):
            assert data

    with ExitStack() as exits:
        address = "127.0.0.1", server.port
        listeners = [exits.enter_context(socket.create_connection(address, 60)) for _ in range(100)]
        for listener in listeners:
            listener.sendall(b"GET /v1/events?run=a&after=0 HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
            wait_for(b"retry", listener)
        remote.save("a", 1)
        for listener in listeners:
            wait_for(b'"saved"', listener)
        assert len(list(Path(f"/proc/{server.pid}/task").iterdir())) < 30


def test_events_need_the_token(tmp_path):
    with Server(tmp_path / "data", token="secret") as server:
        for route in ("events", "events/next?after=0"):
            assert httpx.get(f"{server.url}/v1/{route}").status_code == 401
