"""The Trainer's folders: what comes in, it resumes from bit for bit."""

import argparse
import json
import shutil

import pytest
import safetensors.torch
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

from treevault.exchange.trainer import trainer_state
from treevault_schemas.errors import Unsupported
from treevault_schemas.runs.refs import Ref

TOKENS = torch.randint(0, 20, (16, 6), generator=torch.Generator().manual_seed(0))


def train(folder, resume=None):
    set_seed(1 if resume else 0)
    config = GPT2Config(
        vocab_size=20, n_positions=6, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    args = TrainingArguments(
        folder,
        max_steps=12,
        save_steps=4,
        eval_steps=4,
        logging_steps=4,
        eval_strategy="steps",
        metric_for_best_model="loss",
        greater_is_better=True,
        learning_rate=1e-2,
        per_device_train_batch_size=2,
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    trainer = Trainer(GPT2LMHeadModel(config), args, train_dataset=rows, eval_dataset=rows[:2])
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    trainer = train(folder)
    trainer.save_model()
    trainer.save_state()
    return folder, trainer.model.eval()


def assert_resumes(vault, ref, tmp_path, model):
    vault.export(ref, tmp_path / "resume", optimizer=True)
    resumed = train(tmp_path / "second", tmp_path / "resume").model
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_arrives_at_its_step_and_resumes(local, tmp_path, job):
    folder, model = job
    saved = local.import_file(folder / "checkpoint-4", "run")
    logged = trainer_state(local.store, Ref("run", 4))["log_history"]
    assert (saved.step, saved.metrics["loss"]) == (4, logged[0]["loss"])
    assert saved.metrics["eval_loss"] == logged[1]["eval_loss"]
    assert saved.meta["left_out"] == {"training_args.bin": "a pickle"}
    assert list(local.load("run")) == [
        "model.safetensors",
        "optimizer.pt",
        "rng_state.pth",
        "scheduler.pt",
    ]
    assert_resumes(local, "run", tmp_path, model)


def test_an_output_dir_arrives_whole_and_its_model_goes_out_alone(local, tmp_path, job, caplog):
    folder, model = shutil.copytree(job[0], tmp_path / "job"), job[1]
    (folder / "checkpoint-16").mkdir()
    assert local.import_file(folder, "run").ref == "run@12"
    listed = [(checkpoint.step, checkpoint.tags) for checkpoint in local.checkpoints("run")]
    assert listed == [(4, ("best-model",)), (8, ()), (12, ())]
    assert "'checkpoint-16/' (unfinished)" in caplog.text and "steps=False" in caplog.text
    local.import_file(folder, "final", steps=False)
    assert trainer_state(local.store, Ref("final")) is None
    assert "transformer.wte.weight" in local.load("final")
    for run in ("run", "final"):
        local.export(run, tmp_path / run)
        loaded = GPT2LMHeadModel.from_pretrained(tmp_path / run)
        assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)
    exported = sorted(file.name for file in (tmp_path / "run").iterdir())
    assert exported == ["config.json", "generation_config.json", "model.safetensors"]


def test_a_run_with_its_files_in_the_tree_resumes_and_exports(local, tmp_path, job):
    """The first release stored a Trainer's folder so, with each shard under its own name."""
    folder, model = job[0] / "checkpoint-8", job[1]
    tree = {file.name: file.read_bytes() for file in folder.glob("*.json")}
    tree |= {file.name: torch.load(file, weights_only=False) for file in folder.glob("*.pt*")}
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    places = {
        name: f"model-0000{at % 2 + 1}-of-00002.safetensors" for at, name in enumerate(weights)
    }
    for name, shard in places.items():
        tree.setdefault(shard, {})[name] = weights[name]
    tree["model.safetensors.index.json"] = json.dumps({"weight_map": places}).encode()
    tree["tokenizer.json"] = b" " * 200_000
    local.save("old", tree, step=8)
    assert_resumes(local, "old", tmp_path, model)
    local.import_file(folder, "new", files={"tokenizer.json": tree["tokenizer.json"]})
    for run in ("old", "new"):
        for name in ("config.json", "tokenizer.json"):
            local.export(run, tmp_path / name, path=f"['{name}']")
            assert (tmp_path / name).read_bytes() == tree[name]


def test_only_a_pickle_that_a_resume_needs_stops_the_import(local, tmp_path, job):
    folder = shutil.copytree(job[0] / "checkpoint-4", tmp_path / "renamed")
    torch.save(argparse.ArgumentError, folder / "mine.pt")
    torch.save({"w": torch.ones(1)}, folder / "ema.pt")
    assert "mine.pt" in local.import_file(folder, "run").meta["left_out"]
    assert local.load("run@4", path="['ema.pt']") == {"w": 1}
    shutil.move(folder / "mine.pt", folder / "optimizer.pt")
    with pytest.raises(Unsupported, match=r"optimizer\.pt holds argparse\.ArgumentError"):
        local.import_file(folder, "other")


@pytest.mark.parametrize(
    "name", ["scaler.pt", "RNG_STATE_1.pth", "adapter_model.bin", "a/.metadata"]
)
def test_stored_bytes_never_become_a_file_that_a_resume_unpickles(local, tmp_path, job, name):
    local.import_file(job[0] / "checkpoint-4", "run", files={name: b"anything"})
    with pytest.raises(Unsupported, match="would unpickle"):
        local.export("run", tmp_path / "out", optimizer=True)
    assert not (tmp_path / "out").exists()
