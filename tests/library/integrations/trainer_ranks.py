"""Two ranks that run the Hugging Face Trainer. Every scene compares a training that resumes from
the vault alone with the same training, uninterrupted and without treevault."""

import os
import shutil
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState, GradientState
from torch.distributed.tensor import DTensor
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

import treevault
from tests.library.ranks.ranks import play
from treevault.integrations.transformers import VaultCallback


class Interrupt(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 3
        control.should_save &= state.global_step != 3


def trainer_in(folder, callbacks, seed=0, lora=False, **arguments):
    for state in (AcceleratorState, GradientState, PartialState):
        state._reset_state()
    usual = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "use_cpu": True}
    quiet = {"report_to": [], "disable_tqdm": True}
    args = TrainingArguments(
        str(folder), learning_rate=0.01, optim="adamw_torch", **quiet, **usual | arguments
    )
    if args.fsdp:  # Accelerate turns FSDP on only for GPUs, though FSDP2 runs on the CPU.
        PartialState._shared_state.update(
            distributed_type=DistributedType.MULTI_GPU, device=torch.device("cpu")
        )
    torch.manual_seed(0 if lora else seed)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=6, n_embd=8, n_layer=1, n_head=2))
    if lora:
        import peft

        torch.manual_seed(seed)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, fan_in_fan_out=True))
    tokens = torch.randint(16, (16, 6), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = Trainer(model, args, train_dataset=rows, callbacks=callbacks)
    assert trainer.is_fsdp_enabled == bool(args.fsdp)
    assert trainer.is_deepspeed_enabled == bool(args.deepspeed)
    return trainer


def own_weights(trainer):
    weights = [getattr(p, "ds_tensor", p) for p in trainer.model.parameters()]
    return [p.to_local() if isinstance(p, DTensor) else p for p in weights]


def resume(location, run, folder, arguments, *more):
    callback = VaultCallback(location, run)
    trainer = trainer_in(folder, [callback, *more], seed=not more, **arguments)
    start = callback.restore(trainer.args)
    trainer.train(resume_from_checkpoint=start)
    dist.barrier()
    return trainer, start


def job(run, arguments, location, node=""):
    root = Path(f"{location}-{run}{node}")
    straight = trainer_in(root / "straight", [], **arguments)
    straight.train()
    resume(location, run, root / "lost", arguments, Interrupt())
    if arguments.get("fsdp_config", {}).get("version") == 1:
        # On the CPU, the Trainer's own resume of FSDP1 is not exact, so compare with that resume.
        theirs = trainer_in(root / "theirs", [], seed=1, **arguments)
        theirs.train(resume_from_checkpoint=str(root / "lost/checkpoint-2"))
        straight = theirs
    resumed, start = resume(location, run, root / "new", arguments)
    assert start.endswith("checkpoint-2")
    torch.testing.assert_close(own_weights(resumed), own_weights(straight), rtol=0, atol=0)
    with treevault.open(location) as vault:
        if not node and not dist.get_rank():  # The ranks' shares make what one import makes.
            vault.import_file(root / "lost/checkpoint-2", f"{run}-whole")
            whole, shared = (vault.inspect(ref).content for ref in (f"{run}-whole", f"{run}@2"))
            assert whole.tree.keys == shared.tree.keys
            assert [a.fingerprint() for a in whole.arrays if a.form.framework == "torch"] == [
                a.fingerprint() for a in shared.arrays if a.form.framework == "torch"
            ]
        return [checkpoint.step for checkpoint in vault.checkpoints(run)]


def each_node(location):
    arguments, node = {"save_on_each_node": True}, f"-node{dist.get_rank()}"
    with patch.dict(os.environ, LOCAL_RANK="0", LOCAL_WORLD_SIZE="1"):
        steps = job("each-node", arguments, location, node)

        # A checkpoint that was imported from the first node lacks the second node's random state.
        folder = Path(f"{location}-each-node{node}/straight")
        shutil.rmtree(folder / "checkpoint-4")
        if not dist.get_rank():
            treevault.open(location).import_file(folder / "checkpoint-2", "one-node")
        dist.barrier()
        VaultCallback(location, "one-node").restore(trainer_in(folder, [], **arguments).args)
        assert (folder / f"checkpoint-2/rng_state_{dist.get_rank()}.pth").exists()

        with pytest.raises(treevault.Unsupported, match="one output_dir that all nodes see"):
            resume(location, "refused", folder / "refused", arguments | FSDP)
    return steps


FSDP = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}


def fsdp(location):
    steps = job("fsdp", FSDP, location)
    if not dist.get_rank():
        vault = treevault.open(location)
        vault.export("fsdp", f"{location}-model")
        saved = vault.load("fsdp", path="['pytorch_model_fsdp_0/']['model']")
        exported = GPT2LMHeadModel.from_pretrained(f"{location}-model").state_dict()
        torch.testing.assert_close(dict(exported), saved, rtol=0, atol=0)
    return steps


def fsdp1(location):
    def arguments(layout):
        config = {"version": 1, "state_dict_type": layout, "sync_module_states": False}
        return {"fsdp": True, "fsdp_config": config}

    with pytest.raises(treevault.Unsupported, match="use SHARDED_STATE_DICT"):
        resume(location, "refused", f"{location}-local", arguments("LOCAL_STATE_DICT"))
    return job("fsdp1", arguments("SHARDED_STATE_DICT"), location)


def zero(stage, location):
    import deepspeed.comm.torch  # noqa: F401

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # This spares a compiler's run.
    buckets = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], 1e4)
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "zero_optimization": {"stage": stage, "stage3_prefetch_bucket_size": 1e4, **buckets},
    }
    return job(f"zero-{stage}", {"deepspeed": config}, location)


SCENES = {
    "each-node": each_node,
    "fsdp": fsdp,
    "fsdp1": fsdp1,
    "fsdp-lora": partial(job, "fsdp-lora", FSDP | {"lora": True}),
    **{f"zero-{stage}": partial(zero, stage) for stage in (1, 2, 3)},
}

if __name__ == "__main__":
    os.environ.update(LOCAL_RANK=os.environ["RANK"], LOCAL_WORLD_SIZE="2", DS_ACCELERATOR="cpu")
    os.environ.update(CUDA_VISIBLE_DEVICES="")
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    play(SCENES)
