"""Object stores when they are away, busy or refusing, and how their settings are found."""

import itertools
import json
import os
import random
import re
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace
from urllib.parse import unquote

import numpy as np
import pytest
from botocore.retries import standard

import treevault
from tests.forks import NUMPY
from tests.storage.relay import SECRET, Relay, refusal
from tests.storage.test_backends import EMULATORS, written
from treevault_schemas.errors import (
    Forbidden,
    InvalidInput,
    RepositoryError,
    StorageFull,
    Unavailable,
    Unreadable,
)
from treevault_storage.backends import bucket
from treevault_storage.backends.bucket import Bucket
from treevault_storage.packs import writer

LARGE = bytes(range(256)) * (6 << 12)
on_s3 = pytest.mark.parametrize(
    "store", [pytest.param("seaweed", marks=pytest.mark.slow)], indirect=True
)


@pytest.fixture(params=EMULATORS)
def store(request, monkeypatch):
    """An emulator's new location, reached through a relay."""
    emulator = request.getfixturevalue(request.param)
    with closing(Relay(emulator.port)) as relay:
        for name, value in emulator.environment.items():
            if value.startswith("http://"):
                monkeypatch.setenv(name, value.replace(f":{emulator.port}", f":{relay.port}"))
        yield SimpleNamespace(relay=relay, location=emulator.location())


def fail_once(relay, method, fault):
    left = [fault]
    relay.fault = lambda asked, path: left.pop() if left and asked == method else None
    return left


def raised(error, call):
    with pytest.raises(error) as caught:
        call()
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


@pytest.mark.parametrize(
    "fault",
    ["drop", refusal(400, "RequestTimeout"), refusal(500, "InternalError"), refusal(429, "Busy")],
    ids=["drop", "400", "500", "429"],
)
@pytest.mark.parametrize("data", [b"small", LARGE], ids=["small", "large"])
def test_an_upload_that_fails_is_sent_again(store, fault, data):
    files, left = Bucket(store.location, 30), fail_once(store.relay, "PUT", fault)
    written(files, "a/b", data)
    assert not left and files.get("a/b") == data


@pytest.mark.parametrize(("method", "fault"), [("PUT", "stall"), ("GET", "stall"), ("GET", "cut")])
def test_a_request_that_stalls_or_breaks_off_is_made_again(store, monkeypatch, method, fault):
    monkeypatch.setattr(bucket, "_STALL_SECONDS", 1)
    files, left = Bucket(store.location, 3.9), fail_once(store.relay, method, fault)
    written(files, "a/b", b"data")
    assert files.get("a/b") == b"data" and not left


@on_s3
def test_each_code_that_botocore_retries_is_retried_and_leaves_random_alone(store):
    files, before = Bucket(store.location, 30), random.getstate()
    files.replace("a/b", b"data")
    codes = standard.ThrottledRetryableChecker._THROTTLED_ERROR_CODES
    for code in codes + standard.TransientRetryableChecker._TRANSIENT_ERROR_CODES:
        left = fail_once(store.relay, "GET", refusal(400, code))
        assert files.get("a/b") == b"data" and not left
    assert random.getstate() == before


def test_each_call_is_one_request(store):
    files, seen = Bucket(store.location, 30), []
    store.relay.fault = lambda method, path: seen.append(method)
    assert files.add("a/b", b"data") and not files.add("a/b", b"other")
    written(files, "a/small", b"data"), written(files, "a/large", LARGE)
    assert files.get("a/b") == b"data" and files.stat("a/b") and files.listing("a", "a/b")
    assert seen == ["PUT"] * 4 + ["GET", "HEAD", "GET"]


@pytest.mark.parametrize("store", ["fake_gcs"], indirect=True)
def test_a_small_load_reads_its_pack_once_and_beside_the_logs_last_listing(store):
    def note(method, path):
        seen.append("list" if "list-type" in path else unquote(path).split("/")[3])
        if len(seen) > 2:
            together.wait()

    seen, together = [], threading.Barrier(2, timeout=60)
    with treevault.open(store.location) as trainer, treevault.open(store.location) as worker:
        trainer.save("run", np.zeros(100)), worker.load("run"), trainer.save("run", np.ones(100))
        store.relay.fault = note
        loaded = worker.load("run")
        store.relay.fault = lambda *_: None
    assert loaded.all() and seen[:2] == ["list", "log"] and sorted(seen[2:]) == ["list", "packs"]


@pytest.mark.parametrize("store", ["fake_gcs"], indirect=True)
def test_packs_are_sent_side_by_side_and_one_that_fails_fails_the_save(store, monkeypatch):
    def meet(method, path):
        if method == "PUT" and "/packs/" in unquote(path) and next(arrivals) < 2:
            return refusal(403, "AccessDenied") if together.wait() else None

    monkeypatch.setattr(writer, "PACK_SIZE", 1)
    arrivals, together = itertools.count(), threading.Barrier(2, timeout=60)
    with treevault.open(store.location) as vault:
        vault.save("run", "first")
        store.relay.fault = meet
        with pytest.raises(Forbidden):
            vault.save("run", np.random.default_rng(0).random(2 << 20))
        assert vault.load("run") == "first"


