"""Two ranks that train under each sharding trainer. Every scene compares a resumed training with
the same training, uninterrupted and without treevault."""

import os
import pickle
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import lightning
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState, GradientState
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor

import treevault
from tests.library.ranks.ranks import play
from treevault.attrs import track
from treevault.integrations.lightning import VaultCheckpointIO

ON_GPU = os.environ.get("DEVICE") == "cuda"
SIZE = int(os.environ.get("WORLD_SIZE", 1))
DEVICE = "cuda" if ON_GPU else "cpu"


def local_weights(model):
    return [(p.to_local() if isinstance(p, DTensor) else p).cpu() for p in model.parameters()]


def assert_same(a, b):
    torch.testing.assert_close(local_weights(a), local_weights(b), rtol=0, atol=0)


def steps(location, run):
    dist.barrier()
    with treevault.open(location) as vault:
        return [checkpoint.step for checkpoint in vault.checkpoints(run)]


def rows():
    return torch.randn(16, 4, generator=torch.Generator().manual_seed(0))


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))


class Sharded(lightning.LightningModule):
    first_step = None

    def __init__(self, seed):
        super().__init__()
        self.net = network(seed)

    def configure_model(self):
        if self.device_mesh is not None and not isinstance(self.net[0].weight, DTensor):
            # Compiling adds a level to the weights' names. Lightning's own loader fails on that.
            if not self.trainer.checkpoint_callback.dirpath.endswith("/old"):
                self.net[2] = torch.compile(self.net[2], backend="eager")
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        self.first_step = self.global_step if self.first_step is None else self.first_step
        self.log("score", float(self.global_rank - self.current_epoch))
        return self.net(batch).square().mean()

    def test_step(self, batch):
        pass

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class FSDPOnCPU(FSDPStrategy):
    """The Trainer refuses FSDPStrategy itself without a GPU, and takes a subclass."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)

    def _determine_device_ids(self):
        return None


def fit(strategy, folder, epochs, io=None, ckpt_path=None, more=()):
    trainer = lightning.Trainer(
        accelerator=DEVICE,
        devices=dist.get_world_size(),
        strategy=strategy(),
        max_epochs=epochs,
        plugins=io,
        callbacks=[ModelCheckpoint(folder, save_last=True, monitor="score"), *more],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = Sharded(seed=bool(ckpt_path))
    trainer.fit(model, torch.utils.data.DataLoader(rows(), 4), ckpt_path=ckpt_path)
    return trainer, model


def lightning_job(run, strategy, location):
    folder = f"{location}-{run}"
    straight = fit(strategy, f"{folder}/straight", 3)[1]
    for epochs in (2, 3):
        io = VaultCheckpointIO(location, run)
        weights = ModelCheckpoint(f"{folder}/{epochs}", "weights", save_weights_only=True)
        _, model = fit(strategy, f"{folder}/{epochs}", epochs, io, io.latest(), [weights])
    assert model.first_step == 4
    assert_same(model, straight)
    assert os.path.getsize(f"{folder}/3/last.ckpt") < 2000
    with pytest.raises(treevault.Conflict, match="starts from step 0"):
        fit(strategy, f"{folder}/anew", 1, VaultCheckpointIO(location, run))
    with pytest.raises(treevault.NotFound):
        fit(strategy, f"{folder}/anew", 1, VaultCheckpointIO(location, run), f"{run}@77")

    # A job that has saved without treevault so far goes on from an import, or from its own files.
    fit(strategy, f"{folder}/old", 2)
    io = VaultCheckpointIO(location, f"{run}-imported")
    if not dist.get_rank():
        io.vault.import_file(f"{folder}/old/last.ckpt", f"{run}-imported")
    dist.barrier()
    assert_same(fit(strategy, f"{folder}/imported", 3, io, io.latest())[1], straight)
    io = VaultCheckpointIO(location, f"{run}-old")
    assert_same(fit(strategy, f"{folder}/old", 3, io, io.latest() or "last")[1], straight)
    assert io.load_model(Sharded, run, seed=0).net[0].weight.shape == (6, 4)
    return steps(location, f"{run}-old")


def accelerator_with(kind):
    for state in (AcceleratorState, GradientState, PartialState):
        state._reset_state()
    if kind == "ddp":
        return Accelerator(cpu=not ON_GPU)
    as_if_on_gpus()
    how = {"fsdp_version": 2} if kind == "fsdp2" else {"fsdp_version": 1, "use_orig_params": True}
    plugin = FullyShardedDataParallelPlugin(state_dict_type="SHARDED_STATE_DICT", **how)
    return Accelerator(fsdp_plugin=plugin)


def as_if_on_gpus():
    """Accelerate turns FSDP on only for GPUs, though FSDP2 and all that it does run on the CPU."""
    if not ON_GPU:
        PartialState(cpu=True)
        PartialState._shared_state.update(
            distributed_type=DistributedType.MULTI_GPU, device=torch.device("cpu")
        )


@dataclass
class Progress:
    epoch: int = 0
    seen: float = 0

    def state_dict(self):
        return vars(self).copy()

    def load_state_dict(self, state):
        vars(self).update(state)


def accelerate_loop(kind, seed, epochs, load=None, save=None, shuffle=True):
    accelerator, model, progress = accelerator_with(kind), network(seed), Progress()
    model.insert(1, nn.Dropout(0.3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    loader = torch.utils.data.DataLoader(rows(), 4, shuffle=shuffle)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    accelerator.register_for_checkpointing(progress)
    torch.manual_seed(seed + accelerator.process_index)
    if load:
        load(accelerator)
    while progress.epoch < epochs:
        for batch in loader:
            accelerator.backward(model(batch).square().mean())
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
            progress.seen += batch.sum().item()  # Differs between the ranks.
        progress.epoch += 1
        if save:
            save(accelerator, progress.epoch)
    return model


def accelerate_job(kind, location):
    vault = treevault.open(location)

    def save(accelerator, epoch):
        vault.save_async(kind, track(accelerator), step=epoch).result()

    def load(accelerator, run=kind):
        vault.load(run, into=track(accelerator))

    straight = accelerate_loop(kind, 0, 3)
    assert isinstance(next(straight.parameters()), DTensor) == (kind == "fsdp2")
    accelerate_loop(kind, 0, 2, save=save)
    resumed = accelerate_loop(kind, 5, 3, load, save)
    assert_same(resumed, straight)
    torch.testing.assert_close(list(resumed.buffers()), list(straight.buffers()), rtol=0, atol=0)
    assert vault.load(kind, path="['model']['0.weight']").shape == (6, 4)

    folder, loop = f"{location}-{kind}", partial(accelerate_loop, kind, shuffle=False)
    straight = loop(0, 2)
    loop(0, 1, save=lambda accelerator, _: accelerator.save_state(folder))
    dist.barrier()
    if not dist.get_rank():
        vault.import_file(folder, f"{kind}-imported", step=1)
    dist.barrier()
    assert_same(loop(5, 2, partial(load, run=f"{kind}-imported")), straight)
    return steps(location, kind)


def accelerate_alone(location):
    """One process takes up what the two ranks saved."""
    vault = treevault.open(location)
    for run in ("ddp", "fsdp1", "fsdp2"):
        model = accelerate_loop("ddp", 5, 3, lambda a, run=run: vault.load(run, into=track(a)))
        saved = vault.load(run, path="['model']", device=DEVICE)
        torch.testing.assert_close(
            accelerator_with("ddp").get_state_dict(model), saved, rtol=0, atol=0
        )
    return True


class Stream:
    """Has the state of torchtitan's loader over a streaming dataset: one key for each rank, and in
    it a pickle whose keys change."""

    position = None

    def state_dict(self):
        return {"version": 1, f"dp_rank_{dist.get_rank()}": {"hf": pickle.dumps(self.position)}}

    def load_state_dict(self, state):
        self.position = pickle.loads(state[f"dp_rank_{dist.get_rank()}"]["hf"])


def titan_loop(config, folder, seed, until):
    from torchtitan.components.optim import AdamW, LRSchedulersContainer, OptimizersContainer

    model, progress, stream = network(seed), Progress(), Stream()
    del model[1]
    fully_shard(model, mesh=init_device_mesh(DEVICE, (dist.get_world_size(),)))
    adam = AdamW.Config(pattern=".*", lr=0.1, fused=False)
    optimizers = OptimizersContainer.Config(optimizers=[adam]).build(model_parts=[model])
    schedulers = LRSchedulersContainer.Config(warmup_steps=2, total_steps=8).build(
        optimizers=optimizers, training_steps=8
    )
    checkpointer = config.build(
        model_parts=[model],
        optimizers=optimizers,
        lr_schedulers=schedulers,
        ema=None,
        extra_states={"train_state": progress, "dataloader": stream},
        sd_adapter=None,
        base_folder=folder,
    )
    checkpointer.load(step=config.load_step)
    while progress.epoch < until:
        row = stream.position["row"] + 2 if stream.position else dist.get_rank()
        stream.position = {"row": row}
        model(rows()[row].to(DEVICE)).square().mean().backward()
        optimizers.step(), schedulers.step(), optimizers.zero_grad()
        progress.epoch += 1
        checkpointer.save(progress.epoch)
    checkpointer.close()
    dist.barrier()
    return model


def titan_job(location):
    from torchtitan.components.checkpointer import CheckpointManager

    from treevault.integrations.torchtitan import VaultCheckpointer

    def config(run="titan", **options):
        return VaultCheckpointer.Config(vault=location, run=run, interval=2, **options)

    theirs, folder = CheckpointManager.Config(interval=2), f"{location}-titan"
    straight = titan_loop(theirs, f"{folder}/straight", 0, 7)
    titan_loop(config(keep_latest_k=2), f"{folder}/lost", 0, 3)
    assert_same(titan_loop(config(async_mode="async"), f"{folder}/new", 1, 7), straight)
    assert steps(location, "titan") == [4, 6] and not os.path.exists(f"{folder}/new")
    assert_same(titan_loop(config(load_step=4), f"{folder}/new", 1, 7), straight)
    with pytest.raises(treevault.Unsupported, match='async_mode="async"'):
        titan_loop(config(async_mode="async_with_pinned_mem"), folder, 0, 1)

    titan_loop(theirs, f"{folder}/old", 0, 2)
    assert_same(titan_loop(config("old"), f"{folder}/old", 1, 7), straight)
    if not dist.get_rank():
        treevault.open(location).import_file(f"{folder}/old/checkpoint/step-2", "moved", step=2)
    dist.barrier()
    with pytest.raises(treevault.Unsupported, match="holds a pickle"):
        titan_loop(config("moved"), f"{folder}/new", 1, 3)
    titan_loop(config("moved", exclude_from_loading=["dataloader"]), f"{folder}/new", 1, 4)
    return steps(location, "old")


def without_offload(config, offload_to_cpu, rank0_only):
    return config(False, rank0_only)


FSDP = FSDPStrategy if ON_GPU else FSDPOnCPU
STRATEGIES = {
    "parallel": partial(ModelParallelStrategy, SIZE, 1),
    "parallel-whole": partial(ModelParallelStrategy, SIZE, 1, save_distributed_checkpoint=False),
    "fsdp": partial(FSDP, state_dict_type="sharded"),
    "fsdp-whole": FSDP,
}
SCENES = {
    **{
        f"lightning-{name}": partial(lightning_job, name, strategy)
        for name, strategy in STRATEGIES.items()
    },
    **{f"accelerate-{kind}": partial(accelerate_job, kind) for kind in ("ddp", "fsdp1", "fsdp2")},
    "accelerate-alone": accelerate_alone,
    "torchtitan": titan_job,
}

if __name__ == "__main__":
    rank, size = os.environ["RANK"], os.environ["WORLD_SIZE"]
    # With these, Lightning and Accelerate take the processes for torchrun's.
    os.environ.update(
        TORCHELASTIC_RUN_ID="job", GROUP_RANK="0", LOCAL_RANK=rank, LOCAL_WORLD_SIZE=size
    )
    dist.init_process_group(
        "cuda:nccl,cpu:gloo" if ON_GPU else "gloo", timeout=timedelta(seconds=120)
    )
    if not ON_GPU:
        # When FSDP offloads whole state from the CPU to the CPU, it keeps memory that it reuses.
        for home, name in (fsdp, "FullStateDictConfig"), (fsdp.api, "FullOptimStateDictConfig"):
            setattr(home, name, partial(without_offload, getattr(home, name)))
    play(SCENES)
