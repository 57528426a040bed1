"""A test that takes `place` or `repository` runs on each back end."""

import time
from types import SimpleNamespace

import pytest

from tests.storage.places import Place
from treevault_storage import clock as repository_clock
from treevault_storage.backends.bucket import Bucket
from treevault_storage.backends.directory import Directory
from treevault_storage.maintenance import scheduler


@pytest.fixture(params=["directory", pytest.param("s3", marks=pytest.mark.slow)])
def new_place(request, tmp_path):
    """Makes places: a directory, or a prefix in SeaweedFS."""
    made = []

    def make():
        if request.param == "directory":
            made.append(Place(tmp_path / f"vault{len(made)}"))
        else:
            made.append(Place(request.getfixturevalue("seaweed").location()))
        return made[-1]

    yield make
    for place in made:
        place.close()


@pytest.fixture
def place(new_place):
    return new_place()


@pytest.fixture
def repository(place):
    return place.open()


@pytest.fixture
def directory(tmp_path):
    place = Place(tmp_path / "vault")
    yield place
    place.close()


@pytest.fixture
def clock(monkeypatch):
    """The clocks of this machine and of the store. Add to `ahead`, in seconds, to let time pass."""
    moved = SimpleNamespace(ahead=0, time_ns=lambda: time.time_ns() + int(moved.ahead * 1e9))
    monkeypatch.setattr(repository_clock, "time", moved)
    touched = {}

    def later(key, stat):
        return stat and stat._replace(modified=stat.modified + int(touched.get(key, 0) * 1e6))

    def move_times(backend):
        touch, stat, listing = backend.touch, backend.stat, backend.listing

        def touch_later(self, key):
            touched[key] = moved.ahead
            touch(self, key)

        monkeypatch.setattr(backend, "touch", touch_later)
        monkeypatch.setattr(backend, "stat", lambda self, key: later(key, stat(self, key)))
        if backend.remote:  # A directory's listing calls `stat`.
            monkeypatch.setattr(
                backend, "listing", lambda *a: {k: later(k, s) for k, s in listing(*a).items()}
            )

    move_times(Directory)
    move_times(Bucket)
    return moved


@pytest.fixture(autouse=True)
def sweep_due(monkeypatch):
    """The background thread does nothing, so that a test decides when space comes back."""
    real = scheduler.sweep_due
    monkeypatch.setattr(scheduler, "sweep_due", lambda moment: None)
    return real
