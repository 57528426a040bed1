"""What each rank does in the tests of torch.distributed."""

import os
import pickle
import time
from contextlib import suppress
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import treevault
from tests.library.ranks.ranks import play
from treevault.attrs import track
from treevault.integrations.dcp import VaultReader, VaultWriter
from treevault.ranks import choice
from treevault.transfer.writer import Writer

WHOLE = torch.arange(2050 * 2048, dtype=torch.float32).reshape(2050, 2048)


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("data",))


def spread(tensor, mesh, *placements):
    return distribute_tensor(tensor.clone(), mesh, placements, src_data_rank=None)


class Job:
    """Its last layer has one row, so that most ranks hold none of it."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.model = torch.nn.Sequential(
            torch.nn.Linear(6, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1)
        )
        fully_shard(self.model, mesh=line())
        self.opt = torch.optim.AdamW(self.model.parameters(), 0.01)
        self.state = {"model": track(self.model), "opt": track(self.opt)}

    def step(self):
        loss = self.model(torch.arange(12.0).reshape(2, 6)).square().mean()
        loss.backward()
        self.opt.step()
        self.opt.zero_grad()
        return loss.item()

    def outlook(self):
        moments = [state["exp_avg_sq"] for state in self.opt.state.values()]
        values = [tensor.full_tensor().tolist() for tensor in (*self.model.parameters(), *moments)]
        return {"values": values, "losses": [self.step() for _ in range(3)]}


def fsdp_save(location):
    job = Job(0)
    job.step(), job.step()
    pending = treevault.open(location).save_async("fsdp", job.state)
    outlook = job.outlook()
    assert pending.result().ref == "fsdp@0"
    return outlook


def fsdp_resume(location):
    job = Job(1)
    treevault.open(location).load("fsdp", into=job.state)
    return job.outlook()


def layouts(location):
    mesh, rank = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model")), dist.get_rank()
    own = torch.full((3,), float(rank))
    tree = {
        "rows": spread(WHOLE, line(), Shard(0)),
        "grid": spread(WHOLE[:5, :3], mesh, Shard(0), Shard(1)),
        "replicas": spread(-WHOLE[:100], mesh, Replicate(), Shard(0)),
        "submesh": spread(WHOLE[:3, :2], mesh["model"], Shard(0)),
        "sum": DTensor.from_local(own, line(), [Partial()]),
        "max": DTensor.from_local(own, line(), [Partial("max")]),
        "rank": treevault.PerRank({"seen": rank, "own": own}),
    }
    return treevault.open(location).save("layouts", tree).new_bytes


def reshard(location):
    vault, read = treevault.open(location), []
    original = vault.store.fetch
    vault.store.fetch = lambda reads: read.extend(span.size for span, _ in reads) or original(reads)
    rows = vault.load("layouts", path="['rows']", like=spread(WHOLE.to("meta"), line(), Shard(0)))
    share = sum(read) / WHOLE.nbytes
    columns = vault.load("layouts", path="['rows']", into=spread(0 * WHOLE, line(), Shard(1)))
    return [
        share,
        torch.equal(rows.full_tensor(), WHOLE),
        torch.equal(columns.full_tensor(), WHOLE),
    ]


def own_state(location, if_resized="error"):
    template = treevault.PerRank({"seen": -1, "own": torch.zeros(3)}, if_resized)
    return treevault.open(location).load("layouts", path="['rank']", into=template).tree["seen"]


def own_state_or_fresh(location):
    return own_state(location, "keep")


def failing(location, extra, **labels):
    treevault.open(location).save(
        "failed", {"w": spread(WHOLE[:9], line(), Shard(0)), **extra}, **labels
    )


def values_differ(location):
    failing(location, {"rng": torch.full((2,), dist.get_rank()), "epoch": dist.get_rank() // 3})


def replicas_differ(location):
    own = torch.full((2,), dist.get_rank() // 3)
    failing(location, {"norm": DTensor.from_local(own, line(), [Replicate()])})


def trees_differ(location):
    failing(location, {"ema": [1] if dist.get_rank() == 2 else {}})


def steps_differ(location):
    failing(location, {}, step=dist.get_rank())


def one_cannot_save(location):
    failing(location, {"log": object() if dist.get_rank() == 1 else None}, step=1)


def rank_0_alone(location):
    return dist.get_rank() or treevault.open(location).save("alone", {"w": torch.ones(2)}).ref


def rank_0_alone_under_fsdp1_without_shards(location):
    how = {"sharding_strategy": ShardingStrategy.NO_SHARD, "use_orig_params": True}
    model = FullyShardedDataParallel(torch.nn.Linear(2, 2), device_id=torch.device("cpu"), **how)
    state = [track(model), track(torch.optim.SGD(model.parameters()))]
    return dist.get_rank() or treevault.open(location, rank_timeout=9).save("ddp", state).ref


def a_rank_dies(location):
    vault, tree = treevault.open(location, rank_timeout=3), spread(WHOLE[:9], line(), Shard(0))
    dist.barrier()
    if dist.get_rank() == 1:
        Writer.flush = lambda _: os._exit(9)
    vault.save("failed", tree)


def a_rank_stays_away(location):
    try:
        if dist.get_rank() == 0:
            treevault.open(location, rank_timeout=0.5).save(
                "failed", spread(WHOLE[:9], line(), Shard(0))
            )
    finally:
        dist.barrier()


def save_again(location):
    return treevault.open(location).save("again", spread(WHOLE[:9], line(), Shard(0)), step=3).ref


def files_from_rank_0(location):
    files = "/a/folder/that/only/rank/0/has" if dist.get_rank() else {"config.json": b"{}"}
    return treevault.open(location).save("files", treevault.PerRank(1), files=files).ref


def no_gloo_network(location):
    with patch.dict(os.environ, GLOO_SOCKET_IFNAME="nosuch0"):
        return treevault.open(location, rank_timeout=99).save("nccl", treevault.PerRank(1)).ref


def around_a_save(vault, run, look):
    """Rank 0 looks, another job saves step 2, and the other ranks look."""
    vault.save(run, {"w": spread(torch.ones(4), line(), Shard(0))}, step=1)
    if dist.get_rank():
        dist.barrier()
    with patch.object(choice, "GRACE_SECONDS", 0):
        found = look()
    if not dist.get_rank():
        vault.save(run, {"w": torch.full((4,), 2.0)}, step=2)
        dist.barrier()
    return found


def load_around_a_save(location):
    vault, state = treevault.open(location), {"w": spread(torch.zeros(4), line(), Shard(0))}
    around_a_save(vault, "moving", lambda: vault.load("moving", into=state))
    return state["w"].full_tensor().tolist()


def dcp_load_around_a_save(location):
    vault, state = treevault.open(location), {"w": spread(torch.zeros(4), line(), Shard(0))}
    reader = around_a_save(vault, "dcp-moving", lambda: VaultReader(vault, "dcp-moving"))
    dcp.load(state, storage_reader=reader)
    return [state["w"].full_tensor().tolist(), reader.checkpoint.step]


def destroy_during_a_save(location):
    vault, flush = treevault.open(location), Writer.flush
    Writer.flush = lambda writer: time.sleep(0.2) or flush(writer)
    pending = vault.save_async("last", spread(WHOLE[:9], line(), Shard(0)), step=7)
    dist.destroy_process_group()
    return pending.result().ref


def dcp_cached_plans(location):
    """The third save changes the plan of one rank only."""
    vault, uploads, enter = treevault.open(location), [], Writer.__enter__
    with patch.object(Writer, "__enter__", lambda w: uploads.append(w.upload) or enter(w)):
        for step in range(4):
            state = dcp_state(step) | ({"late": 1} if step > 1 and dist.get_rank() else {})
            planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
            dcp.save(state, storage_writer=VaultWriter(vault, "cached"), planner=planner)
    return list(dict.fromkeys(uploads))


def in_a_directory(location):
    """Whether a load gives what was saved, and the new bytes of each save."""
    with treevault.open(os.environ["DIRECTORY"]) as vault:
        state, new_bytes = dcp_state(1) | {"big": spread(WHOLE[:64], line(), Shard(0))}, []
        with suppress(treevault.NotFound):
            vault.load("run", into=state)
        for run in ("run", "run"):
            new_bytes.append(vault.save(run, state).new_bytes)
        vault.load("run", into=state)
        dcp.save(state, storage_writer=VaultWriter(vault, "run"))
        dcp.load(state, storage_reader=VaultReader(vault, "run"))
        same = torch.equal(state["big"].full_tensor(), WHOLE[:64])
        return [same, new_bytes]


def dcp_state(scale):
    model = {"w": spread(scale * WHOLE[:7, :5], line(), Shard(0)), "b": scale * torch.ones(2)}
    return {
        "model": model,
        "groups": [{"betas": (0.9 * scale, 1), "ids": [scale]}],
        "step": 7 * scale,
    }


def dcp_save(location):
    vault = treevault.open(location)
    dcp.save(dcp_state(1), storage_writer=VaultWriter(vault, "dcp", step=1, metrics={"loss": 1}))
    dcp.async_save(dcp_state(2), storage_writer=VaultWriter(vault, "dcp", step=2)).result()
    return "saved"


def dcp_load(location):
    state = dcp_state(0)
    with patch.object(torch, "load", side_effect=pickle.UnpicklingError):
        dcp.load(state, storage_reader=VaultReader(treevault.open(location), "dcp"))
    same = torch.equal(state["model"]["w"].full_tensor(), 2 * WHOLE[:7, :5])
    return [same, state["model"]["b"].tolist(), repr(state["groups"]), state["step"]]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    play(globals())
