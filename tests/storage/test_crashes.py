"""An acknowledged change survives anything. One that is not is there whole, or not at all."""

import errno
import itertools
import os
import random
import shutil
import sqlite3
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import pytest
from treevault_storage.housekeeping import Housekeeping
from treevault_storage.recover import recover

from tests.storage.faults import Disk, operations, write_image
from tests.storage.places import (
    LONG,
    Place,
    contents,
    cut,
    hashes_of,
    key_of,
    large,
    new_id,
    save,
    send,
)
from tests.storage.services import MEMORY
from treevault_schemas.checkpoints import Retention
from treevault_schemas.errors import NotFound, TreevaultError
from treevault_schemas.refs import Ref
from treevault_schemas.store import HOLD_SECONDS

A, B, C = ({"shared": large(0), "own": large(n), "small": b"%d" % n} for n in (1, 2, 3))
START = {"r@1": (A, ("prod",)), "r@2": (B, ())}


class Scenario(NamedTuple):
    act: Callable
    after: dict
    prepare: Callable = lambda place, repository: None
    before: dict = START
    expired: dict | None = None
    """What a recovery may bring back, since retention leaves manifests to gc."""
    sent: tuple = ()
    """The blobs that it stores without a commit."""


def delete(repository):
    with suppress(NotFound):
        repository.delete(Ref("r", 1), force=True)


def leave_a_damaged_blob(place, repository):
    save(repository, "gone", C)
    repository.delete(Ref("gone"))
    place.files.put(key_of(C["own"]), b"cut short")


SCENARIOS = {
    "save": Scenario(
        lambda r: save(r, "r", C, 3, tags=("new",)),
        {**START, "r@3": (C, ("new",))},
        leave_a_damaged_blob,
    ),
    "small save": Scenario(lambda r: save(r, "r", C, 3, inline=True), {**START, "r@3": (C, ())}),
    "overwrite": Scenario(lambda r: save(r, "r", C, 2, overwrite=True), {**START, "r@2": (C, ())}),
    "delete": Scenario(delete, {"r@2": (B, ())}),
    "retention in a save": Scenario(
        lambda r: save(r, "r", C, 3),
        {"r@1": (A, ("prod",)), "r@3": (C, ())},
        lambda place, r: r.set_retention("r", Retention(keep_last=1)),
        expired={"r@2": (B, ())},
    ),
    "new policy": Scenario(
        lambda r: r.set_retention("r", Retention(keep_last=1)),
        {"r@1": (A, ("prod",)), "r@3": (C, ())},
        lambda place, r: save(r, "r", C, 3),
        {**START, "r@3": (C, ())},
        {"r@2": (B, ())},
    ),
    "gc": Scenario(
        lambda r: r.gc(),
        {**START, "r@2": (C, ())},
        lambda place, r: save(r, "r", C, 2, overwrite=True),
        {**START, "r@2": (C, ())},
    ),
    "first upload": Scenario(
        lambda r: send(r, new_id(), cut(C)[1]), {}, before={}, sent=tuple(cut(C)[0].blobs)
    ),
    "first save": Scenario(lambda r: save(r, "r", C, 0), {"r@0": (C, ())}, before={}),
}


@pytest.fixture(autouse=True)
def _no_sweep_at_close(monkeypatch):
    monkeypatch.setattr(Housekeeping, "sweep", lambda self: None)


@pytest.fixture
def scratch(tmp_path):
    with tempfile.TemporaryDirectory(dir=MEMORY or tmp_path) as path:
        yield Path(path)


def set_up(place, scenario):
    if scenario.before:
        repository = place.open()
        save(repository, "r", A, 1, tags=("prod",))
        save(repository, "r", B, 2)
        scenario.prepare(place, repository)
        place.close()
    return place


def check(place, repository, scenario, acknowledged, clock):
    """The promise holds, nothing leaks, and doing it again gives what was asked for."""
    found = contents(repository)
    assert found == scenario.after or (found == scenario.before and not acknowledged)
    assert repository.verify().ok
    assert not (acknowledged and repository.missing(new_id(), scenario.sent))
    clock.ahead += HOLD_SECONDS + 100
    repository.gc()
    assert place.blobs() == hashes_of(*(tree for tree, _ in found.values()))
    assert len(place.manifests()) == len(found)
    if not acknowledged:
        scenario.act(repository)
        assert contents(repository) == scenario.after


def check_without_catalog(place, scenario, acknowledged):
    """The files alone hold each checkpoint whole, and all that was acknowledged."""
    place.lose_catalog()
    assert recover(place.location).damaged == 0
    found = contents(place.open())
    if acknowledged:
        assert found in (scenario.after, {**scenario.after, **(scenario.expired or {})})
    for ref in {*found, *scenario.before.keys() & scenario.after.keys()}:
        allowed = [state[ref][0] for state in (scenario.before, scenario.after) if ref in state]
        assert found[ref][0] in allowed


# Errors


class Failing:
    """Fails the Nth operation. A write that fails may still have happened, so that counts too."""

    def __init__(self, number, kind, postgres):
        self.left, self.kind, self.postgres = number, kind, postgres

    def __call__(self, name, args, do):
        if self.kind == "ENOSPC" and name in ("SELECT", "stat", "scandir", "unlink"):
            return do()
        self._count(name)
        result = do()
        if name in ("COMMIT", "replace", "put", "delete"):
            self._count(name)
        return result

    def _count(self, name):
        self.left -= 1
        if self.left == 0 or (self.left < 0 and self.kind == "ENOSPC"):  # A disk stays full.
            raise self._error(name)

    def _error(self, name):
        number = getattr(errno, self.kind)
        if name.islower():
            return OSError(number, os.strerror(number))
        if self.postgres:
            return pytest.importorskip("psycopg").OperationalError("the connection is lost")
        error = sqlite3.OperationalError(os.strerror(number))
        error.sqlite_errorcode = (
            sqlite3.SQLITE_FULL if self.kind == "ENOSPC" else sqlite3.SQLITE_IOERR
        )
        return error


