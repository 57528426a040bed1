"""One rank of the sharded benchmark, under torchrun. Rank 0 prints the times as JSON."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import treevault
from benchmarks.measure import fresh, interleaved
from benchmarks.sharded import together


def main(mode: str, folder: Path, rounds: int) -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
        parameter.grad.to_local().normal_()
    optimizer.step()
    optimizer.zero_grad()
    state = dict(zip(("model", "opt"), get_state_dict(model, optimizer), strict=True))
    del state["model"]["lm_head.weight"]  # It is tied, and DCP would store it twice.

    def emptied(name: str) -> Path:
        together(lambda: dist.get_rank() or fresh(folder / name))
        return folder / name

    def save_ours() -> float:
        with treevault.open(emptied("treevault")) as vault:
            return together(lambda: vault.save("run", state))

    def save_theirs() -> float:
        target = emptied("DCP")
        return together(lambda: dcp.save(state, checkpoint_id=target))

    if mode == "save":
        trials = {"treevault": save_ours, "DCP": save_theirs}
    else:
        vault = treevault.open(folder / "treevault")
        trials = {
            "treevault": lambda: together(lambda: vault.load("run", into=state)),
            "DCP": lambda: together(lambda: dcp.load(state, checkpoint_id=folder / "DCP")),
        }
    figures = interleaved(trials, rounds)
    if dist.get_rank() == 0:
        print(json.dumps({name: vars(figure) for name, figure in figures.items()}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
