"""S3 and PostgreSQL when they are away, busy or refusing."""

import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.storage.places import hashes_of, large, load, save
from treevault_schemas.errors import Forbidden, InvalidInput, RepositoryError, Unavailable
from treevault_schemas.refs import Ref
from treevault_storage.repository import Repository

pytestmark = pytest.mark.parametrize("new_place", ["s3"], indirect=True)

A, B = {"w": large(0)}, {"w": large(1)}


class Gate(BaseHTTPRequestHandler):
    """Passes requests on to SeaweedFS, unless `server.refusal()` gives "drop" or (status, code)."""

    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        refusal = self.server.refusal()
        if refusal == "drop":
            return
        if refusal:
            data = f"<Error><Code>{refusal[1]}</Code><Token>hunter2</Token></Error>".encode()
            status, headers = refusal[0], [("Content-Length", len(data))]
        else:
            onward = HTTPConnection("127.0.0.1", self.server.onward)
            onward.request(self.command, self.path, body, dict(self.headers))
            reply = onward.getresponse()
            status, headers, data = reply.status, reply.getheaders(), reply.read()
            onward.close()
        self.send_response_only(status)
        for name, value in headers:
            if name != "Transfer-Encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = handle_request


@pytest.fixture
def gate(seaweed, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Gate) as server:
        server.onward, server.refusal = seaweed.port, lambda: None
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("refusal", "error"),
    [
        ("drop", Unavailable),
        ((503, "SlowDown"), Unavailable),
        ((500, "InternalError"), Unavailable),
        ((403, "AccessDenied"), Forbidden),
    ],
)
def test_an_outage_of_s3_is_no_damage_and_loses_nothing(
    gate, new_place, monkeypatch, refusal, error
):
    monkeypatch.setattr("treevault_storage.backends.s3.RETRY_SECONDS", 0.001)
    place = new_place()
    repository = place.open()
    save(repository, "r", A)
    gate.refusal = lambda: refusal
    calls = [lambda: save(repository, "r", B), lambda: load(repository, "r")]
    for call in (*calls, repository.gc, repository.verify, repository.ping):
        with pytest.raises(error) as caught:
            call()
        assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    gate.refusal = lambda: None
    assert (load(repository, "r"), save(repository, "r", B).step) == (A, 1)
    assert repository.verify().ok
    place.close()


def test_a_brief_slow_down_is_retried(gate, new_place):
    place = new_place()
    repository, refusals = place.open(), iter([(503, "SlowDown"), None, (500, "InternalError")])
    gate.refusal = lambda: next(refusals, None)
    save(repository, "r", A)
    assert load(repository, "r") == A and next(refusals, "none left") == "none left"
    place.close()


def test_a_crash_of_postgresql_is_unavailable_and_loses_nothing(place, repository, postgres):
    save(repository, "r", A)
    postgres.stop()
    try:
        for call in (lambda: save(repository, "r", B), repository.ping, repository.gc, place.open):
            with pytest.raises(Unavailable) as caught:
                call()
            assert postgres.password not in "".join(traceback.format_exception(caught.value))
    finally:
        postgres.start()
    assert (load(repository, "r"), save(repository, "r", B).step) == (A, 1)
    repository.delete(Ref("r", 0))
    repository.gc()
    assert place.blobs() == hashes_of(B)


def test_wrong_settings_are_named_without_their_secrets(place, postgres, monkeypatch):
    with pytest.raises(InvalidInput, match="needs a catalog"):
        Repository(place.location)
    with pytest.raises(RepositoryError, match="NoSuchBucket"):
        Repository("s3://absent/prefix", place.catalog)
    for location in ("s3://", "s3://vaults/a//b", "s3://vaults/..", "s3://key:hunter2@vaults/x"):
        with pytest.raises(InvalidInput, match="s3://bucket/prefix"):
            Repository(location, place.catalog)
    with pytest.raises(Forbidden, match="authentication failed") as wrong_password:
        Repository(place.location, place.catalog.replace(postgres.password, "hunter2"))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    with pytest.raises(Forbidden, match="SignatureDoesNotMatch") as wrong_key:
        place.open()
    for caught in (wrong_password, wrong_key):
        assert "hunter2" not in str(caught.value) + str(caught.value.__cause__)


def test_listings_and_removals_go_past_one_page(place):
    keys = [f"many/{number:04}" for number in range(1005)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda key: place.files.put(key, b""), ["manyother/x", *keys]))
    assert sorted(place.files.keys("many")) == keys
    place.files.remove([*keys, "many/absent"])
    assert place.files.keys("many") == []


def test_a_manifest_too_large_for_one_request_is_stored_whole(place):
    place.files.put("manifests/large", data := large(0, 17 << 20))
    assert place.files.get("manifests/large") == data
