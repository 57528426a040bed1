"""A run's totals stay right, and cost the same however long the run is."""

import random

import pytest

from tests.storage.places import save
from treevault_schemas.runs.refs import Ref
from treevault_storage.runs import state
from treevault_storage.runs.state import RunState


@pytest.fixture(autouse=True)
def frequent_subtotals(monkeypatch):
    monkeypatch.setattr(state, "_SUBTOTAL_EVERY", 3)


def test_the_totals_equal_a_count_from_the_start_after_any_changes(directory):
    repository, dice = directory.open(), random.Random(0)
    for turn in range(100):
        steps = [found.step for found in repository.checkpoints("r").items]
        ref = Ref("r", dice.choice([*steps[-2:] * 5, *steps] or [0]))
        choice, loss = dice.randrange(12) if steps[1:] else 0, {"loss": dice.random()}
        if choice < 7:
            tree, step = {"w": b"%d" % turn}, ref.at if choice == 6 else None
            save(repository, "r", tree, step, metrics=loss, overwrite=True, inline=True)
        elif choice < 9:
            repository.delete([ref])
        elif choice == 9:
            repository.label(ref, loss, {})
        elif choice == 10:
            repository.rollback(Ref("r", steps[-2]))
        elif repository.trash():
            repository.undelete(Ref("r"), force=True)
        if turn % 10 == 0:
            repository._housekeeping.sweep()
        run, found = repository.run("r"), repository.checkpoints("r").items
        losses = [each.metrics["loss"] for each in found]
        assert (run.checkpoints, run.ranges) == (len(found), {"loss": [min(losses), max(losses)]})
        assert run.latest_step == max(found, key=lambda each: each.sequence).step
        assert run.stored_bytes == run.nbytes == sum(each.nbytes for each in found)


def test_deleting_the_latest_reads_only_the_end_of_the_run(local, monkeypatch):
    for step in range(20):
        local.save("r", step, metrics={"loss": -step})
    read, entries = [], RunState.entries
    monkeypatch.setattr(
        RunState, "entries", lambda *a, **k: (read.append(e) or e for e in entries(*a, **k))
    )
    for step in range(19, 9, -1):
        local.delete(f"r@{step}")
        assert (
            local.inspect("r@min:loss").checkpoint.step == local.runs()[0].latest_step == step - 1
        )
    assert len(read) <= 2 * 10


def test_a_run_s_meta_is_the_newest_that_it_gave_and_outlasts_its_checkpoints(vault):
    vault.set_retention("r", keep_last=1)
    vault.save("r", 0, meta={"lr": 0.1, "seed": 1, "notes": "x" * 100_000})
    vault.save("r", 1, meta={"lr": 0.01}), vault.save("r", 2, metrics={"loss": float("nan")})
    vault.label("r", meta={"typo": 1}), vault.label("r", meta={"typo": None, "by": "ana"})
    vault.fork("r", "fork"), vault.rename("r", "s")
    for run in vault.runs():
        assert run.meta == {"lr": 0.01, "seed": 1, "by": "ana"} and run.ended_in_nan
    vault.delete_run("s"), vault.save("s", 0)
    assert (vault.run("s").meta, vault.run("s").ended_in_nan) == ({}, False)
