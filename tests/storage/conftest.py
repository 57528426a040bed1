"""A test that takes `place` or `repository` runs on each back end."""

import time
from types import SimpleNamespace

import pytest

from tests.storage.places import Place
from treevault_storage import clock as repository_clock
from treevault_storage.upkeep import sweeper


@pytest.fixture(params=["directory", pytest.param("s3", marks=pytest.mark.slow)])
def new_place(request, tmp_path):
    """Makes places: a directory with SQLite, or SeaweedFS with PostgreSQL."""
    made = []

    def make():
        if request.param == "directory":
            made.append(Place(tmp_path / f"vault{len(made)}"))
        else:
            location = request.getfixturevalue("seaweed").location()
            made.append(Place(location, request.getfixturevalue("postgres")))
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
    """The repository's clock. Add to `ahead`, in seconds, to let time pass."""
    moved = SimpleNamespace(ahead=0, time_ns=lambda: time.time_ns() + int(moved.ahead * 1e9))
    monkeypatch.setattr(repository_clock, "time", moved)
    return moved


@pytest.fixture(autouse=True)
def sweep_due(monkeypatch):
    """The background thread does nothing, so that a test decides when space comes back."""
    real = sweeper.sweep_due
    monkeypatch.setattr(sweeper, "sweep_due", lambda moment: None)
    return real