def fail_each(places, scenario, kind, clock, numbers):
    for count, (number, place) in enumerate(zip(numbers, places, strict=False)):
        failing, acknowledged = Failing(number, kind, place.postgres), False
        with closing(place):
            repository = place.open()
            with operations(failing), suppress(TreevaultError):
                scenario.act(repository)
                acknowledged = True
            check(place, repository, scenario, acknowledged, clock)
        if failing.left > 0:
            assert acknowledged and count > 0
            return count


@pytest.mark.parametrize("kind", ["EIO", "ENOSPC"])
@pytest.mark.parametrize("name", [name for name in SCENARIOS if SCENARIOS[name].before])
def test_any_operation_may_fail(scratch, clock, name, kind):
    original = set_up(Place(scratch / "original"), SCENARIOS[name])

    def copies():
        while True:
            yield original.copy_to(scratch / "copy")
            shutil.rmtree(scratch / "copy")

    print("failures:", fail_each(copies(), SCENARIOS[name], kind, clock, itertools.count(1)))


@pytest.mark.parametrize("name", SCENARIOS)
def test_any_request_to_s3_or_postgresql_may_fail(seaweed, postgres, clock, name):
    scenario, stride = SCENARIOS[name], 1 if LONG else 17
    places = (set_up(Place(seaweed.location(), postgres), scenario) for _ in itertools.count())
    numbers = itertools.count(1 + len(name) % stride, stride)
    print("S3 failures:", fail_each(places, scenario, "EIO", clock, numbers))


# Process death and power cuts


def death(disk):
    """The operating system still has all that was written."""
    return [disk.image(lambda: True, lambda: True)]


def power_cut(disk, dice=random.Random(0)):  # noqa: B008
    def coin():
        return dice.random() < 0.5

    return [
        disk.image(lambda: False, lambda: False),
        disk.image(lambda: True, lambda: False),
        *(disk.image(coin, coin) for _ in range(10 if LONG else 0)),
    ]


def images_during(scenario, top, crash, skipped=None):
    """Each distinct (image, acknowledged) that a crash could leave, and the kinds of fsync seen."""
    top.mkdir()
    place = set_up(Place(top / "jobs" / "vault"), scenario)
    images, kinds = {}, set()

    def record(acknowledged):
        for image in crash(disk):
            images[tuple(image.items()), acknowledged] = None

    def around(name, args, do):
        if name == "SELECT":
            return do()
        record(False)
        if name == "write":  # Only half of it, so that a crash comes in the middle too.
            return os.write(args[0], args[1][: max(4096, len(args[1]) // 2)])
        if name != "fsync":
            return do()
        kinds.add(kind := kind_of_sync(disk.path_of(args[0]).relative_to(top)))
        return None if kind == skipped else disk.synced(args[0])

    with closing(Disk(top)) as disk, closing(place):
        with operations(around):
            scenario.act(place.open())
        record(True)
    shutil.rmtree(top)
    return [(dict(items), acknowledged) for items, acknowledged in images], kinds


def kind_of_sync(path):
    """The function that asked for it, and its file or folder with the hashes left out."""
    frame = sys._getframe()
    while frame.f_code.co_name not in ("create", "put", "add", "remove"):
        frame = frame.f_back
    kept = [part if part.isalpha() and len(part) > 2 else "*" for part in path.parts]
    what = frame.f_locals.get("key", "").partition("/")[0] if path.suffix == ".part" else ""
    return frame.f_code.co_name, "/".join(kept), what


def check_images(images, scenario, top, clock):
    for image, acknowledged in images:
        for lose_catalog in (False, True):
            write_image(image, top)
            try:
                with closing(Place(top / "jobs" / "vault")) as place:
                    if not lose_catalog:
                        check(place, place.open(), scenario, acknowledged, clock)
                    elif "jobs/vault/treevault.json" in image:
                        check_without_catalog(place, scenario, acknowledged)
            finally:
                shutil.rmtree(top)


@pytest.mark.parametrize("crash", [death, power_cut])
@pytest.mark.parametrize("name", SCENARIOS)
def test_a_crash_may_come_at_any_operation(scratch, clock, name, crash):
    images, _ = images_during(SCENARIOS[name], scratch / "top", crash)
    check_images(images, SCENARIOS[name], scratch / "top", clock)
    print(f"{crash.__name__} images:", len(images))


def test_without_any_one_fsync_a_power_cut_breaks_the_promise(scratch, clock):
    top, users = scratch / "top", {}
    for scenario in SCENARIOS.values():
        for kind in images_during(scenario, top, lambda disk: [])[1]:
            users.setdefault(kind, []).append(scenario)

    def breaks(scenario, kind):
        images, _ = images_during(scenario, top, power_cut, kind)
        try:
            check_images(images[-2:] + images[:-2], scenario, top, clock)
        except (AssertionError, TreevaultError, KeyError):
            return True

    needless = [kind for kind in users if not any(breaks(s, kind) for s in users[kind][::-1])]
    print("kinds of fsync:", len(users))
    assert len(users) > 10
    assert needless == []
