"""An acknowledged change survives anything. One that is not is there whole, or not at all."""

import errno
import itertools
import os
import random
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.storage.faults import Disk, operations, write_image
from tests.storage.places import (
    LONG,
    Place,
    chunk_of,
    commit,
    contents,
    delete,
    hashes_of,
    large,
    new_id,
    save,
    send,
    snapshot,
    stored,
)
from tests.storage.services import MEMORY
from treevault_schemas.errors import TreevaultError, Unavailable
from treevault_schemas.runs.refs import Ref, parse_ref
from treevault_schemas.store import HOLD_SECONDS
from treevault_storage.backends import directory as local
from treevault_storage.layout import SPARES
from treevault_storage.maintenance import compaction
from treevault_storage.maintenance.housekeeping import Housekeeping
from treevault_storage.repository import Repository

A, B, C = ({"shared": large(0), "own": large(n), "small": b"%d" % n} for n in (1, 2, 3))
NEAR_B = B | {"own": b"\1" + B["own"][1:]}
START = {"r@1": (A, ("prod",)), "r@2": (B, ())}


class Scenario(NamedTuple):
    act: Callable
    after: dict
    prepare: Callable = lambda place, repository: None
    before: dict = START
    quick: bool = False
    """Whether it runs without `--all`."""


def leave_a_damaged_chunk(place, repository):
    save(repository, "gone", C)
    place.flip_in(chunk_of(repository, "gone", "own"))
    delete(repository, "gone")


def upload_and_commit(repository):
    commit(repository, upload := new_id(), send(repository, upload, C), "r", 0)


def repeat_after_a_death(repository):
    """A process dies between writing its entry and syncing it, and another gets the same commit."""
    upload, sync = "0" * 32, local._sync

    def die_at_the_log(file):
        if "/log/" in os.readlink(f"/proc/self/fd/{file}"):
            raise OSError(errno.EIO, "it died")
        sync(file)

    with pytest.MonkeyPatch.context() as patch, suppress(TreevaultError):
        patch.setattr(local, "_sync", die_at_the_log)
        save(repository, "r", C, 0, inline=True, upload=upload)
    with Repository(repository._log.backend.location) as other:
        save(other, "r", C, 0, inline=True, upload=upload)


def roll_back(repository):
    repository.rollback(Ref("r", 1))


WITH_C = {**START, "r@3": (C, ())}
WITHOUT_B = {"r@1": (A, ("prod",)), "r@3": (C, ())}
SCENARIOS = {
    "save that mends": Scenario(
        lambda r: save(r, "r", C, 3, tags=("new",)),
        {**START, "r@3": (C, ("new",))},
        leave_a_damaged_chunk,
    ),
    "small save": Scenario(lambda r: save(r, "r", C, 3, inline=True), WITH_C, quick=True),
    "patch": Scenario(lambda r: save(r, "r", NEAR_B, 3), {**START, "r@3": (NEAR_B, ())}),
    "overwrite": Scenario(lambda r: save(r, "r", C, 2, overwrite=True), {**START, "r@2": (C, ())}),
    "delete": Scenario(lambda r: delete(r, "r@1", force=True), {"r@2": (B, ())}),
    "retention in a save": Scenario(
        lambda r: save(r, "r", C, 3),
        WITHOUT_B,
        lambda place, r: r.set_retention("r", {"keep_last": 1}),
    ),
    "new policy": Scenario(
        lambda r: r.set_retention("r", {"keep_last": 1}),
        WITHOUT_B,
        lambda place, r: save(r, "r", C, 3),
        WITH_C,
    ),
    "gc that rewrites a pack": Scenario(
        lambda r: r.gc(),
        {"r@2": (B, ())},
        lambda place, r: delete(r, "r@1", force=True),
        {"r@2": (B, ())},
    ),
    "snapshot": Scenario(lambda r: snapshot(r), START),
    "sweep": Scenario(lambda r: compaction.write_spare(r._log), START),
    "label": Scenario(
        lambda r: r.label(Ref("r", 2), {"m": 1.0}, {}), {**START, "r@2": (B, (), {"m": 1.0})}
    ),
    "tag": Scenario(
        lambda r: r.tag(Ref("r", 2), "prod", 1), {"r@1": (A, ()), "r@2": (B, ("prod",))}
    ),
    "fork": Scenario(lambda r: r.fork(Ref("r", 1), "f"), {**START, "f@1": (A, ())}),
    "rename": Scenario(lambda r: r.rename("r", "s"), {"s@1": START["r@1"], "s@2": START["r@2"]}),
    "rollback": Scenario(roll_back, {"r@1": START["r@1"]}, quick=True),
    "delete_run": Scenario(lambda r: r.delete_run("r", True), {}),
    "undelete": Scenario(
        lambda r: r.undelete(Ref("r")), START, lambda place, r: r.delete_run("r", True), {}
    ),
    "first save": Scenario(upload_and_commit, {"r@0": (C, ())}, before={}),
}
REPEATED = Scenario(repeat_after_a_death, {"r@0": (C, ())}, before={})
NAMES = [pytest.param(n, marks=() if s.quick else pytest.mark.slow) for n, s in SCENARIOS.items()]


@pytest.fixture(autouse=True)
def _no_sweep_at_close(monkeypatch):
    monkeypatch.setattr(Housekeeping, "sweep", lambda self: None)


