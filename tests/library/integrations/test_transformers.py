"""The oracle is the real Trainer: the same training, uninterrupted and without treevault."""

import functools
import os
import pickle
import shutil
import signal

import pytest
import safetensors.torch
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_pt_utils import safe_globals

import treevault
from tests.forks import Parent
from tests.servers import free_port
from treevault.integrations.transformers import VaultCallback

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# The highest loss, so that the best model is the first.
BEST = {
    "eval_strategy": "steps",
    "load_best_model_at_end": True,
    "metric_for_best_model": "loss",
    "greater_is_better": True,
    "save_total_limit": 1,
}


class Interrupt(TrainerCallback):
    def __init__(self, step=7):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            raise InterruptedError


def trainer_in(folder, *callbacks, seed=0, **arguments):
    torch.manual_seed(seed)
    config = GPT2Config(vocab_size=16, n_positions=6, n_embd=8, n_layer=1, n_head=2)
    tokens = torch.randint(16, (16, 6), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    usual = {"max_steps": 9, "save_steps": 3, "logging_steps": 3, "per_device_train_batch_size": 4}
    args = TrainingArguments(
        str(folder),
        learning_rate=0.01,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **usual | arguments,
    )
    model = GPT2LMHeadModel(config)
    return Trainer(model, args, train_dataset=rows, eval_dataset=rows, callbacks=list(callbacks))


def job(folder, vault, run="run", ref=None, *, until=None, more=(), overwrite=False, **arguments):
    """Run the documented lines. A resumed job starts from other weights than the first one."""
    callback = VaultCallback(vault, run, overwrite=overwrite)
    start = callback.restore(trainer_in(folder, **arguments).args, ref)
    trainer = trainer_in(folder, callback, Interrupt(until), *more, seed=bool(start), **arguments)
    trainer.start = start and int(start.rpartition("-")[2])
    if until:
        with pytest.raises(InterruptedError):
            trainer.train(resume_from_checkpoint=start)
    else:
        trainer.train(resume_from_checkpoint=start)
    return trainer


def interrupted_without_treevault(folder, until=7, **arguments):
    with pytest.raises(InterruptedError):
        trainer_in(folder, Interrupt(until), **arguments).train()


def assert_same(a, b):
    torch.testing.assert_close(a.model.state_dict(), b.model.state_dict(), rtol=0, atol=0)


def steps(vault, run="run"):
    return [checkpoint.step for checkpoint in vault.checkpoints(run)]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    @functools.cache
    def train(**arguments):
        trainer = trainer_in(tmp_path_factory.mktemp("plain"), **arguments)
        trainer.train()
        return trainer

    return train


def test_it_resumes_from_the_vault_alone_to_the_same_weights(vault, tmp_path, plain):
    assert job(tmp_path / "lost", vault, until=7, hub_token="hf_secret").start is None
    assert b"hf_secret" not in vault.files("run")["training_args.json"]
    assert_same(job(tmp_path / "new", vault), plain())
    losses = [(e["step"], e["loss"]) for e in plain().state.log_history if "loss" in e]
    assert [(item.step, item.metrics["loss"]) for item in vault.checkpoints("run")] == losses
    weights = vault.load("run", path="['model.safetensors']['transformer.wte.weight']")
    assert torch.equal(weights, plain().model.transformer.wte.weight)
    assert vault.inspect("run@best").checkpoint.step == min(losses, key=lambda pair: pair[1])[0]


def test_the_best_model_outlasts_retention_and_is_loaded_at_the_end(local, tmp_path, plain):
    local.set_retention("run", keep_last=1)
    job(tmp_path / "lost", tmp_path / "local", until=7, **BEST)
    shutil.rmtree(tmp_path / "lost")
    resumed = job(tmp_path / "new", tmp_path / "local", **BEST)
    assert_same(resumed, plain(**BEST))
    assert resumed.state.best_model_checkpoint == str(tmp_path / "new/checkpoint-3")
    assert [(c.step, c.tags) for c in local.checkpoints("run")] == [(3, ("best-model",)), (9, ())]
    assert local.inspect("run@best").checkpoint.step == 3 and not local.trash()


def test_a_resume_in_place_keeps_the_users_files_and_mends_the_trainers(local, tmp_path):
    args = job(tmp_path / "out", local, max_steps=3).args
    assert local.import_file(tmp_path / "out", "run").ref == "run@3"
    own, weights = (
        tmp_path / "out/checkpoint-3" / name for name in ("own.pkl", "model.safetensors")
    )
    own.write_bytes(pickle.dumps(1))
    VaultCallback(local, "run").restore(args)
    assert own.exists()
    weights.write_bytes(b"")
    VaultCallback(local, "run").restore(args)
    assert safetensors.torch.load_file(weights)


def test_a_policy_of_the_users_keeps_its_metric(local, tmp_path):
    local.set_retention("run", metric="grad_norm", mode="max")
    job(tmp_path, local, max_steps=3)
    assert (local.retention("run").metric, local.retention("run").mode) == ("grad_norm", "max")


@pytest.mark.parametrize("arguments", [{"save_total_limit": 1}, BEST], ids=["last", "best"])
def test_a_job_under_way_goes_on_from_its_folder(local, tmp_path, plain, arguments):
    interrupted_without_treevault(tmp_path / "old", **arguments)
    out = (tmp_path / "old").rename(tmp_path / "out")
    (out / "checkpoint-7").mkdir()  # The kill came in the middle of this one.
    (out / "checkpoint-7/trainer_state.json").write_text('{"global_step": ')
    shutil.copytree(out / "checkpoint-6", out / "checkpoint-8")
    (out / "checkpoint-8/checkpoint-is-incomplete.txt").touch()
    start = VaultCallback(local, "run").restore(trainer_in(out, **arguments).args)
    assert start == str(out / "checkpoint-6") and os.path.exists(f"{start}/training_args.bin")
    assert steps(local) == ([3, 6] if arguments is BEST else [6])
    assert_same(job(tmp_path / "elsewhere", local, **arguments), plain(**arguments))


@pytest.mark.slow
def test_a_folder_that_a_kill_kept_from_the_vault_is_not_lost(local, tmp_path, plain):
    job(tmp_path / "a", local, until=4)
    interrupted_without_treevault(tmp_path / "b")
    resumed = job(tmp_path / "b", local)
    assert resumed.start == 6 and steps(local) == [3, 6, 9]
    assert_same(resumed, plain())


@pytest.mark.slow
def test_the_folders_of_other_trainings_are_not_taken_for_this_one(local, tmp_path):
    def start(folder, run):
        return VaultCallback(local, run).restore(trainer_in(folder).args)

    job(tmp_path / "a", local, until=4)
    assert start(tmp_path / "a", "another") is None
    interrupted_without_treevault(tmp_path / "b", seed=1)
    assert start(tmp_path / "b", "run").endswith("-3")
    local.delete_run("run")
    assert start(tmp_path / "a", "run") is None


def test_an_imported_output_dir_resumes_and_stays_rolled_back(local, tmp_path, plain):
    interrupted_without_treevault(tmp_path / "out")
    local.import_file(tmp_path / "out/checkpoint-6", "one")
    assert_same(job(tmp_path / "new", local, "one"), plain())
    local.import_file(tmp_path / "out", "run")
    local.rollback("run@3")
    resumed = job(tmp_path / "out", local)
    assert resumed.start == 3
    assert_same(resumed, plain())


def test_a_training_from_step_0_refuses_a_run_that_has_checkpoints(local, tmp_path):
    job(tmp_path / "a", local, until=7)
    with pytest.raises(treevault.Conflict, match="starts from step 0"):
        trainer_in(tmp_path / "b", VaultCallback(local, "run")).train()
    local.set_retention("run", keep_last=5)
    trainer_in(tmp_path / "b", VaultCallback(local, "run", overwrite=True), max_steps=2).train()
    assert steps(local) == [2] and local.retention("run").keep_last == 5
    assert [item.step for item in local.trash("run")[0].checkpoints] == [3, 6]


def test_going_back_rolls_the_run_back_at_the_first_new_save(local, tmp_path):
    job(tmp_path / "a", local)
    job(tmp_path / "b", local, ref="run@3", until=4)
    assert steps(local) == [3, 6, 9]
    local.tag("run@9", "prod")
    with pytest.raises(treevault.Conflict, match=r"run@9.*'prod'"):
        job(tmp_path / "b", local, ref="run@3")
    local.untag("run", "prod")
    new = job(tmp_path / "b", local, ref="run@3", max_steps=5)
    assert steps(local) == [3, 5]
    assert [item.step for item in local.trash("run")[0].checkpoints] == [6, 9]
    weights = local.load("run", path="['model.safetensors']['transformer.wte.weight']")
    assert torch.equal(weights, new.model.transformer.wte.weight)
    with pytest.raises(treevault.NotFound):
        job(tmp_path / "b", local, ref="run@4")


@pytest.mark.parametrize("by_hand", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_fork_keeps_its_best_model_through_preemptions(local, tmp_path, plain, by_hand):
    arguments = BEST | {"max_steps": 12}
    job(tmp_path / "a", local, "base", until=7, **arguments)
    if by_hand:
        local.fork("base@6", "fork")
    job(tmp_path / "b", local, "fork", None if by_hand else "base@6", until=7, **arguments)
    assert job(tmp_path / "c", local, "fork", until=10, **arguments).start == 6
    assert [item.parent for item in local.checkpoints("fork")][:2] == ["base@3", "base@6"]
    local.delete_run("base", force=True)
    resumed = job(tmp_path / "d", local, "fork", **arguments)
    assert resumed.start == 9 and local.inspect("fork@best").checkpoint.step == 3
    assert_same(resumed, plain(**arguments))


@pytest.mark.slow
def test_a_fork_refuses_a_run_with_other_work(local, tmp_path):
    job(tmp_path / "a", local, "base", until=4)
    job(tmp_path / "b", local, "other", until=7)
    with pytest.raises(treevault.Conflict, match="starts from base@3"):
        job(tmp_path / "c", local, "other", "base@3")
    job(tmp_path / "c", local, "other", "base@3", until=4, overwrite=True)
    assert [(item.step, item.parent) for item in local.checkpoints("other")] == [(3, "base@3")]


def preempted(folder, vault, event, step, **arguments):
    """Train until the Trainer's SIGTERM timer fires, just before this event of this step."""

    def fire(self, args, state, control, **_):
        if state.global_step == step:
            jit = next(c for c in trainer.callback_handler.callbacks if hasattr(c, "jit_manager"))
            jit.jit_manager._enable_checkpoint()

    handler = signal.getsignal(signal.SIGTERM)
    callback = VaultCallback(vault, "run")
    trainer = trainer_in(folder, callback, enable_jit_checkpoint=True, **arguments)
    trainer.callback_handler.callbacks.insert(0, type("Timer", (TrainerCallback,), {event: fire})())
    trainer.train(resume_from_checkpoint=callback.restore(trainer.args))
    assert signal.getsignal(signal.SIGTERM) == handler


@pytest.mark.parametrize(
    ("event", "step", "saved"),
    [
        ("on_step_end", 5, [3, 5]),
        pytest.param("on_step_begin", 7, [3, 6, 7], marks=pytest.mark.slow),
        pytest.param("on_epoch_end", 4, [3, 4], marks=pytest.mark.slow),
        ("on_pre_optimizer_step", 4, [3, 4, 5]),
        pytest.param("on_pre_optimizer_step", 5, [3, 6], marks=pytest.mark.slow),
        pytest.param("on_pre_optimizer_step", 6, [3, 6, 7], marks=pytest.mark.slow),
    ],
)
def test_a_preempted_job_resumes_elsewhere_bit_for_bit(local, tmp_path, plain, event, step, saved):
    preempted(tmp_path / "lost", local, event, step)
    assert steps(local) == saved
    resumed = job(tmp_path / "new", local)
    assert resumed.start == saved[-1]
    assert_same(resumed, plain())


def test_an_abandoned_folder_is_not_taken_for_a_preemption_checkpoint(local, tmp_path):
    interrupted_without_treevault(tmp_path, until=5, save_steps=4, seed=1)
    callback = VaultCallback(local, "run")
    trainer = trainer_in(tmp_path, callback, enable_jit_checkpoint=True, max_steps=6)
    trainer.train()
    assert steps(local) == [3, 6]


def test_a_run_with_its_files_as_leaves_of_the_tree_resumes(local, tmp_path, plain):
    """Version 0.1 stored a folder so."""
    interrupted_without_treevault(tmp_path / "out", **BEST)
    for step in 3, 6:
        folder = tmp_path / f"out/checkpoint-{step}"
        tree = {file.name: file.read_bytes() for file in folder.glob("*.json")}
        tree["model.safetensors"] = safetensors.torch.load_file(folder / "model.safetensors")
        with safe_globals():
            tree |= {file.name: torch.load(file) for file in folder.glob("*.pt*")}
        local.save("run", tree, step=step)
    shutil.rmtree(tmp_path / "out")
    assert_same(job(tmp_path / "new", local, **BEST), plain(**BEST))


@pytest.mark.parametrize("name", ["../../outside", "{}/outside", "fsdp/.metadata"])
def test_a_stored_name_cannot_leave_the_folder_or_name_a_pickle(local, tmp_path, name):
    tree = {"trainer_state.json": b"{}", "scheduler.pt": {}, name.format(tmp_path): b"data"}
    local.save("run", tree)
    with pytest.raises(treevault.InvalidInput):
        VaultCallback(local, "run").restore(TrainingArguments(str(tmp_path / "out"), use_cpu=True))
    assert not list(tmp_path.glob("out/*")) and not (tmp_path / "outside").exists()


def test_stored_bytes_never_become_a_pickle(local, tmp_path):
    stored = pickle.dumps({"state": 1})
    local.save("run", {"trainer_state.json": b"{}", "scheduler.pt": {}, "optimizer.pt": stored})
    with pytest.raises(treevault.Unsupported, match="unpickle"):
        VaultCallback(local, "run").restore(TrainingArguments(str(tmp_path / "out"), use_cpu=True))
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.slow
def test_two_processes_take_over_a_job_and_resume_it_after_a_preemption(local, tmp_path):
    program = f"""
from tests.library.integrations.test_transformers import *
os.chdir({str(tmp_path)!r})
small = {{"per_device_train_batch_size": 1}}
straight = trainer_in("straight", **small)
straight.train()
interrupted_without_treevault("a", until=4, **small)
torch.distributed.barrier()
preempted("a", "local", "on_pre_optimizer_step", 4, **small)
torch.distributed.barrier()
resumed = job("b", "local", **small)
assert resumed.start == 5 and resumed.args.world_size == 2
assert_same(resumed, straight)
"""
    python = Parent("transformers.trainer")
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    first, second = (
        python.start("-c", program, env=os.environ | group | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in "01"
    )
    with first, second:
        assert (first.wait(300), second.wait(300)) == (0, 0)
    assert steps(local) == [3, 4, 5, 6, 9]