def test_one_of_many_writers_adds_a_file(store):
    files = Bucket(store.location, 30)
    with ThreadPoolExecutor(8) as pool:
        added = list(pool.map(lambda number: files.add("a/b", b"%d" % number), range(8)))
    assert sum(added) == 1 and files.get("a/b") == b"%d" % added.index(True)


def test_an_add_whose_reply_is_lost_does_not_claim_the_file(store):
    files, left = Bucket(store.location, 30), fail_once(store.relay, "PUT", "lose")
    assert not files.add("a/b", b"data") and not left
    assert files.get("a/b") == b"data"


@on_s3
def test_an_add_that_meets_a_race_is_tried_once_more(store):
    files, race = Bucket(store.location, 600), refusal(409, "ConditionalRequestConflict")
    fail_once(store.relay, "PUT", race)
    assert files.add("a/b", b"data")
    store.relay.fault = lambda *_: race
    assert not files.add("a/c", b"data")


def test_a_listing_starts_after_a_key_and_has_each_files_stat(store):
    files, began = Bucket(store.location, 30), time.time()
    stats = {key: written(files, key, key.encode()) for key in ("a/1", "a/2", "a/3/x", "b/4")}
    assert list(files.listing("a")) == ["a/1", "a/2", "a/3/x"]
    assert list(files.listing("a", "a/11")) == list(files.listing("a", "a/1")) == ["a/2", "a/3/x"]
    assert files.listing("a", "a/3/x") == {}
    for key, stat in files.listing("a").items():
        assert stat[:2] == stats[key][:2] == files.stat(key)[:2]
        for modified in (stat.modified, files.stat(key).modified):
            assert began - 1 <= modified / 1e6 <= time.time() + 1


@pytest.mark.parametrize(("status", "code"), [(403, "InvalidObjectState"), (409, "BlobArchived")])
def test_an_archived_file_is_unreadable_at_once(store, status, code):
    files, seen = Bucket(store.location, 600), []
    store.relay.fault = lambda *request: seen.append(request) or refusal(status, code)
    for call in (lambda: files.get("a/b"), lambda: files.read_into("a/b", 0, memoryview(b"."))):
        message = raised(Unreadable, call)
        assert f"{store.location}/a/b" in message and code in message
    assert len(seen) == 2


@on_s3
@pytest.mark.parametrize(
    "reply", [(301, "PermanentRedirect"), (400, "AuthorizationHeaderMalformed")]
)
@pytest.mark.parametrize("call", ["get", "stat", "listing"])
def test_a_bucket_in_another_region_is_followed(store, monkeypatch, reply, call):
    def in_ireland(method, path, headers, body, pass_on=store.relay.pass_on):
        if "/eu-west-1/" in headers.get("Authorization", ""):
            return pass_on(method, path, headers, body)
        return reply[0], [("x-amz-bucket-region", "eu-west-1")], refusal(*reply)[2]

    Bucket(store.location, 30).replace("a/b", b"data")
    monkeypatch.setattr(store.relay, "pass_on", in_ireland)
    assert getattr(Bucket(store.location, 30), call)("a" if call == "listing" else "a/b")


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("drop", Unavailable),
        (refusal(503, "SlowDown"), Unavailable),
        (refusal(403, "AccessDenied"), Forbidden),
        (refusal(401, "NoAuthenticationInformation"), Forbidden),
        (refusal(507, "InsufficientStorage"), StorageFull),
        (refusal(400, "InvalidArgument"), RepositoryError),
    ],
    ids=["drop", "503", "403", "401", "507", "400"],
)
@pytest.mark.slow
def test_a_failure_that_lasts_is_never_taken_for_an_absent_file(store, fault, error):
    Bucket(store.location, 30).replace("a/b", b"data")
    files = Bucket(store.location, 0.2 if error in (Unavailable, StorageFull) else 4)
    store.relay.fault = lambda *_: fault
    for call in (
        lambda: files.replace("a/c", b"data"),
        lambda: files.get("a/b"),
        lambda: files.read_into("a/b", 1, memoryview(bytearray(1))),
        lambda: files.stat("a/b"),
        lambda: files.keys("a"),
        lambda: files.remove(["a/b"]),
    ):
        assert store.location in raised(error, call)


def test_a_bucket_that_does_not_exist_is_no_empty_one(store):
    files = Bucket(store.location.replace("vaults", "absent"), 5)
    if not store.location.startswith("gs"):  # Its emulator answers this with a 500.
        raised(RepositoryError, lambda: files.keys("a"))
    store.relay.fault = lambda *_: refusal(404, "NoSuchBucket")
    for call in (lambda: files.get("a/b"), lambda: files.replace("a/b", b"")):
        assert "NoSuchBucket" in raised(RepositoryError, call)


