"""Saves by two ranks that skip calls, fail or hold different trees, with a thread for each rank."""

import threading
from contextlib import suppress

import pytest
import torch
import torch.distributed.checkpoint as dcp

import treevault
from tests.library.ranks.threads import Threads
from treevault.adapters.torch.group import StoreBoard
from treevault.attrs import track
from treevault.integrations.dcp import VaultWriter
from treevault.objects import job as jobs
from treevault.ranks import choice
from treevault.ranks.claims import Claim
from treevault.saving.snapshot import Snapshots


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs `program(vault, rank)` on two ranks, and gives the trees that were saved, by step."""
    own = threading.local()
    monkeypatch.setattr("treevault.objects.job.current_job", lambda: getattr(own, "job", None))

    def train(program, timeout=30):
        def run(store, group):
            own.job, vault = group.job, treevault.Vault(store, rank_timeout=timeout)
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

    assert train(program, 3) == {step: [step, step] for step in [0, *range(skipped[-1] + 2, 6)]}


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


def test_a_rank_that_skips_a_background_save_without_a_step_never_joins_it_later(train):
    training_step = threading.Barrier(2)

    def program(vault, rank):
        for step in range(3):
            training_step.wait()
            if (rank, step) != (1, 1):
                vault.save_async("run", treevault.PerRank(step)).add_done_callback(
                    lambda done: done.exception()
                )

    assert all(first == second for first, second in train(program, 0.5).values())


def test_a_checkpoint_is_the_union_of_the_ranks_dicts(train):
    def program(vault, rank):
        weights = {"gate": torch.ones(2), f"expert{rank}": torch.full((2,), rank), "norm": 1}
        vault.save("run", {"model": weights, "own": treevault.PerRank(rank)})
        with pytest.raises(treevault.TreeMismatch, match=r"\['losses'\].*of 1 items"):
            vault.save("run", {"losses": [1] * (1 + rank), "own": treevault.PerRank(rank)})

    (tree,) = train(program).values()
    assert list(tree["model"]) == ["gate", "expert0", "expert1", "norm"]
    assert tree["model"]["expert1"].tolist() == [1, 1]


def test_optimizer_groups_are_joined_by_their_settings(train):
    def state(*groups):
        groups = [{"lr": torch.tensor(lr), "params": list(names)} for lr, names in groups]
        return [{"state": {}, "param_groups": groups}, treevault.PerRank(0)]

    def program(vault, rank):
        vault.save("run", state((3, "c"), (2, "d")) if rank else state((1, "a"), (2, "b")))
        with pytest.raises(treevault.TreeMismatch, match=r"\['param_groups'\]\[0\]\['lr'\]"):
            vault.save("run", state((rank, "a")))

    groups = train(program)[0][0]["param_groups"]
    assert [(g["lr"], "".join(g["params"])) for g in groups[:3]] == [(1, "a"), (2, "bd"), (3, "c")]


@pytest.mark.parametrize(
    ("whole", "held", "group_each", "loads"),
    [
        ("e0 e1 e2 e3", ["e0 e2", "e1 e3"], False, True),
        ("a b c", ["b c", "a b"], False, True),
        ("e1 e0", ["e0", "e1"], False, False),
        ("decoder encoder", ["encoder", "decoder"], False, False),
        ("e0 e1 e2 e3", ["e0 e2", "e1 e3"], True, False),
    ],
)
def test_a_load_by_position_is_right_or_fails(train, tmp_path, whole, held, group_each, loads):
    def made(names, steps=0):
        model = torch.nn.ModuleDict({name: torch.nn.Linear(1, 1, False) for name in names.split()})
        numbers = {layer.weight: whole.split().index(name) + 1.0 for name, layer in model.items()}
        groups = [{"params": [p], "lr": n} for p, n in numbers.items()] if group_each else numbers
        optimizer = torch.optim.SGD(list(groups), momentum=0.9)
        for parameter, number in numbers.items() if steps else ():
            parameter.data.fill_(number)
            optimizer.state[parameter]["momentum_buffer"] = torch.tensor([[number]])
        return model, optimizer

    def momenta(model, optimizer):
        return [optimizer.state[p]["momentum_buffer"].item() for p in model.parameters()]

    def program(vault, rank):
        model, optimizer = made(held[rank], steps=1)
        vault.save(
            "run", {"model": track(model), "opt": track(optimizer), "own": treevault.PerRank(0)}
        )

    tree, wanted = train(program)[0], momenta(*made(whole, steps=1))
    model, optimizer = made(whole)
    with treevault.open(tmp_path) as vault:
        if loads:
            optimizer.load_state_dict(tree["opt"])
            assert momenta(model, optimizer) == wanted and list(tree["model"]) == list(
                model.state_dict()
            )
        else:
            with pytest.raises(ValueError, match="different number of parameter groups"):
                optimizer.load_state_dict(tree["opt"])
            with pytest.raises(treevault.TreeMismatch):
                vault.load("run", path="['opt']", like=optimizer.state_dict())
        vault.load("run", path="['opt']", into=track(optimizer, model=model))
    assert momenta(model, optimizer) == wanted


@pytest.mark.parametrize("call", ["save", "save_async"])
@pytest.mark.parametrize("named", [False, True])
def test_ranks_that_each_save_an_equal_tree_make_one_checkpoint(train, call, named):
    def program(vault, rank):
        for step in range(3):
            labels = {"step": step if named else None, "metrics": {"rank": rank}}
            getattr(vault, call)("run", {"w": torch.full((2,), step)}, **labels)
        assert vault.checkpoints("run")[-1].step == 2

    assert [tree["w"][0] for tree in train(program).values()] == [0, 1, 2]


@pytest.mark.parametrize("first", range(2))
@pytest.mark.parametrize("labels", [{}, {"step": 0, "overwrite": True}])
def test_a_rank_that_comes_later_with_another_tree_is_refused(train, monkeypatch, first, labels):
    monkeypatch.setattr(choice, "GRACE_SECONDS", 0)
    done = threading.Event()

    def program(vault, rank):
        if rank == first:
            vault.save("run", rank, **labels), done.set()
            return
        done.wait()
        with pytest.raises(treevault.TreeMismatch, match="process_group=") as error:
            vault.save("run", rank, **labels)
        assert "overwrite" not in str(error.value) and "rollback" not in str(error.value)

    assert train(program) == {}


def one_after_the_other(train, save):
    """Have rank 1 make the save once rank 0 has committed it. Gives rank 1's error too."""
    done, errors = threading.Event(), []

    def program(vault, rank):
        assert not rank or done.wait(60)
        try:
            save(vault, rank)
        except (treevault.TreeMismatch, dcp.CheckpointException) as error:
            errors.append(str(error))
        finally:
            done.set()

    return train(program), errors


