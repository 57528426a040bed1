"""S3 and PostgreSQL when they are away, busy or refusing."""

import traceback
from contextlib import closing

import psycopg
import pytest

from tests.storage.places import delete, hashes_of, large, load, save
from tests.storage.relay import Relay, refusal
from treevault_schemas.errors import Forbidden, InvalidInput, Unavailable
from treevault_storage.repository import Repository

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("new_place", ["s3"], indirect=True)]

A, B = {"w": large(0)}, {"w": large(1)}


@pytest.fixture
def relay(seaweed, monkeypatch):
    with closing(Relay(seaweed.port)) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{relay.port}")
        yield relay


@pytest.mark.parametrize(
    ("reply", "error"),
    [(refusal(503, "SlowDown"), Unavailable), (refusal(403, "AccessDenied"), Forbidden)],
)
def test_an_outage_of_s3_is_no_damage_and_loses_nothing(relay, new_place, reply, error):
    place = new_place()
    save(repository := place.open(), "r", A)
    bucket = repository._ledger.backend
    if error is Unavailable:  # Only during the outage: a slow reply at another time is none.
        bucket._timeout, bucket._connections = 0.3, {}
    relay.fault = lambda *_: reply
    calls = [lambda: save(repository, "r", B), lambda: load(repository, "r")]
    for call in (*calls, repository.gc, repository.verify, repository.ping):
        with pytest.raises(error):
            call()
    relay.fault, bucket._timeout, bucket._connections = lambda *_: None, 120, {}
    assert (load(repository, "r"), save(repository, "r", B).step) == (A, 1)
    assert repository.verify().ok
    place.close()


def test_with_deletes_denied_gc_says_so_and_saves_go_on(place, repository, monkeypatch):
    def deny(backend, keys):
        raise Forbidden("AccessDenied")

    save(repository, "r", A)
    delete(repository, "r")
    with monkeypatch.context() as patch:
        patch.setattr(type(place.files), "remove", deny)
        with pytest.raises(Forbidden):
            repository.gc()
        save(repository, "r", A)
    repository.gc()
    assert (load(repository, "r"), place.large_chunks()) == (A, hashes_of(A))


def administer(postgres, place, *statements):
    """Give the place a database of its own, which the statements name, and cut its connections."""
    name = f"own_{place.location[-16:]}"
    place.catalog = postgres.url(name)
    with psycopg.connect(postgres.url("postgres"), autocommit=True) as admin:
        for statement in statements:
            admin.execute(statement.format(name))
        admin.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = %s",
            [name],
        )


def test_a_primary_that_is_read_only_is_unavailable_and_still_loads(place, postgres):
    administer(postgres, place, "CREATE DATABASE {}")
    save(repository := place.open(), "r", A)
    administer(postgres, place, "ALTER DATABASE {} SET default_transaction_read_only = on")
    with pytest.raises(Unavailable, match="read-only"):
        save(repository, "r", B)
    assert load(repository, "r") == A
    administer(postgres, place, "ALTER DATABASE {} RESET default_transaction_read_only")
    assert save(repository, "r", B).step == 1


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_a_database_of_any_encoding_serves(place, postgres, encoding):
    create = f"CREATE DATABASE {{}} ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0"
    administer(postgres, place, create)
    save(place.open(), "é😀", A, tags=("ü",))
    assert load(place.open(), "é😀@ü") == A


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
    delete(repository, "r@0")
    repository.gc()
    assert place.large_chunks() == hashes_of(B)


def test_wrong_settings_are_named_without_their_secrets(place, postgres):
    with pytest.raises(InvalidInput, match="needs a catalog"):
        Repository(place.location)
    with pytest.raises(Forbidden, match="authentication failed") as wrong_password:
        Repository(place.location, place.catalog.replace(postgres.password, "hunter2"))
    assert "hunter2" not in str(wrong_password.value) + str(wrong_password.value.__cause__)
