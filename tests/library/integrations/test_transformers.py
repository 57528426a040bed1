import pickle
import shutil

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

import treevault
from treevault.integrations.transformers import VaultCallback

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Interrupt(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 7:
            raise InterruptedError


def trainer_in(folder, *callbacks, seed=0, **arguments):
    torch.manual_seed(seed)
    config = GPT2Config(vocab_size=16, n_positions=6, n_embd=8, n_layer=1, n_head=2)
    tokens = torch.randint(16, (16, 6), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    args = TrainingArguments(
        str(folder),
        max_steps=9,
        save_steps=3,
        logging_steps=3,
        per_device_train_batch_size=4,
        learning_rate=0.01,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **arguments,
    )
    model = GPT2LMHeadModel(config)
    return Trainer(model, args, train_dataset=rows, eval_dataset=rows, callbacks=list(callbacks))


def interrupt_and_resume(tmp_path, vault, **arguments):
    """The trainer of a job that lost its folder, and that of one that was never interrupted."""
    callback = VaultCallback(vault, "run")
    first = trainer_in(tmp_path / "lost", callback, Interrupt(), **arguments)
    with pytest.raises(InterruptedError):
        first.train(resume_from_checkpoint=callback.restore(first.args))
    shutil.rmtree(tmp_path / "lost")

    callback = VaultCallback(vault, "run")
    resumed = trainer_in(tmp_path / "new", callback, seed=1, **arguments)
    resumed.train(resume_from_checkpoint=callback.restore(resumed.args))
    plain = trainer_in(tmp_path / "plain", **arguments)
    plain.train()
    torch.testing.assert_close(resumed.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    return resumed, plain


@pytest.fixture
def local(tmp_path):
    with treevault.open(tmp_path / "vault") as opened:
        yield opened


def test_it_resumes_from_the_vault_alone_to_the_same_weights(vault, tmp_path):
    _, plain = interrupt_and_resume(tmp_path, vault)
    losses = [(e["step"], e["loss"]) for e in plain.state.log_history if "loss" in e]
    assert [(item.step, item.metrics["loss"]) for item in vault.checkpoints("run")] == losses
    weights = vault.load("run", path="['model.safetensors']['transformer.wte.weight']")
    assert torch.equal(weights, plain.model.transformer.wte.weight)


def test_the_best_model_outlasts_retention_and_is_loaded_at_the_end(local, tmp_path):
    local.set_retention("run", keep_last=1)
    # The highest loss, so that the best model is the first.
    best = {"metric_for_best_model": "loss", "greater_is_better": True, "save_total_limit": 1}
    resumed, _ = interrupt_and_resume(
        tmp_path, tmp_path / "vault", eval_strategy="steps", load_best_model_at_end=True, **best
    )
    assert resumed.state.best_model_checkpoint == str(tmp_path / "new/checkpoint-3")
    assert [(c.step, c.tags) for c in local.checkpoints("run")] == [(3, ("best-model",)), (9, ())]


def test_only_a_resumed_training_replaces_checkpoints(local, tmp_path):
    callback = VaultCallback(local, "run")
    trainer_in(tmp_path / "a", callback, hub_token="hf_secret").train()
    assert b"hf_secret" not in local.load("run")["training_args.json"]
    before = [item.id for item in local.checkpoints("run")]
    with pytest.raises(treevault.Conflict, match="starts from step 0"):
        trainer_in(tmp_path / "b", callback).train()

    rolled_back = trainer_in(tmp_path / "a", callback, weight_decay=0.5)
    rolled_back.train(resume_from_checkpoint=callback.restore(rolled_back.args, "run@6"))
    after = [item.id for item in local.checkpoints("run")]
    assert after[:2] == before[:2] and after[2] != before[2]
    with pytest.raises(treevault.NotFound):
        callback.restore(rolled_back.args, "run@5")


@pytest.mark.parametrize("name", ["../../outside", "{}/outside", "fsdp/.metadata"])
def test_a_stored_name_cannot_leave_the_folder_or_name_a_pickle(local, tmp_path, name):
    local.save("run", {"trainer_state.json": b"{}", name.format(tmp_path): b"data"})
    with pytest.raises(treevault.InvalidInput):
        VaultCallback(local, "run").restore(TrainingArguments(str(tmp_path / "out"), use_cpu=True))
    assert not list((tmp_path / "out").iterdir()) and not (tmp_path / "outside").exists()


def test_stored_bytes_never_become_a_pickle(local, tmp_path):
    stored = pickle.dumps({"state": 1})
    local.save("run", {"trainer_state.json": b"{}", "optimizer.pt": stored})
    folder = VaultCallback(local, "run").restore(TrainingArguments(str(tmp_path), use_cpu=True))
    assert torch.load(f"{folder}/optimizer.pt", weights_only=True) == stored
