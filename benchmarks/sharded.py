"""FSDP2 beside DCP: saved by 4 processes, and loaded warm by 2 and by 1."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch.distributed as dist

from benchmarks.measure import Figure, Report, ratio
from tests.servers import free_port


def on_ranks(count: int, module: str, *arguments: object) -> dict:
    """Run a module under torchrun, and return the JSON that it prints last."""
    launcher = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"),
        *("--master-addr=127.0.0.1", f"--master-port={free_port()}"),
    ]
    output = subprocess.check_output([*launcher, "-m", module, *map(str, arguments)])
    return json.loads(output.splitlines()[-1])


def together(work: Callable[[], object]) -> float:
    """Time work that every rank does, from a barrier to a barrier."""
    dist.barrier()
    start = time.perf_counter()
    work()
    dist.barrier()
    return time.perf_counter() - start


def fsdp(report: Report, folder: Path, rounds: int) -> None:
    for mode, ranks in (("save", 4), ("load", 2), ("load", 1)):
        found = on_ranks(ranks, "benchmarks.ranks", mode, folder, rounds)
        figures = {name: Figure(**figure) for name, figure in found.items()}
        report.add("GPT-2 with AdamW under FSDP2", f"{mode} on {ranks}", figures)
        report.at_most(
            f"FSDP2 {mode} on {ranks}: time over DCP's", ratio(figures, "treevault", "DCP"), 1
        )