@pytest.mark.parametrize("rules", [{"keep_last": 1}, {"thin": {"['opt']": 1}}])
@pytest.mark.parametrize("labels", [{}, {"step": 1, "overwrite": True, "force": True}])
def test_a_disputed_save_is_undone_with_all_that_it_did(
    train, tmp_path, monkeypatch, rules, labels
):
    monkeypatch.setattr(choice, "GRACE_SECONDS", 0)
    with treevault.open(tmp_path) as own:
        own.set_retention("run", **rules)
        good = own.save("run", {"w": "whole", "opt": 1}, step=1, tags=["good"])
        trees, errors = one_after_the_other(
            train,
            lambda vault, rank: vault.save("run", {"w": rank, "opt": 2}, tags=["good"], **labels),
        )
        assert trees == {1: {"w": "whole", "opt": 1}} and "is now in the trash" in errors[0]
        assert own.checkpoints("run") == [good]


def test_a_dispute_leaves_a_checkpoint_that_the_save_did_not_make(train, tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "GRACE_SECONDS", 0)
    with treevault.open(tmp_path) as own:
        own.save("run", 0, step=5)
    trees, errors = one_after_the_other(train, lambda vault, rank: vault.save("run", rank, step=5))
    assert trees == {5: 0} and "holds only" in errors[0]


def test_retention_frees_space_once_a_rank_has_proved_the_only_writer(train, tmp_path):
    with treevault.open(tmp_path) as own:
        own.set_retention("run", keep_last=1)
        train(lambda vault, rank: rank or [vault.save("run", step) for step in range(6)])
        assert [deletion.checkpoints[0].step for deletion in own.trash()] == [0, 1]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("equal", [True, False])
def test_ranks_that_each_call_dcp_alone_are_compared(train, monkeypatch, equal):
    monkeypatch.setattr(choice, "GRACE_SECONDS", 0)
    monkeypatch.setattr(
        "treevault.integrations.dcp.writer.current_job", lambda _: jobs.current_job()
    )

    def save(vault, rank):
        state = {"w": torch.full((100_000,), equal or rank)}
        dcp.save(state, storage_writer=VaultWriter(vault, "run"), no_dist=True)

    trees, errors = one_after_the_other(train, save)
    assert list(trees) == [0] * equal and ["process_group=" in e for e in errors] == [True] * (
        not equal
    )


def test_ranks_that_save_different_trees_at_once_save_nothing(train, monkeypatch):
    compare, joined = Claim.compare, threading.Event()
    monkeypatch.setattr(Claim, "compare", lambda *given: joined.wait() and compare(*given))
    join = Claim._join
    monkeypatch.setattr(
        Claim,
        "_join",
        lambda claim, rank, digest: join(claim, rank, lambda: joined.set() or digest()),
    )

    def program(vault, rank):
        with pytest.raises(treevault.TreeMismatch, match="nothing was saved"):
            vault.save("run", torch.full((2,), rank))

    assert train(program) == {}


