"""A job that catches the errors of its saves and goes on, with a thread for each rank."""

import threading
from contextlib import suppress

import pytest
import torch

import treevault
from tests.library.ranks.threads import Threads
from treevault.ranks.meeting import Ranks
from treevault.saving import prepare
from treevault.saving.snapshot import Snapshots


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs `program(vault, rank)` on two ranks, and gives the trees that were saved, by step."""
    own = threading.local()
    monkeypatch.setattr(prepare, "current_group", lambda _: Ranks(own.job, 3))

    def train(program):
        def run(store, group):
            own.job, vault = group.job, treevault.Vault(store)
            program(vault, group.rank)
            with suppress(treevault.TreevaultError):
                vault._background.finish()

        job.each(run)
        return {c.step: job.vault.load(c.ref) for c in job.vault.checkpoints("run")}

    with Threads(tmp_path, 2) as job:
        yield train


@pytest.mark.parametrize("call", ["save", "save_async"])
@pytest.mark.parametrize("away", range(2))
@pytest.mark.parametrize("skipped", [[1], [1, 2]])
def test_ranks_meet_again_after_one_skipped_saves_that_the_other_waits_in(
    train, call, away, skipped
):
    def program(vault, rank):
        for step in range(6):
            if rank != away or step not in skipped:
                with suppress(treevault.TreeMismatch, treevault.Unavailable):
                    getattr(vault, call)("run", treevault.PerRank(step), step=step)

    assert train(program) == {step: [step, step] for step in [0, *range(skipped[-1] + 2, 6)]}


@pytest.mark.parametrize("call", ["save", "save_async"])
def test_a_rank_that_hears_of_a_failure_late_still_takes_part_in_the_next_save(train, call):
    def program(vault, rank):
        failed = vault.save_async("run", treevault.PerRank(object()))
        if rank == 0:
            assert failed.exception()
            getattr(vault, call)("run", treevault.PerRank(1))
        else:
            with pytest.raises(treevault.Unsupported):
                getattr(vault, call)("run", treevault.PerRank(1))
        getattr(vault, call)("run", treevault.PerRank(2))

    assert train(program) == {0: [1, 1], 1: [2, 2]}


@pytest.mark.parametrize("call", ["save", "save_async"])
@pytest.mark.parametrize("wrong", range(2))
def test_bad_labels_on_one_rank_fail_that_save_on_all(train, call, wrong):
    def program(vault, rank):
        metrics = {"loss": "high" if rank == wrong else 1}
        with pytest.raises(treevault.InvalidInput, match="the metric 'loss'"):
            getattr(vault, call)("run", treevault.PerRank(1), metrics=metrics).result()
        getattr(vault, call)("run", treevault.PerRank(2))

    assert train(program) == {0: [2, 2]}


def test_a_rank_without_memory_for_its_copy_fails_that_save_on_all(train, monkeypatch):
    take, errors = Snapshots.take, {}

    def without_memory(snapshots, captured):
        if captured:
            raise MemoryError
        return take(snapshots, captured)

    def program(vault, rank):
        own = treevault.PerRank(torch.ones(1) if rank else 1)
        errors[rank] = vault.save_async("run", own).exception()
        vault.save_async("run", treevault.PerRank(2))

    monkeypatch.setattr(Snapshots, "take", without_memory)
    assert train(program) == {0: [2, 2]}
    assert "on rank 1, MemoryError" in str(errors[0]) and type(errors[1]) is MemoryError


def test_equal_arrays_of_two_ranks_do_not_come_back_in_one_memory(train):
    def program(vault, rank):
        weight = torch.nn.Parameter(torch.ones(3))
        vault.save("run", treevault.PerRank([weight, weight.detach()]))

    first, second = ({tensor.data_ptr() for tensor in own} for own in train(program)[0])
    assert len(first) == len(second) == 1 and first != second


def test_per_rank_values_may_come_in_any_order(train):
    def program(vault, rank):
        keys = "ba" if rank else "ab"
        vault.save("run", {key: treevault.PerRank(f"{key}{rank}") for key in keys})

    assert train(program) == {0: {"a": ["a0", "a1"], "b": ["b0", "b1"]}}
