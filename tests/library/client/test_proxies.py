"""The client behind proxies, and before a server of another version."""

import os
import select
import uuid
from base64 import b64encode
from contextlib import closing

import httpx
import numpy as np
import pytest

import treevault
from tests.app.server.probes import MiB, bearer, certify, noise, problem
from tests.app.server.proxy import Proxy
from tests.app.server.relays import Relay, traefik
from tests.servers import Server
from treevault.client.address import Address
from treevault.client.proxies import proxy_for
from treevault_schemas.errors import InvalidInput, NotFound, TreevaultError, Unavailable

TOKEN = "token-5e1f"
LOGIN = "Basic " + b64encode(b"me:p@ss").decode()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    data = tmp_path_factory.mktemp("proxied") / "data"
    with Server(data, token=TOKEN, allowed_hosts="vault.test") as running:
        yield running


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


def round_trip(url):
    run, tree = uuid.uuid4().hex, [np.zeros(MiB), noise(MiB), *map(np.arange, range(300))]
    with treevault.open(url, TOKEN) as vault:
        vault.save(run, tree)
        np.testing.assert_equal(vault.load(run), tree)
        with pytest.raises(NotFound):
            vault.load(f"{run}@7")


def test_a_proxy_may_compress_what_it_is_asked_to(server):
    with Relay(server, compress="asked") as relay:
        round_trip(relay.url)


def test_a_proxy_that_compresses_unasked_is_named_and_not_taken_for_damage(server):
    named = pytest.raises(TreevaultError, match="honour Accept-Encoding")
    with Relay(server, compress="always") as relay, named as refused:
        round_trip(relay.url)
    assert type(refused.value) is TreevaultError


@pytest.mark.slow
def test_checkpoints_pass_through_traefik(server, tmp_path):
    with traefik(server, tmp_path, "/vault") as url:
        asking = bearer(TOKEN) | {"accept-encoding": "zstd"}
        with httpx.stream("GET", f"{url}/openapi.json", headers=asking) as reply:
            assert reply.headers["content-encoding"] == "zstd"
        round_trip(url)


@pytest.mark.slow
def test_a_proxys_limit_on_bodies_is_reported_over_tls(server, tmp_path, monkeypatch):
    tls = certify(tmp_path, "IP:127.0.0.1")
    monkeypatch.setenv("SSL_CERT_FILE", str(tls["ssl_certfile"]))
    with (
        traefik(server, tmp_path, "/vault", tls, MiB) as url,
        treevault.open(url, TOKEN, timeout=30) as vault,
        pytest.raises(TreevaultError, match=r"413.*bodies of any size"),
    ):
        vault.save("large", noise(32 * MiB, 7))


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "ALL_PROXY"])
def test_http_goes_through_the_proxy_of_the_environment(server, monkeypatch, variable):
    with Relay(server) as relay:
        monkeypatch.setenv(variable, relay.url.replace("//", "//me:p%40ss@"))
        round_trip("http://vault.test:8700")
    assert {
        (path.partition("/v1")[0], headers["host"], headers["proxy-authorization"])
        for _, path, headers in relay.seen
    } == {("http://vault.test:8700", "vault.test:8700", LOGIN)}


def test_https_goes_through_a_tunnel_that_hides_the_token(tmp_path, monkeypatch):
    tls = certify(tmp_path, "DNS:vault.test")
    with (
        Server(tmp_path / "data", token=TOKEN, allowed_hosts="vault.test", **tls) as server,
        Relay(server) as relay,
    ):
        monkeypatch.setenv("SSL_CERT_FILE", str(tls["ssl_certfile"]))
        monkeypatch.setenv("HTTPS_PROXY", relay.url.replace("//", "//me:p%40ss@"))
        round_trip("https://vault.test")
    assert {
        (method, path, headers["proxy-authorization"], headers["authorization"])
        for method, path, headers in relay.seen
    } == {("CONNECT", "vault.test:443", LOGIN, None)}


def test_loopback_never_goes_through_a_proxy(server, monkeypatch):
    with Relay(server) as relay:
        monkeypatch.setenv("http_proxy", relay.url)
        round_trip(server.url)
    assert relay.seen == []
    for host in "localhost", "localhost.", "127.0.0.2", "127.1", "::1", "::ffff:127.0.0.1", "::":
        assert proxy_for("http", host, 8700) is None


@pytest.mark.parametrize(
    ("exceptions", "direct", "proxied"),
    [
        ("a.test, .CORP", "vault.corp", "vaultcorp"),
        ("*.corp", "vault.corp", "corp.test"),
        ("vault:8700,other:1", "vault", "other"),
        ("10.0.0.0/8", "10.2.3.4", "11.2.3.4"),
        ("[fd00::1]:8700", "fd00::1", "fd00::2"),
    ],
)
def test_no_proxy_lists_the_exceptions(monkeypatch, exceptions, direct, proxied):
    monkeypatch.setenv("http_proxy", "proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", exceptions)
    assert proxy_for("http", direct, 8700) is None
    assert proxy_for("http", proxied, 8700)[1:3] == ("proxy.test", 3128)
    assert proxy_for("https", proxied, 8700) is None
    monkeypatch.setenv("NO_PROXY", "*")
    assert proxy_for("http", proxied, 8700) is None


def test_errors_name_the_proxy_but_not_its_password(monkeypatch):
    with Proxy() as dead:
        monkeypatch.setenv("http_proxy", dead.url.replace("//", "//me:hidden@"))
        with pytest.raises(Unavailable, match=f"{dead.port}, the proxy in http_proxy") as failed:
            treevault.client.Client("http://vault.test", timeout=0.1).runs()
    monkeypatch.setenv("http_proxy", "socks5://me:hidden@proxy.test")
    with pytest.raises(InvalidInput, match="list it in no_proxy") as refused:
        treevault.open("http://vault.test")
    assert "hidden" not in f"{failed.value}{refused.value}"


def test_a_connection_that_was_closed_while_idle_is_not_used(server):
    with Proxy(server.port) as proxy, closing(Address(proxy.url)) as address:
        first = address.take(60)
        first.request("GET", "/healthz")
        first.getresponse().read()
        address.keep(first)
        assert address.take(60) is first
        address.keep(first)
        proxy.cut()
        select.select([first.sock], [], [], 60)
        with closing(address.take(60)) as second:
            assert second is not first and first.sock is None


def test_untag_of_a_mistyped_tag_fails_after_the_connection_went_stale(server):
    with Proxy(server.port) as proxy, treevault.open(proxy.url, TOKEN) as vault:
        vault.save("stale", 1, tags=["prod"])
        proxy.cut()
        with pytest.raises(NotFound, match="prod"):
            vault.untag("stale", "prdo")


def test_a_server_of_another_version_is_sent_no_change(server):
    with Relay(server, version="1") as relay, treevault.open(relay.url, TOKEN) as vault:
        for call in (
            lambda: vault.set_retention("run", keep_last=1),
            lambda: vault.save("run", 1),
            lambda: vault.load("absent"),
            vault.runs,
        ):
            with pytest.raises(TreevaultError, match=r"speaks version 1 .* upgrade") as refused:
                call()
            assert type(refused.value) is TreevaultError
    assert {method for method, _, _ in relay.seen} == {"GET"}


def test_a_client_of_another_version_is_told_to_upgrade(server):
    later = httpx.get(f"{server.url}/v1/runs", headers=bearer(TOKEN) | {"treevault-api": "3"})
    assert "version 3" in problem(later, 422, "invalid_input")["detail"]
