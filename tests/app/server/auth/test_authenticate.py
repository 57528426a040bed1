import stat

import httpx
import numpy as np
import pytest

import treevault
from tests.app.server.probes import MiB, bearer, certify, eventually, noise, problem
from tests.damage import pack_file
from tests.servers import Server, free_port
from treevault.client import Client, wire
from treevault_app.server.healthcheck import is_healthy
from treevault_app.server.serve import serve
from treevault_app.server.settings import read_settings
from treevault_schemas.chunks.chunk import Piece
from treevault_schemas.errors import Forbidden, InvalidInput, Unauthorized, Unavailable

WRITE, READ = "write-4f9c2e7b1a", "read-8d3b6a5c0e"


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    settings = {"token": WRITE, "read_token": READ, "allowed_hosts": "vault.example"}
    with Server(tmp_path_factory.mktemp("locked") / "data", **settings) as server:
        yield server


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "evil.example"},
        {"host": "127.0.0.1.evil.example:8700"},
        {"host": "["},
        {"origin": "http://evil.example"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site", "sec-fetch-dest": "image"},
    ],
    ids=str,
)
def test_other_sites_are_refused(http, checkpoints, headers):
    problem(http.post(checkpoints, json=1, headers=headers), 403, "forbidden")
    problem(http.get(checkpoints, headers=headers), 403, "forbidden")


