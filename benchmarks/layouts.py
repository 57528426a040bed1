"""Four ranks in each parallel layout, beside DCP with its fastest settings and a raw write.

Run as a program, this is one rank under torchrun, and rank 0 prints the times as JSON.
"""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import treevault
from benchmarks.measure import Figure, Report, fresh, interleaved, ratio
from benchmarks.sharded import on_ranks, together
from treevault.attrs import track

LAYOUTS = ("FSDP2", "HSDP", "tensor parallel", "pipeline", "pipeline x FSDP2", "experts")
_LAYERS, _WIDTH = 16, 2048
"""With AdamW's moments, these make 806 MB."""


def layouts(report: Report, folder: Path, rounds: int) -> None:
    for layout, calls in on_ranks(4, "benchmarks.layouts", folder, rounds, *LAYOUTS).items():
        save, load = ({n: Figure(**f) for n, f in calls[call].items()} for call in ("save", "load"))
        report.add("Four ranks save 806 MB", layout, save)
        report.add("Four ranks load 806 MB, warm", layout, load)
        report.at_most(f"{layout}: save time over DCP's", ratio(save, "treevault", "DCP"), 1)
        report.at_most(f"{layout}: save over a raw write", ratio(save, "treevault", "raw"), 1.15)
        report.at_least(f"{layout}: load speed over DCP's", ratio(load, "DCP", "treevault"), 2)


def _model(layout: str) -> nn.Module:
    rank, grid = dist.get_rank(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
    numbers = {
        "pipeline": range(rank * _LAYERS // 4, (rank + 1) * _LAYERS // 4),
        "pipeline x FSDP2": range(rank // 2 * _LAYERS // 2, (rank // 2 + 1) * _LAYERS // 2),
        "experts": [0, 1, *range(2 + rank, _LAYERS, 4)],
    }.get(layout, range(_LAYERS))
    with torch.device("meta"):
        layers = nn.ModuleDict({f"layer{number}": nn.Linear(_WIDTH, _WIDTH) for number in numbers})
    model, line = nn.Sequential(layers), init_device_mesh("cpu", (4,))
    if layout == "tensor parallel":
        parallelize_module(layers, line, dict.fromkeys(layers, ColwiseParallel()))
    elif "SDP" in layout:
        fully_shard(model, mesh={"FSDP2": line, "HSDP": grid}.get(layout, grid["b"]))
    return model.to_empty(device="cpu")


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def _measure(layout: str, folder: Path, rounds: int) -> dict[str, dict[str, Figure]]:
    model, rank = _model(layout), dist.get_rank()
    optimizer, own = torch.optim.AdamW(model.parameters()), []
    for name, weight in model.named_parameters():
        state = {key: torch.empty_like(weight) for key in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight] = state | {"step": torch.ones(())}
        shared = layout == "experts" and name.split(".")[1] in ("layer0", "layer1")
        seed = 0 if shared else rank % 2 if layout == "HSDP" else rank
        torch.manual_seed(int.from_bytes(name.encode()[6:14]) % 2**32 * 4 + seed)
        tensors = [_local(tensor).uniform_() for tensor in (weight, *state.values())]
        own += tensors if seed == rank else []
    ours = {"model": track(model), "opt": track(optimizer)}
    flat = StateDictOptions(flatten_optimizer_state_dict=True)
    theirs = dict(zip(ours, get_state_dict(model, optimizer, options=flat), strict=True))
    world = dist.group.WORLD

    def emptied(name: str) -> Path:
        together(lambda: rank or fresh(folder / name))
        return folder / name

    def save_ours() -> float:
        with treevault.open(emptied("treevault")) as vault:
            vault.save("start", 0, process_group=world)  # A job makes its vault only once.
            return together(lambda: vault.save("run", ours, process_group=world))

    def save_theirs() -> float:
        writer = dcp.FileSystemWriter(emptied("DCP"))
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        planner._cached_plans_key = layout  # DCP's cache of plans is global, and goes by this key.
        return together(lambda: dcp.save(theirs, storage_writer=writer, planner=planner))

    def write_raw(path: Path) -> None:
        with path.open("wb", buffering=0) as file:
            for tensor in own:
                file.write(tensor.numpy().data)
            os.fsync(file.fileno())

    def save_raw() -> float:
        path = emptied("raw") / str(rank)
        return together(lambda: write_raw(path))

    saves = interleaved({"treevault": save_ours, "DCP": save_theirs, "raw": save_raw}, rounds)
    with treevault.open(folder / "treevault") as vault:
        loads = {
            "treevault": lambda: together(
                lambda: vault.load("run", into=ours, process_group=world)
            ),
            "DCP": lambda: together(lambda: dcp.load(theirs, checkpoint_id=folder / "DCP")),
        }
        return {"save": saves, "load": interleaved(loads, rounds)}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    found = {name: _measure(name, Path(sys.argv[1]), int(sys.argv[2])) for name in sys.argv[3:]}
    if dist.get_rank() == 0:
        print(json.dumps(found, default=vars))
    dist.destroy_process_group()