@on_s3
def test_a_delete_that_is_denied_inside_a_200_is_forbidden(store):
    key = f"{store.location.removeprefix('s3://vaults/')}/a/b"
    row = f"<Error><Key>{key}</Key><Code>AccessDenied</Code><Message>Denied</Message></Error>"
    store.relay.fault = lambda *_: (200, [], f"<DeleteResult>{row}</DeleteResult>".encode())
    assert "AccessDenied" in raised(Forbidden, lambda: Bucket(store.location, 600).remove(["a/b"]))


@on_s3
def test_a_profile_gives_the_credentials_and_the_endpoint(store, tmp_path, monkeypatch):
    Bucket(store.location, 30).replace("a/b", b"data")
    lines = ["[profile lab]", "region = us-east-1"]
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"):
        lines += [f"{name.lower().replace('aws_endpoint', 'endpoint')} = {os.environ[name]}"]
        monkeypatch.delenv(name)
    (tmp_path / "config").write_text("\n".join(lines))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert Bucket(store.location, 30).get("a/b") == b"data"
    monkeypatch.setenv("AWS_PROFILE", "lba")
    assert "lba" in raised(RepositoryError, lambda: Bucket(store.location, 30).get("a/b"))


@on_s3
@pytest.mark.parametrize("name", ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT"])
def test_other_variables_name_the_endpoint(store, monkeypatch, name):
    Bucket(store.location, 30).replace("a/b", b"data")
    monkeypatch.setenv(name, os.environ["AWS_ENDPOINT_URL"])
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert Bucket(store.location, 30).get("a/b") == b"data"


@on_s3
def test_wrong_or_absent_credentials_are_forbidden_at_once(store, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    assert "Signature" in raised(Forbidden, lambda: Bucket(store.location, 600).get("a"))
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "AWS_PROFILE" in raised(Forbidden, lambda: Bucket(store.location, 600).get("a"))


@pytest.mark.parametrize("store", ["fake_gcs"], indirect=True)
def test_googles_federated_credentials_are_exchanged_for_a_token(store, tmp_path, monkeypatch):
    def google(method, path, headers, body, pass_on=store.relay.pass_on):
        if path == "/token" and b"subject_token=badge" in body:
            return 200, [], b'{"access_token": "federated", "expires_in": 3600}'
        if path == "/token":
            return 400, [], b'{"error": "invalid_grant"}'
        if headers["Authorization"] == "Bearer federated":
            return pass_on(method, path, headers, body)
        return refusal(401, "AuthenticationRequired")

    Bucket(store.location, 30).replace("a/b", b"data")
    url, badge = os.environ["GOOGLE_BASE_URL"], tmp_path / "badge"
    account = {
        "type": "external_account",
        "audience": "pool",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{url}/token",
        "credential_source": {"file": str(badge)},
    }
    (tmp_path / "account.json").write_text(json.dumps(account))
    monkeypatch.setattr(store.relay, "pass_on", google)
    monkeypatch.delenv("GOOGLE_SERVICE_ACCOUNT_KEY")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    badge.write_text("badge")
    left = fail_once(store.relay, "POST", "drop")
    assert Bucket(store.location, 30).get("a/b") == b"data" and not left
    badge.write_text("expired")
    assert "invalid_grant" in raised(Forbidden, lambda: Bucket(store.location, 600).get("a/b"))


@pytest.mark.slow
@pytest.mark.parametrize("store", ["azurite"], indirect=True)
def test_a_shared_access_signature_is_in_no_message(store, monkeypatch):
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")
    monkeypatch.setenv("AZURE_STORAGE_SAS_KEY", f"sv=2021-08-06&sig={SECRET}")
    raised(Forbidden, lambda: Bucket(store.location, 5).get("a"))


@pytest.mark.parametrize(
    "url", ["s3://", "s3://b/a//c", "gs://b/..", f"az://key:{SECRET}@b/x", "s3://b/\n", "ftp://b"]
)
def test_a_location_that_means_nothing_is_refused(url):
    assert "s3://bucket/prefix" in raised(InvalidInput, lambda: Bucket(url, 1))


WRITE_A_PACK = """
import re, sys, threading, time
from treevault_storage.backends.bucket import Bucket

def held():
    return int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1]) >> 10

def watch():
    while True:
        seen.append(held()), time.sleep(0.002)

files, piece, seen = Bucket(sys.argv[1], 60), bytes(range(256)) * 4096, []
files.replace("first", b".")
before, new = held(), files.create("pack")
threading.Thread(target=watch, daemon=True).start()
for _ in range(64):
    new.write(piece)
print(new.finish().size >> 20, max(seen) - before)
"""


@pytest.mark.slow
def test_a_pack_is_not_held_in_memory(store):
    size, held = map(int, NUMPY.run("-c", WRITE_A_PACK, store.location).stdout.split())
    assert size == 64 and held < 40


def test_a_fork_is_refused_and_does_not_hang(store):
    program = (
        "import os, sys; from treevault_storage.backends.bucket import Bucket;"
        "files = Bucket(sys.argv[1], 5); files.get('a'); os.wait() if os.fork() else files.get('a')"
    )
    assert re.search("RepositoryError.*spawn", NUMPY.run("-c", program, store.location).stderr)