@pytest.fixture
def scratch(tmp_path):
    with tempfile.TemporaryDirectory(dir=MEMORY or tmp_path) as path:
        yield Path(path)


def set_up(place, scenario):
    if scenario not in (SCENARIOS["first save"], REPEATED):
        repository = place.open()
        save(repository, "r", A, 1, tags=("prod",))
        save(repository, "r", B, 2)
        scenario.prepare(place, repository)
        place.close()
    return place


def state_of(repository):
    """`contents`, with the metrics of the checkpoints that have any."""
    found = contents(repository)
    for ref in found:
        if metrics := repository.checkpoint(parse_ref(ref)).metrics:
            found[ref] += (metrics,)
    return found


def check(place, repository, scenario, acknowledged, clock):
    """The promise holds, doing it again gives what was asked for, and nothing leaks."""
    found = state_of(repository)
    assert found == scenario.after or (found == scenario.before and not acknowledged)
    assert repository.verify().ok
    if acknowledged and scenario is SCENARIOS["sweep"]:
        assert place.files.keys(SPARES)
    if found != scenario.after:
        scenario.act(repository)
        assert state_of(repository) == scenario.after
    clock.ahead += HOLD_SECONDS + 100
    repository.gc()
    assert place.large_chunks() == hashes_of(*(tree for tree, *_ in scenario.after.values()))
    assert place.pack_bytes() == stored(repository)
    assert state_of(repository) == scenario.after


# Errors


class Failing:
    """Fails the Nth operation. A write that fails may still have happened, so that counts too."""

    def __init__(self, number, kind):
        self.left, self.kind = number, kind

    def __call__(self, name, args, do):
        if self.kind == "ENOSPC" and name in ("stat", "scandir", "unlink"):
            return do()
        self._count(name)
        result = do()
        if name in ("link", "replace", "bucket._upload", "bucket.remove"):
            self._count(name)
        return result

    def _count(self, name):
        self.left -= 1
        if self.left == 0 or (self.left < 0 and self.kind == "ENOSPC"):  # A disk stays full.
            if name.startswith("bucket."):
                raise Unavailable("the bucket does not answer")
            raise OSError(number := getattr(errno, self.kind), os.strerror(number))


def fail_each(places, scenario, kind, clock, numbers):
    for count, (number, place) in enumerate(zip(numbers, places, strict=False)):
        failing, acknowledged = Failing(number, kind), False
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
@pytest.mark.parametrize("name", NAMES[:-1])
def test_any_operation_may_fail(scratch, clock, name, kind):
    original = set_up(Place(scratch / "original"), SCENARIOS[name])

    def copies():
        while True:
            yield original.copy_to(scratch / "copy")
            shutil.rmtree(scratch / "copy")

    stride = 1 if LONG else 5
    numbers = itertools.count(1 + len(name + kind) % stride, stride)
    print("failures:", fail_each(copies(), SCENARIOS[name], kind, clock, numbers))


@pytest.mark.slow
@pytest.mark.parametrize("name", SCENARIOS)
def test_any_request_to_s3_may_fail(seaweed, clock, name):
    scenario, stride = SCENARIOS[name], 1 if LONG else 11
    places = (set_up(Place(seaweed.location()), scenario) for _ in itertools.count())
    numbers = itertools.count(1 + len(name) % 2, stride)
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
        disk.image(lambda: False, lambda: False, removals_last=True),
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
        if name in ("stat", "scandir"):
            return do()  # These leave the disk as it is.
        record(False)
        if name == "pwrite":  # Only half of it, so that a crash comes in the middle too.
            return os.pwrite(args[0], args[1][: max(400, len(args[1]) * 3 // 4)], args[2])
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
    """The backend's method that asked for it, and its file or folder with the ids left out."""
    frame = sys._getframe()
    while frame.f_code.co_name not in ("make_root", "finish", "_temporary", "sync"):
        frame = frame.f_back
    kept = [part if part.isalpha() else "*" for part in path.parts]
    return frame.f_code.co_name, "/".join(kept)


def check_images(images, scenario, top, clock):
    for image, acknowledged in images:
        write_image(image, top)
        try:
            with closing(Place(top / "jobs" / "vault")) as place:
                check(place, place.open(), scenario, acknowledged, clock)
        finally:
            shutil.rmtree(top)


@pytest.mark.parametrize("crash", [death, power_cut])
@pytest.mark.parametrize("name", NAMES)
def test_a_crash_may_come_at_any_operation(scratch, clock, name, crash):
    images, _ = images_during(SCENARIOS[name], scratch / "top", crash)
    check_images(images, SCENARIOS[name], scratch / "top", clock)
    print(f"{crash.__name__} images:", len(images))


@pytest.mark.slow
def test_without_any_one_fsync_a_power_cut_breaks_the_promise(scratch, clock):
    top, users = scratch / "top", {}
    images, _ = images_during(REPEATED, top, power_cut)
    check_images(images, REPEATED, top, clock)
    telling = [SCENARIOS[name] for name in ("save that mends", "snapshot", "sweep", "first save")]
    for scenario in (*telling, REPEATED):
        for kind in images_during(scenario, top, lambda disk: [])[1]:
            users.setdefault(kind, []).append(scenario)

    others = [images_during(s, top, lambda disk: [])[1] for s in SCENARIOS.values()]
    assert set().union(*others) <= users.keys()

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
