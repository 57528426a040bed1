"""How ranks meet and choose, with a thread for each rank on one real store of torch's."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

import treevault
from treevault.adapters.torch.group import StoreBoard
from treevault.loading.agreement import chosen
from treevault.ranks import choice
from treevault.ranks.board import Job
from treevault.ranks.meeting import Ranks
from treevault.ranks.messages import PLAIN
from treevault_schemas.runs.refs import Ref


@pytest.fixture
def store():
    return dist.HashStore()


def start(store, size=3):
    return [Job(StoreBoard(store), rank, size) for rank in range(size)]


def save(job, value, step=None, timeout=30):
    """Every rank's value, or the error."""
    group = Ranks(job, timeout)
    try:
        with group.meet("run", step):
            return group.exchange(value if callable(value) else lambda: value, list, PLAIN, PLAIN)
    except Exception as error:
        return error


def each(jobs, program):
    with ThreadPoolExecutor(len(jobs)) as threads:
        return list(threads.map(program, jobs))


def test_messages_of_any_size_arrive_and_leave_nothing_behind(store):
    jobs, values = start(store), ["", random.Random(0).randbytes(3 << 20).hex(), "b"]
    for _ in range(3):
        assert each(jobs, lambda job: save(job, values[job.rank]) == values) == [True] * 3
    assert store.num_keys() == 2 + len(jobs)


@pytest.mark.parametrize("failing", range(3))
def test_an_error_on_one_rank_is_raised_on_all(store, failing):
    errors = each(start(store), lambda job: save(job, lambda: 1 / (job.rank - failing)))
    assert type(errors.pop(failing)) is ZeroDivisionError
    assert all(f"on rank {failing}, ZeroDivisionError" in str(error) for error in errors)


@pytest.mark.parametrize("away", range(3))
def test_after_a_missed_save_ranks_meet_again_only_at_a_named_step(store, away):
    jobs = start(store)
    errors = each([j for j in jobs if j.rank != away], lambda job: save(job, 1, timeout=0.1))
    assert [type(error) for error in errors] == [treevault.Unavailable] * 2
    for _ in range(2):
        assert each(jobs, lambda job: "pass step=" in str(save(job, 2))) == [True] * 3


@pytest.mark.parametrize("away", range(3))
def test_a_rank_that_skipped_a_save_meets_the_others_at_a_named_step(store, away):
    jobs = start(store)
    each([job for job in jobs if job.rank != away], lambda job: save(job, 1, 1, timeout=0.1))
    assert each(jobs, lambda job: save(job, 2, step=2)) == [[2, 2, 2]] * 3
    assert each(jobs, lambda job: save(job, 3)) == [[3, 3, 3]] * 3


def test_the_error_names_the_ranks_that_are_missing(store):
    assert "nothing came from rank 1, 2" in str(save(start(store)[0], 1, timeout=0.05))


def test_a_restarted_job_ignores_the_call_of_a_rank_0_that_was_killed(store):
    jobs = start(store)
    jobs[0].board.put("save", b"stale")
    found = each(jobs, lambda job: time.sleep(0 if job.rank else 0.1) or save(job, job.rank))
    assert found == [[0, 1, 2]] * 3


@pytest.fixture
def load(monkeypatch):
    monkeypatch.setattr(choice, "GRACE_SECONDS", 0)
    return lambda job, latest, timeout=30: choice.choose(job, "run", "run", latest, "", timeout)


def test_later_ranks_take_the_first_ranks_choice_in_each_load(store, load):
    a, b, c = start(store)
    assert [load(b, 1), load(a, 2), load(c, 3)] == [1, 1, 1]
    assert [load(c, 3), load(a, 4), load(b, 5)] == [3, 3, 3]


def test_a_restarted_job_chooses_anew(store, load):
    for latest in (1, 2):
        assert [load(job, latest) for job in start(store)] == [latest] * 3


def test_a_load_by_some_ranks_does_not_bind_a_later_one_by_all(store, load, monkeypatch):
    a, b, c = jobs = start(store)
    assert [load(a, 1), load(a, 2)] == [1, 2]
    assert [load(a, 3), load(b, 3), load(c, 3)] == [3, 3, 3]
    load(a, 4)
    each(jobs, lambda job: save(job, 5))
    assert [load(b, 5), load(c, 5), load(a, 5)] == [5, 5, 5]
    load(a, 6)
    monkeypatch.setattr(choice, "GRACE_SECONDS", 15)
    assert each(jobs, lambda job: time.sleep(0 if job.rank else 0.1) or load(job, 7)) == [7] * 3


def test_an_old_choice_binds_nobody(store, load):
    a, b, _ = start(store)
    load(a, 1)
    time.sleep(0.02)
    assert load(b, 2, timeout=0.01) == 2


def test_ranks_that_are_out_of_step_raise_and_do_not_mix(store, load):
    a, b, _ = start(store)
    assert [load(a, 1), load(b, 2)] == [1, 1]
    with pytest.raises(treevault.Conflict, match="rank 1 has loaded an earlier checkpoint"):
        load(a, 2, timeout=1)


def test_ranks_agree_on_a_first_start_and_never_take_a_deletion_for_one(store, load, local):
    a, b, _ = start(store)
    for group in (a, b):
        with pytest.raises(treevault.NotFound):
            chosen(local.store, Ref("run"), "", group, 30)
        local.save("run", 1)
    chosen(local.store, Ref("run"), "['w']", a, 30).close()
    local.delete("run@1")
    with pytest.raises(treevault.Conflict, match="replaced or deleted"):
        chosen(local.store, Ref("run"), "['w']", b, 30)


def test_a_slow_rank_follows_the_others_from_one_vault_to_the_next(store, load, local, tmp_path):
    local.save("run", 1)
    with treevault.open(tmp_path / "empty") as empty:
        for job in start(store):
            with pytest.raises(treevault.NotFound):
                chosen(empty.store, Ref("run"), "", job, 30)
            with chosen(local.store, Ref("run"), "", job, 30) as reader:
                assert reader.checkpoint.step == 0
            local.save("run", 2)
