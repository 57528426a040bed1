import multiprocessing
import socket
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import safetensors.numpy

import treevault
from tests.app.server.probes import MiB, flip_a_bit, noise
from tests.app.server.proxy import Proxy
from tests.servers import Server
from treevault.client import Client
from treevault.transfer.sources import source_of
from treevault.transfer.writer import Writer
from treevault_schemas.errors import (
    Damaged,
    InvalidInput,
    NotFound,
    TreevaultError,
    Unavailable,
)
from treevault_schemas.manifest.content import Content
from treevault_schemas.runs.checkpoints import Commit
from treevault_schemas.runs.refs import Ref
from treevault_schemas.tree.arrays import Form


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("client") / "data") as running:
        yield running


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as running:
        yield running


@pytest.fixture
def vault(proxy):
    with treevault.open(proxy.url) as opened:
        yield opened


@pytest.fixture
def run():
    return uuid.uuid4().hex


@contextmanager
def other_program(status, body=b""):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("content-type", "application/problem+json")
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as program:
        threading.Thread(target=program.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{program.server_port}"
        finally:
            program.shutdown()


@pytest.mark.parametrize(
    "name",
    [
        "a b+c",
        "100%",
        "%2F",
        "a?b=c#d&e",
        "\\..\\x",
        "...",
        "é模型🙂",
        "<b>\"';",
        " x ",
        "🙂" * 200,
    ],
)
def test_any_printable_name_survives_urls(server, vault, name):
    saved = vault.save(name, [1], tags=[name], metrics={name: 1.0}, meta={name: name})
    assert (saved.run, saved.tags, saved.meta) == (name, (name,), {name: name})
    assert vault.load(f"{name}@{name}") == [1]
    assert vault.checkpoints(name) == [saved]
    assert name in [run.name for run in vault.runs()]
    posted = httpx.post(server.url + treevault.client.wire.run_path(name, "checkpoints"), json=[2])
    assert httpx.get(server.url + posted.headers["location"]).json() == [2]
    vault.untag(name, name)
    vault.delete(f"{name}@0")
    assert [checkpoint.step for checkpoint in vault.checkpoints(name)] == [1]


def test_a_small_save_is_one_request(server, vault, run):
    before = len(server.requests())
    vault.save(run, {"w": noise(10_000)})
    vault.store.checkpoint(Ref(run))
    paths = [record["path"] for record in server.requests()[before:]]
    assert [
        path.rpartition("/")[2] for path in paths if "/uploads/" in path or "/holds/" in path
    ] == ["commit"]


def test_a_second_save_sends_under_one_percent(proxy, vault, run):
    tree = {
        "big": [noise(MiB, i) for i in range(8)],
        "small": [noise(4096, i) for i in range(2000)],
    }
    size = vault.save(run, tree).nbytes
    first = proxy.sent + proxy.received
    assert first > size
    assert vault.save(run, tree).new_bytes == 0
    assert proxy.sent + proxy.received - first < size / 100


def test_a_commit_whose_reply_is_lost_makes_one_checkpoint(proxy, vault, run):
    proxy.lose_reply(b"/commit ")
    saved = vault.save(run, {"w": noise(100)})
    assert proxy.all_happened
    assert vault.checkpoints(run) == [saved]


def test_a_delete_whose_reply_is_lost_removes_one_checkpoint(server, proxy, vault, run):
    for value in "first", "second":
        vault.save(run, value)
    with treevault.open(server.url) as other:
        proxy.lose_reply(b"/v1/delete ", then=lambda: other.save(run, "same step"))
        vault.delete(f"{run}@latest")
    assert proxy.all_happened
    assert [vault.load(item.ref) for item in vault.checkpoints(run)] == ["first", "same step"]
    with pytest.raises(NotFound):
        vault.delete(f"{run}@9")


def test_a_put_whose_reply_is_lost_is_not_sent_again(proxy, vault, run):
    proxy.lose_reply(b"/chunks?")
    vault.save(run, noise(4 * MiB, 100))
    assert proxy.all_happened
    assert proxy.sent < 4.1 * MiB


@pytest.mark.parametrize(
    ("request_line", "change"),
    [
        (b"/fork ", lambda vault, run: vault.fork(run, run + "2")),
        (b"/rename", lambda vault, run: vault.rename(run, run + "2")),
        (b"/tags/t", lambda vault, run: vault.untag(run, "t")),
        (b"/tags/t ", lambda vault, run: vault.tag(run, "t", expect=0)),
        (b"/v1/undelete ", lambda vault, run: vault.undelete(run)),
    ],
)
def test_any_change_whose_reply_is_lost_happens_once(proxy, vault, run, request_line, change):
    vault.save(run, 0, tags=["t"]), vault.save(run, 1), vault.save(run, 2)
    vault.delete(f"{run}@2")
    before = vault.store.summary().last_event
    proxy.lose_reply(request_line)
    change(vault, run)
    assert proxy.all_happened and vault.store.summary().last_event == before + 1


def test_a_commit_repeated_after_its_checkpoint_is_gone_answers_as_a_directory_does(
    vault, local, run
):
    for store in (vault.store, local.store):
        upload, commit = uuid.uuid4().hex, Commit(run)
        with Writer(store, upload) as writer:
            content = Content(writer.array(Form("uint8", (MiB,)), source_of(noise(MiB, 105))))
            first = writer.commit(commit, content)
        store.delete([Ref(run)]), store.gc()
        assert store.upload(upload).commit(commit, content) == first
        assert store.checkpoints(run).items == []


def test_save_async_uploads_only_patches_and_keeps_copies_only_while_they_pay(proxy, vault, run):
    dice, sent = np.random.default_rng(0), []
    weights, moments, frozen = (noise(MiB, 110 + n).view("u2").copy() for n in range(3))
    for _ in range(5):
        before = proxy.sent
        vault.save_async(run, [weights, moments, frozen]).result()
        sent.append(proxy.sent - before)
        assert np.array_equal(vault.load(run, path="[0]"), weights)
        weights[dice.integers(0, weights.size, weights.size // 100)] += 1
        moments += 1
    assert all(MiB < size < 1.03 * MiB for size in sent[1:])
    kept = vault.store._copies._copies[run]._now
    assert [slot for slot in sorted(kept) if kept[slot].data] == [f"{MiB}#1.0"]


def test_runs_that_are_saved_by_turns_upload_patches_and_a_sweep_keeps_one_copy(proxy, vault, run):
    trees = {f"{run}-{n}": noise(MiB, 116 + n).copy() for n in range(2)}
    for _ in range(4):
        before = proxy.sent
        for name, weights in trees.items():
            weights[5] += 1
            vault.save_async(name, weights).result()
            assert np.array_equal(vault.load(name), weights)
    assert proxy.sent - before < MiB / 50
    vault.save_async(run, weights).result()
    assert list(vault.store._copies._copies) == [run]


def test_a_patch_is_not_made_on_what_another_job_has_saved_since(server, vault, run):
    weights = noise(MiB, 113).copy()
    vault.save_async(run, weights).result()
    with treevault.open(server.url) as other:
        other.save(run, noise(MiB, 114))
    weights[5] += 1
    vault.save_async(run, weights).result()
    assert np.array_equal(vault.load(run), weights)


def test_a_body_that_curl_posts_is_stored_as_a_patch(server, run):
    weights = noise(MiB, 115).copy()
    for limit in (MiB, 200):
        body = safetensors.numpy.save({"w": weights})
        url = f"{server.url}/v1/runs/{run}/checkpoints?format=safetensors"
        assert 0 < httpx.post(url, content=body).json()["new_bytes"] <= limit
        weights[5] += 1


@pytest.mark.slow
def test_a_save_goes_on_after_a_restart_with_what_is_missing(server, proxy, vault, run):
    array = noise(192 * MiB, 101)
    proxy.after("sent", 180 * MiB, lambda: (server.kill(), server.start()))
    vault.save(run, array)
    assert proxy.all_happened
    # What was on its way is sent twice, but a fresh start would make it 372 MiB.
    assert proxy.sent < 360 * MiB
    assert np.array_equal(vault.load(run), array)
    assert len(vault.checkpoints(run)) == 1


def test_a_broken_download_is_retried_and_not_called_damage(proxy, vault, run):
    vault.save(run, array := noise(20 * MiB, 102))
    proxy.after("received", 6 * MiB, proxy.cut)
    assert np.array_equal(vault.load(run), array)
    assert proxy.all_happened


def test_damage_on_the_server_names_the_leaf(server, vault, run):
    vault.save(run, {"good": noise(MiB, 103), "bad": noise(MiB, 104)})
    flip_a_bit(server, run, "['bad']")
    with pytest.raises(Damaged) as damage:
        vault.load(run)
    assert damage.value.path == "['bad']"
    assert np.array_equal(vault.load(run, path="['good']"), noise(MiB, 103))


def test_bytes_that_change_on_the_way_are_not_returned(proxy, vault, run):
    vault.save(run, np.full(MiB, ord("a"), np.uint8))
    proxy.alter = lambda data: data.replace(b"a" * 1000, b"b" * 1000, 1)
    with pytest.raises(Damaged):
        vault.load(run)


def test_threads_and_forked_children_share_a_client(server, run):
    client = Client(server.url)
    with treevault.open(server.url) as vault:
        for step in range(8):
            vault.save(run, step)

    def ask(step):
        assert {client.checkpoint(Ref(run, step)).step for _ in range(20)} == {step}

    ask(0)  # The children inherit its connection.
    children = [multiprocessing.get_context("fork").Process(target=ask, args=[i]) for i in range(3)]
    for child in children:
        child.start()
    with ThreadPoolExecutor(5) as pool:
        list(pool.map(ask, range(3, 8)))
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0, 0, 0]


def test_the_next_url_takes_over(server, proxy):
    proxy.down = True
    for _ in range(10):
        assert Client(f"{proxy.url}, {server.url}/").checkpoints("none").items == []


def test_clients_spread_over_the_urls(server, proxy):
    def uses_the_proxy():
        before = proxy.sent
        Client(f"{server.url},{proxy.url}").checkpoints("none")
        return proxy.sent > before

    assert {uses_the_proxy() for _ in range(40)} == {True, False}


@pytest.mark.parametrize("status", [None, 404, 500, 502])
def test_a_new_client_waits_for_its_whole_timeout(monkeypatch, caplog, status):
    clock = SimpleNamespace(now=1.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(treevault.client.session, "time", clock)
    with other_program(status) if status else socket.socket() as peer:
        if not status:
            peer.bind(("127.0.0.1", 0))
            peer = f"http://127.0.0.1:{peer.getsockname()[1]}"
        with pytest.raises(Unavailable):
            Client(peer, timeout=20).runs()
    assert clock.now >= 21 and caplog.text.count("s more") == 1


def test_no_other_404_becomes_not_found(server):
    with other_program(404, b'{"code": "not_found", "detail": "x"}') as other:
        for url in other, f"{server.url}/wrong/prefix":
            with pytest.raises(TreevaultError) as refused:
                Client(url, timeout=0.2).checkpoint(Ref("run"))
            assert type(refused.value) in (TreevaultError, Unavailable)


def test_another_programs_page_is_no_answer():
    with other_program(200, b"<html>") as url, pytest.raises(TreevaultError, match="check the URL"):
        Client(url).runs()


@pytest.mark.parametrize(("status", "advice"), [(413, "bodies of any size"), (407, "a login")])
def test_a_proxys_refusal_is_not_blamed_on_the_url(status, advice):
    with other_program(status) as url, pytest.raises(TreevaultError, match=advice):
        Client(url).runs()


def test_waiting_ends_in_unavailable():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{ours.getsockname()[1]}"
        with pytest.raises(Unavailable, match=f"{url}.*refused"):
            Client(url, timeout=0.2).runs()
        ours.listen()
        with pytest.raises(Unavailable, match="timed out"):
            Client(url, timeout=0.2).runs()
    with other_program(503) as url, pytest.raises(Unavailable, match="503"):
        Client(url, timeout=0.2).runs()


@pytest.mark.parametrize(
    "url",
    [
        "ftp://host",
        "http://",
        "http://host:port",
        "http://a b",
        "http://u:secret@host",
        "http://h?x",
    ],
)
def test_a_malformed_url_is_refused(url):
    with pytest.raises(InvalidInput) as refused:
        Client(url)
    assert "secret" not in str(refused.value)
