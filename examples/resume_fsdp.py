"""Train with FSDP2, and resume on another number of processes. Each saves and loads its own shards.

torchrun --nproc-per-node 4 examples/resume_fsdp.py checkpoints --until 3
torchrun --nproc-per-node 2 examples/resume_fsdp.py checkpoints --until 6
"""

import argparse
from contextlib import suppress

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import treevault
from treevault.attrs import track, track_rng

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("vault", help="a directory that every rank sees, or a server's URL")
parser.add_argument("--until", type=int, default=3, help="the step to stop at")
options = parser.parse_args()

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 50), torch.nn.GELU(), torch.nn.Linear(50, 1))
fully_shard(model, mesh=init_device_mesh("cpu", (ranks,), mesh_dim_names=("data",)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
torch.manual_seed(rank)

state = {
    "model": track(model),
    "opt": track(optimizer),
    # Generators differ by rank. On another number of ranks, each keeps its fresh ones.
    "rng": treevault.PerRank(track_rng(), if_resized="keep"),
    "step": 0,
}
with treevault.open(options.vault) as vault:
    with suppress(treevault.NotFound):  # The first start.
        vault.load("fsdp", into=state)

    while state["step"] < options.until:
        batch = torch.randn(64, 8, generator=torch.Generator().manual_seed(state["step"]))
        x = batch.chunk(ranks)[rank]
        loss = (model(x)[:, 0] - x.sin().sum(1)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        state["step"] += 1
        loss = loss.detach() / ranks
        dist.all_reduce(loss)
        vault.save_async("fsdp", state, step=state["step"], metrics={"loss": loss})
        if rank == 0:
            print(f"step {state['step']} on {ranks} ranks: loss {loss:.6f}")
dist.destroy_process_group()
