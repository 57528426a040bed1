"""A checkpoint leaves for good in four ways only, whatever is done to a vault."""

import math
import random
from contextlib import ExitStack, suppress
from itertools import count
from unittest import mock

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

import treevault
from tests.servers import Server
from tests.storage.places import LONG
from treevault import Conflict, InvalidInput, NotFound, StorageFull
from treevault.client import Client
from treevault_storage.repository import Repository
from treevault_storage.runs import trash

SIZE = 100_000
TOKEN = "t" * 40
RUNS, STEPS, TAGS = st.sampled_from("aaab"), st.integers(0, 6), st.sampled_from("xy")
FLAGS, COUNTS = st.booleans(), st.none() | st.integers(1, 3)
SEEDS = count()


def noise(size=SIZE):
    return {"w": np.random.default_rng(next(SEEDS)).random(size // 4, np.float32)}


def trashed(vault):
    return [[found.step for found in deletion.checkpoints] for deletion in vault.trash()]


def save_of(checkpoint):
    return checkpoint.id[:16]


def kept_by(policy, checkpoints):
    """The steps that the docs say a policy keeps."""
    ranked = [c for c in checkpoints if not math.isnan(c.metrics.get(policy.metric, math.nan))]
    if not policy.has_rules or (policy.keep_best and not ranked):
        return {c.step for c in checkpoints}
    sign, last = 1 if policy.mode == "min" else -1, policy.keep_last or 1
    ranked.sort(key=lambda c: (sign * c.metrics[policy.metric], c.sequence))
    return {
        c.step
        for c in (
            *ranked[: policy.keep_best or 0],
            *sorted(checkpoints, key=lambda c: c.sequence)[-last:],
            *sorted(checkpoints, key=lambda c: c.step)[-last:],
            *(c for c in checkpoints if c.tags),
            *(c for c in checkpoints if policy.keep_every and c.step % policy.keep_every == 0),
        )
    }


class Machine(RuleBasedStateMachine):
    """Looks at the vault around each call, and asks by which way each lost checkpoint left."""

    def __init__(self, vault, folder):
        super().__init__()
        self.vault, self.folder, self.automatic = vault, folder, set()
        self.other = treevault.open(folder / "other")
        for step in range(3):
            self.vault.save("a", noise(), step=step, metrics={"loss": 3 - step})

    def teardown(self):
        self.vault.close(), self.other.close()

    def listed(self):
        return {run: self.vault.checkpoints(run) for run in "abc"}

    def call(self, function, *given, saves=False, may_lose=None, **options):
        vault = self.vault
        before, old_trash, last = self.listed(), vault.trash(), vault.store.summary().last_event
        policies, result = {run: vault.retention(run) for run in before}, None
        with suppress(Conflict, InvalidInput, NotFound, StorageFull):
            result = function(*given, **options)
        after, new_trash = self.listed(), vault.trash()
        events = vault.store.events(None, str(last)).items
        live = {save_of(c) for found in after.values() for c in found}
        present = live | {save_of(c) for each in new_trash for c in each.checkpoints}
        if saves:
            self.automatic |= {each.id for each in new_trash if each.id > last}
        purges = {id: e for e in events if e.kind == "purged" for id in e.details["deletions"]}

        for run, checkpoints in before.items():
            old_steps = {c.step for c in checkpoints}
            new = [c for c in after[run] if c.step not in old_steps]
            for lost in (c for c in checkpoints if save_of(c) not in present):
                (told,) = (
                    e
                    for e in events
                    if e.kind == "deleted" and lost.step in e.steps and e.run == run
                )
                if told.id in purges:  # What a save replaced was itself the room that it needed.
                    assert purges[told.id].details["by"] == "room"
                elif may_lose != lost.ref:
                    assert saves and new
                    now = {c.step: c for c in (*checkpoints, *after[run])}
                    assert lost.step not in kept_by(policies[run], list(now.values()))

        for deletion in old_trash:
            if lost := [c for c in deletion.checkpoints if save_of(c) not in present]:
                assert {c.step for c in lost} <= set(purges[deletion.id].steps)
                way = purges[deletion.id].details["by"]
                if way == "limit":
                    newer = [e for e in events if e.kind == "deleted"] + old_trash
                    newer = {each.id for each in newer if each.id > deletion.id}
                    assert saves and deletion.id in self.automatic and len(newer) >= 3
                elif way == "room":
                    assert any(e.kind in ("saved", "labelled") for e in events)
                    assert all(each.id > deletion.id for each in new_trash)
                else:
                    assert way == may_lose
        if result and saves:
            assert save_of(result) in live
        if result is None and saves:
            assert (after, new_trash) == (before, old_trash)

    @rule(run=RUNS, step=st.none() | STEPS, tags=st.lists(TAGS, max_size=1), force=FLAGS)
    def save(self, run, step, tags, force):
        options = {"step": step, "tags": tags, "overwrite": True, "force": force}
        metrics = {"loss": random.Random(next(SEEDS)).random()}
        self.call(self.vault.save, run, noise(), metrics=metrics, saves=True, **options)

    @rule(run=RUNS, size=st.sampled_from([SIZE, 3 * SIZE, 20 * SIZE]))
    def save_async(self, run, size):
        self.call(lambda: self.vault.save_async(run, noise(size)).result(), saves=True)

    @rule(run=RUNS, step=STEPS)
    def import_file(self, run, step):
        np.savez(file := self.folder / "step.npz", **noise())
        self.call(self.vault.import_file, file, run, step=step, overwrite=True, saves=True)

    @rule(run=RUNS, step=STEPS)
    def average(self, run, step):
        self.call(self.vault.average, ["a", f"a@{step}"], run, saves=True)

    @rule(run=RUNS, step=STEPS)
    def add_files(self, run, step):
        files = {"notes": b"%d" % next(SEEDS)}
        self.call(self.vault.add_files, f"{run}@{step}", files, overwrite=True, force=True)

    @rule(run=RUNS, step=STEPS, tag=TAGS, remove=FLAGS)
    def tag(self, run, step, tag, remove):
        given = (self.vault.untag, run) if remove else (self.vault.tag, f"{run}@{step}")
        self.call(*given, tag)

    @rule(run=RUNS, step=STEPS, loss=st.sampled_from([None, math.nan, 0, 9]))
    def label(self, run, step, loss):
        self.call(self.vault.label, f"{run}@{step}", metrics={"loss": loss})

    @rule(run=RUNS, step=STEPS, name=st.sampled_from("abc"), whole=FLAGS)
    def fork_or_rename(self, run, step, name, whole):
        given = (self.vault.rename, run) if whole else (self.vault.fork, f"{run}@{step}")
        self.call(*given, name)

    @rule(run=RUNS, step=STEPS, force=FLAGS)
    def rollback(self, run, step, force):
        self.call(self.vault.rollback, f"{run}@{step}", force=force)

    @rule(run=RUNS, step=STEPS, to_trash=FLAGS)
    def delete(self, run, step, to_trash):
        ref = f"{run}@{step}"
        self.call(self.vault.delete, ref, force=True, trash=to_trash, may_lose=to_trash or ref)

    @rule(run=RUNS)
    def delete_run(self, run):
        self.call(self.vault.delete_run, run, force=True)

    @rule(run=RUNS, step=st.none() | STEPS, force=FLAGS, name=st.sampled_from([None, None, "c"]))
    def undelete(self, run, step, force, name):
        ref = run if step is None else f"{run}@{step}"
        self.call(self.vault.undelete, ref, force=force, name=name)

    @rule(run=RUNS, last=COUNTS, every=COUNTS, best=COUNTS, mode=st.sampled_from(["min", "max"]))
    def set_retention(self, run, last, every, best, mode):
        rules = {"keep_last": last, "keep_every": every, "keep_best": best, "mode": mode}
        self.call(self.vault.set_retention, run, metric="loss", **rules)

    @rule(run=RUNS, step=STEPS, mirror=FLAGS)
    def copy_here(self, run, step, mirror):
        saved = self.other.save(run, noise(), step=step, overwrite=True)
        refs = None if mirror else [saved]
        self.call(self.other.copy, self.vault, refs, mirror=mirror)

    @rule()
    def gc(self):
        self.call(self.vault.gc, may_lose="gc")

    @rule(run=RUNS)
    def read(self, run):
        def read_everything(vault):
            assert vault.verify(repair_from=self.other).ok
            vault.runs(), vault.find(), vault.history(), list(vault.watch(run, after=0, timeout=0))
            for checkpoint in vault.checkpoints(run):
                vault.load(checkpoint)
            vault.inspect(run), vault.files(run), vault.stats(run), vault.diff(run, "a")
            vault.export(run, self.folder / "out.npz", overwrite=True)

        self.call(read_everything, self.vault)


@pytest.fixture(params=["directory", "url"])
def with_quota(request, tmp_path):
    """Makes empty vaults that have a quota of so many bytes."""
    with ExitStack() as stack:

        def make(quota):
            name = f"v{next(SEEDS)}"
            if request.param == "directory":
                repository = Repository(tmp_path / name).acting(quota=quota)
                return stack.enter_context(treevault.Vault(repository))
            admin.ask("POST", "/v1/projects", {"name": name, "quota": quota})
            return stack.enter_context(treevault.open(f"{server.url}/p/{name}", TOKEN))

        if request.param == "url":
            server = stack.enter_context(Server(tmp_path / "served", token=TOKEN))
            stack.callback(server.kill)
            stack.callback((admin := Client(server.url, TOKEN)).close)
        yield make


@pytest.mark.parametrize(
    ("with_quota", "examples"),
    [
        ("directory", 2),
        pytest.param("directory", 12, marks=pytest.mark.slow),
        pytest.param("url", 5, marks=pytest.mark.slow),
    ],
    indirect=["with_quota"],
)
def test_every_checkpoint_is_listed_or_in_the_trash_or_left_by_one_of_the_four_ways(
    with_quota, tmp_path, examples
):
    def machine():
        (folder := tmp_path / f"machine{next(SEEDS)}").mkdir()
        return Machine(with_quota(9 * SIZE), folder)

    examples *= 20 if LONG else 1
    run_state_machine_as_test(
        machine,
        settings=settings(max_examples=examples, stateful_step_count=40, phases=[Phase.generate]),
    )


def test_a_save_purges_the_oldest_deletions_and_only_as_many_as_it_needs(with_quota):
    vault = with_quota(int(4.5 * SIZE))
    for step in range(4):
        vault.save("r", noise(), step=step)
    for step in (2, 0, 1):
        vault.delete(f"r@{step}")
    vault.save("other", noise(2 * SIZE))
    assert trashed(vault) == [[1]]
    (event,) = vault.history(kind="purged")
    assert (event.run, event.steps, event.details["by"]) == ("r", [2, 0], "room")


def test_a_save_that_cannot_fit_purges_nothing_though_its_first_arrays_would(with_quota):
    vault = with_quota(12_000_000)
    vault.save("precious", noise(10_000_000)), vault.delete_run("precious")
    with pytest.raises(StorageFull, match="its quota is 12,000,000"):
        vault.save("other", [noise(4_000_000) for _ in range(4)])
    assert vault.undelete("precious") and vault.load("precious")


def test_a_mirror_that_is_short_of_room_leaves_the_backup_as_it_was(with_quota, local):
    backup = with_quota(10 * SIZE)
    for step in range(3):
        local.save("run", noise(), step=step)
    before = local.copy(backup, mirror=True)
    for step in range(3):
        local.save("run", noise(20 * SIZE), step=step, overwrite=True)
    with pytest.raises(StorageFull):
        local.copy(backup, mirror=True)
    assert backup.checkpoints("run") == before and backup.verify().ok


def test_automatic_deletions_are_limited_among_themselves_and_a_person_s_are_not(local):
    for step in range(6):
        local.save("r", step, step=step)
    for step in range(5):
        local.delete(f"r@{step}")
    local.set_retention("r", keep_last=1)
    for step in range(6, 12):
        local.tag(local.save("r", step, step=step), "serving")
    local.save("r", "again", step=11, overwrite=True, force=True)
    assert trashed(local) == [[0], [1], [2], [3], [4], [8], [9], [11]]
    purges = local.history(kind="purged")
    assert [(event.step, event.details["by"]) for event in purges] == [(6, "limit"), (7, "limit")]


def test_only_a_process_that_writes_purges_what_is_seven_days_old(tmp_path):
    with treevault.open(tmp_path) as vault:
        vault.save("old", noise()), vault.delete_run("old")
    with mock.patch.object(trash, "KEPT_FOR", 0):
        with treevault.open(tmp_path) as vault:
            assert vault.runs() == [] and trashed(vault) == [[0]]
        with treevault.open(tmp_path) as vault:
            assert trashed(vault) == [[0]]
            vault.save("new", 1)
    with treevault.open(tmp_path) as vault:
        assert trashed(vault) == [] and vault.history("old")[-1].details["by"] == "age"
        assert vault.store.summary().stored_bytes < SIZE


def test_gc_says_what_it_purged_and_can_name_the_trash_that_was_seen(vault):
    for step in range(3):
        vault.save("r", step)
    vault.delete("r@0")
    seen = vault.trash()
    vault.delete("r@1")
    with pytest.raises(Conflict, match="other checkpoints than those that were expected"):
        vault.gc(expect=seen)
    vault.gc(expect=vault.trash())
    (event,) = vault.history("r", kind="purged")
    assert (event.steps, event.details["by"], vault.trash()) == ([0, 1], "gc", [])
