"""What saves cost a training loop, and saves of a tree with very many small tensors.

The loop issues small operations from Python, as the thread that launches a GPU job's kernels does.
The time that a background save costs is its whole duration, less the CPU time that the loop got.
"""

import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import treevault
from benchmarks import workloads
from benchmarks.contenders import Safetensors
from benchmarks.measure import Report, fresh, interleaved, ratio, seconds
from benchmarks.workloads import State

Start = Callable[[int], Future]
"""Begins the background save of a step."""


def training(report: Report, folder: Path, rounds: int) -> None:
    import moonclip

    for column, state in trees("cpu").items():
        manager = moonclip.CheckpointManager(str(fresh(folder / "moonclip")))
        with ThreadPoolExecutor(1) as waiter:
            peers = {"moonclip": partial(_moonclip, manager, waiter, state)}
            figures = compare(folder, state, peers, rounds)
        report.add("Training time lost to one background save", column, figures)
        lost = ratio(figures, "treevault", "moonclip")
        report.at_most(f"{column}: training time lost, over moonclip's", lost, 0.5)


def gpu(report: Report, folder: Path, rounds: int) -> None:
    for column, state in trees("cuda").items():
        figures = compare(folder, state, {}, rounds)
        report.add(f"Training time lost on {torch.cuda.get_device_name()}", column, figures)
        lost = ratio(figures, "treevault", "DCP, in a thread", "DCP, in a process")
        report.at_most(f"{column} on a GPU: training time lost, over DCP's best", lost, 1)


def experts(report: Report, folder: Path, rounds: int) -> None:
    state = {name: torch.rand(64, 64).bfloat16() for name in workloads.many(23_040)}
    tensors = list(state.values())
    spare, peer = [tensor.clone() for tensor in tensors], Safetensors(folder / "peer", state)

    def changed(trial: Callable[[], object]) -> float:
        torch._foreach_mul_(tensors, 2)  # Exact, so no two tensors ever become equal.
        fresh(peer.folder)
        return seconds(trial)

    with closing(treevault.open(fresh(folder / "experts"))) as vault:

        def stall() -> float:
            elapsed = changed(partial(vault.save_async, "run", state))
            vault.checkpoints("run")  # This waits for the save.
            return elapsed

        trials = {
            "treevault, save": partial(changed, partial(vault.save, "run", state)),
            "safetensors, save": partial(changed, peer.save),
            "treevault, stall of `save_async`": stall,
            "copy": partial(changed, partial(torch._foreach_copy_, spare, tensors)),
        }
        figures = interleaved(trials, rounds)
    report.add("23,040 tensors of 8 kB, all changed", "time", figures)
    save, theirs, stalled, copy = trials
    report.at_most(
        "23,040 tensors: a repeated save over safetensors", ratio(figures, save, theirs), 0.7
    )
    report.at_most("23,040 tensors: the stall over a copy", ratio(figures, stalled, copy), 2)


def trees(device: str) -> dict[str, State]:
    large = {f"p{n}": torch.rand(700, 1000, device=device) for n in range(150)}
    small = {name: torch.rand(64, 96, device=device) for name in workloads.many(8000)}
    return {"150 tensors of 2.8 MB": large, "8,000 tensors of 25 kB": small}


def compare(folder: Path, state: State, peers: dict[str, Start], rounds: int) -> dict:
    """Measure treevault, the peers, and DCP's two modes with kept, pinned staging memory."""
    is_cuda = next(iter(state.values())).is_cuda
    options = StagingOptions(is_cuda, True, is_cuda, is_cuda)
    modes = {"thread": AsyncCheckpointerType.THREAD, "process": AsyncCheckpointerType.PROCESS}
    stagers, steps = {name: DefaultStager(options) for name in modes}, count()
    torch.multiprocessing.set_sharing_strategy("file_system")  # Or DCP runs out of descriptors.
    os.environ["MASTER_ADDR"] = "127.0.0.1"  # DCP's process would look the host's name up.
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with treevault.open(fresh(folder / "treevault")) as vault:
            starts = {"treevault": lambda step: vault.save_async("run", state, step=step), **peers}
            for name, mode in modes.items():
                target = fresh(folder / name)
                starts[f"DCP, in a {name}"] = partial(_dcp, target, state, mode, stagers[name])
            trials = {name: partial(lost, start, state, steps) for name, start in starts.items()}
            return interleaved(trials, rounds)
    finally:
        for stager in stagers.values():
            stager.close()
        dist.destroy_process_group()


def lost(start: Start, state: State, steps: count) -> float:
    tensors = list(state.values())
    torch._foreach_add_(tensors, 1)
    x = torch.ones(8, device=tensors[0].device)
    x.sum().item()  # On a GPU, this waits for the update.
    began = time.perf_counter()
    pending, cpu = start(next(steps)), time.thread_time()
    while not pending.done():
        for _ in range(50):
            x = x * 1.0
    elapsed = time.perf_counter() - began - (time.thread_time() - cpu)
    pending.result()
    return elapsed


def _moonclip(manager, waiter: ThreadPoolExecutor, state: State, step: int) -> Future:
    manager.save(step, model=SimpleNamespace(state_dict=lambda: state))
    return waiter.submit(manager.flush)


def _dcp(folder: Path, state: State, mode, stager: DefaultStager, step: int) -> Future:
    response = dcp.async_save(
        state, checkpoint_id=folder / str(step), async_checkpointer_type=mode, async_stager=stager
    )
    if isinstance(response, Future):
        return response
    response.staging_completion.result()  # The next update may not begin before.
    return response.upload_completion