def test_own_pages_tunnels_and_links_are_let_in(shared, http):
    for headers in (
        {"origin": shared.url},
        {"host": "localhost:9000", "origin": "http://localhost:9000"},
        {"host": "[::1]:8700"},
        {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"},
    ):
        reply = http.get("/v1/runs", headers=headers)
        assert reply.status_code == 200
        assert reply.headers["content-security-policy"].startswith("default-src 'self';")


def test_a_malformed_token_is_a_wrong_one(locked):
    with httpx.Client(base_url=locked.url) as http:
        for wrong in (
            "Bearer",
            f"Bearer {WRITE}x",
            "Basic ???",
            b"Basic \xff",
            b"Bearer \xff",
            WRITE,
        ):
            problem(http.get("/v1/runs", headers={"authorization": wrong}), 401, "unauthorized")
        assert http.get("/healthz").json() == {"status": "ok"}


def test_a_reader_loads_but_cannot_end_an_upload(locked, run):
    tree = {"w": noise(5 * MiB)}
    with treevault.open(locked.url, WRITE) as writer, treevault.open(locked.url, READ) as reader:
        writer.save(run, tree)
        np.testing.assert_array_equal(reader.load(run)["w"], tree["w"])
        with pytest.raises(Forbidden, match="read-only"):
            reader.save(run, tree)
        upload, data = writer.store.upload(run), noise(MiB, 1).tobytes()
        [chunk] = upload.put([Piece(data)])
        upload.flush()
        reader.store.release(run)
        writer.gc()
        assert pack_file(locked.data, chunk).exists()
        writer.store.release(run)
        writer.gc()
        assert not pack_file(locked.data, chunk).exists()


def test_the_token_may_be_the_password_of_http_basic(locked):
    url = f"{locked.url}/v1/gc"
    assert httpx.post(url, auth=("anyone", WRITE)).status_code == 200
    forged = httpx.post(url, auth=("", WRITE), headers={"origin": "https://evil.example"})
    problem(forged, 403, "forbidden")
    for proxied in {"origin": "https://vault.example"}, {"host": "vault.example"}:
        assert httpx.post(url, auth=("", WRITE), headers=proxied).status_code == 200


@pytest.mark.parametrize(("path", "status"), [("/none", 404), ("/v1/runs", 401), ("/%ff", 422)])
def test_a_browser_gets_each_failure_as_a_page(locked, path, status):
    reply = httpx.get(locked.url + path, headers={"accept": "text/html,*/*;q=0.8"})
    assert (reply.status_code, reply.text[:14].lower()) == (status, "<!doctype html")


def test_a_browsers_refused_form_gets_a_page(locked):
    headers = {"accept": "text/html", "origin": "http://elsewhere.invalid"}
    reply = httpx.post(f"{locked.url}/sign-in", headers=headers)
    assert reply.status_code == 403 and reply.headers["content-type"].startswith("text/html")


def test_the_client_takes_its_token_from_the_environment(locked, monkeypatch):
    monkeypatch.delenv("TREEVAULT_TOKEN", raising=False)
    with pytest.raises(Unauthorized, match="TREEVAULT_TOKEN"):
        treevault.open(locked.url).save("run", noise(16 * MiB))
    monkeypatch.setenv("TREEVAULT_TOKEN", f"{READ}\r\n")
    assert Client(locked.url).checkpoints("none").items == []


def test_the_log_has_request_ids_and_no_tokens(locked, run):
    headers = bearer(WRITE) | {"x-request-id": run}
    reply = httpx.get(f"{locked.url}/v1/runs?token={READ}", headers=headers)
    assert reply.headers["x-request-id"] == reply.json()["request_id"] == run
    [record] = eventually(lambda: [r for r in locked.requests() if r["request_id"] == run])
    assert (record["method"], record["path"], record["status"]) == ("GET", "/v1/runs", 422)
    assert WRITE not in locked.log and READ not in locked.log
    assert wire.API_HEADER in reply.headers


def test_any_address_but_loopback_needs_a_token():
    assert not read_settings(host="::1").needs_token
    for given in {"host": "0.0.0.0"}, {"host": "::"}, {"host": "node7"}, {"read_token": "r"}:
        assert read_settings(**given).needs_token


def test_a_server_that_others_can_reach_makes_a_token_and_keeps_it(tmp_path):
    with Server(tmp_path / "data", allowed_hosts="vault.example") as server:
        file = tmp_path / "data" / "token"
        token = file.read_text().strip()
        assert len(token) >= 32 and stat.S_IMODE(file.stat().st_mode) == 0o600
        assert str(file) in server.log and token not in server.log
        problem(httpx.get(f"{server.url}/v1/runs"), 401, "unauthorized")
        server.restart()
        assert Client(server.url, token).verify().ok


def test_bad_settings_are_named_without_their_values(monkeypatch):
    monkeypatch.delenv("TREEVAULT_TOKEN", raising=False)
    with pytest.raises(InvalidInput, match=r"port: .*token: ") as refused:
        serve(port=70000, token="sécret")
    assert "sécret" not in str(refused.value)


def test_a_token_is_not_made_up_where_replicas_could_not_share_it(shared):
    # Were the refusal missing, S3 would be looked for at a server of our own.
    environment = {
        "AWS_ENDPOINT_URL": shared.url,
        "AWS_ACCESS_KEY_ID": "none",
        "AWS_SECRET_ACCESS_KEY": "none",
    }
    server = Server("s3://bucket/prefix", allowed_hosts="vault.example", environment=environment)
    with pytest.raises(RuntimeError, match="set TREEVAULT_TOKEN"):
        server.start()


def test_tls_needs_a_certificate_that_the_client_trusts(tmp_path, monkeypatch):
    certificate, key = certify(tmp_path, "IP:127.0.0.1").values()
    with pytest.raises(InvalidInput, match="a PEM certificate and its key"):
        serve(data=tmp_path / "data", port=free_port(), ssl_certfile=key)
    with Server(tmp_path / "data", ssl_certfile=certificate, ssl_keyfile=key) as server:
        with pytest.raises(Unavailable, match="certificate"):
            Client(server.url).runs()
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        with treevault.open(server.url) as vault:
            vault.save("run", noise(9 * MiB))
            np.testing.assert_array_equal(vault.load("run"), noise(9 * MiB))
        assert is_healthy(server.port, tls=True)


def test_the_port_that_kubernetes_sets_for_a_service_is_not_taken_for_a_setting(monkeypatch):
    monkeypatch.setenv("TREEVAULT_PORT", "tcp://127.0.0.1:80")
    assert (read_settings().port, read_settings(port=9000).port) == (8700, 9000)
