"""S3 when it is away, busy or refusing."""

from contextlib import closing

import pytest

from tests.storage.places import delete, hashes_of, large, load, save
from tests.storage.relay import Relay, refusal
from treevault_schemas.errors import Forbidden, Unavailable
from treevault_schemas.store import HOLD_SECONDS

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
    bucket = repository._log.backend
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


def test_with_deletes_denied_gc_says_so_and_saves_go_on(place, repository, monkeypatch, clock):
    def deny(backend, keys):
        raise Forbidden("AccessDenied")

    save(repository, "r", A)
    delete(repository, "r")
    with monkeypatch.context() as patch:
        patch.setattr(type(place.files), "remove", deny)
        with pytest.raises(Forbidden):
            repository.gc()
        save(repository, "r", B), save(repository, "r", A, 0, overwrite=True)
    clock.ahead += HOLD_SECONDS + 10  # The saves could not remove their holds.
    repository.gc()
    assert (load(repository, "r"), place.large_chunks()) == (A, hashes_of(A))