def test_all_ranks_may_save_after_rank_0_has_saved_alone(train):
    together = threading.Barrier(2)

    def program(vault, rank):
        for step in () if rank else range(2):
            vault.save("run", step)
        together.wait()
        assert vault.save("run", 2, tags=[] if rank else ["final"]).step == 2
        assert rank or vault.checkpoints("run")[2].tags == ("final",)

    assert train(program) == {0: 0, 1: 1, 2: 2}


def test_a_rank_saves_alone_when_the_jobs_store_is_gone(train, monkeypatch):
    def gone(*_):
        raise treevault.Unavailable("gone")

    for method in ("put", "put_new", "get"):
        monkeypatch.setattr(StoreBoard, method, gone)
    assert train(lambda vault, rank: rank and vault.save("run", 7)) == {0: 7}


def test_ranks_cast_what_they_save_together(train):
    def program(vault, rank):
        norm = torch.nn.BatchNorm1d(1)
        norm.running_mean += rank
        tree = {"norm": track(norm), f"w{rank}": torch.ones(2), "own": treevault.PerRank(rank)}
        vault.save_async("run", tree, dtype="float16")
        own = vault.load("run")["norm"]["running_mean"]
        assert (own.item(), own.dtype) == (rank, torch.float16)

    tree = train(program)[0]
    assert tree["w0"].dtype == tree["w1"].dtype == tree["norm"]["weight"].dtype == torch.float16


def test_each_rank_keeps_its_buffers_through_thinning_and_a_fork_of_a_subtree(train):
    together = threading.Barrier(2)

    def program(vault, rank):
        norm = torch.nn.BatchNorm1d(1)
        norm.running_mean += rank
        rank or vault.set_retention("run", thin={"own": 1})
        for step in range(2):
            vault.save("run", {"norm": track(norm), "own": treevault.PerRank(rank)}, step=step)
        rank or vault.fork("run@1", "part", path="norm")
        together.wait()
        assert vault.load("run@0").keys() == {"norm"}
        assert vault.load("run@0")["norm"]["running_mean"].item() == rank
        assert vault.load("part")["running_mean"].item() == rank

    assert len(train(program)) == 2


def test_a_lazy_save_does_not_drop_the_other_ranks_buffers(train, tmp_path):
    def program(vault, rank):
        norm = torch.nn.BatchNorm1d(1)
        norm.running_mean += rank
        vault.save("run", {"norm": track(norm), "own": treevault.PerRank(rank)})

    train(program)
    with treevault.open(tmp_path) as vault:
        tree = vault.load("run", path="norm", lazy=True)
        with pytest.raises(treevault.Unsupported, match=r"(?s)running_mean.*only rank 0's"):
            vault.save("new", tree)
        tree["running_mean"] = tree["running_mean"][...]
        assert vault.save("new", tree).step == 0


def test_a_checkpoint_has_the_labels_of_all_ranks(train):
    def program(vault, rank):
        last = {"metrics": {"lr": 2, "loss": float("inf")}, "meta": {"n": 1}, "tags": ["good"]}
        saved = vault.save(
            "run", treevault.PerRank(0), **(last if rank else {"metrics": {"lr": 1}})
        )
        assert saved.metrics == {"lr": 1, "loss": float("inf")}
        assert (saved.meta, saved.tags) == (last["meta"], ("good",))

    assert len(train(program)) == 1


@pytest.mark.parametrize("argument", [{"dtype": "float16"}, {"files": {"notes": b""}}])
def test_an_argument_that_would_count_on_one_rank_only_is_refused(train, argument):
    def program(vault, rank):
        with pytest.raises(treevault.TreeMismatch, match=f"{next(iter(argument))}="):
            vault.save("run", treevault.PerRank(torch.ones(1)), **(argument if rank else {}))

    assert train(program) == {}


def test_a_buffer_may_differ_between_replicas_but_not_between_stages(train):
    def save(vault, rank, *names):
        module = torch.nn.ParameterDict({name: torch.ones(1) for name in names})
        module.register_buffer("mean", torch.tensor(rank))
        vault.save("run", {"model": track(module), "w": torch.ones(1), "own": treevault.PerRank(0)})

    def program(vault, rank):
        save(vault, rank, "gate", f"expert{rank}")
        with pytest.raises(treevault.TreeMismatch, match=r"\['mean'\].*different parts"):
            save(vault, rank, f"stage{rank}")

    assert len(train(program)) == 1
