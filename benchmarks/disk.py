"""Saves to a directory and loads from it."""

from collections.abc import Iterable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp

import treevault
from benchmarks import workloads
from benchmarks.contenders import CONTENDERS, PEERS, Contender
from benchmarks.measure import Figure, Report, evict, fresh, interleaved, ratio, seconds
from benchmarks.workloads import State, nbytes


def save_trial(name: str, folder: Path, state: State) -> float:
    with closing(CONTENDERS[name](fresh(folder / name), state)) as contender:
        return seconds(contender.save)


def save_and_load(
    report: Report, table: str, folder: Path, state: State, rounds: int, names: Iterable[str]
) -> list[dict[str, Figure]]:
    """Return the figures for a save, a warm load and a cold load."""

    def load_trial(contender, cold: bool) -> float:
        if cold:
            evict(contender.folder)
        return seconds(contender.load)

    found = [
        interleaved({name: partial(save_trial, name, folder, state) for name in names}, rounds)
    ]
    with ExitStack() as stack:
        readers = {
            name: stack.enter_context(closing(CONTENDERS[name](folder / name, state)))
            for name in names
        }
        for name, reader in readers.items():
            loaded = reader.load()
            assert all(np.array_equal(loaded[key], value) for key, value in state.items()), name
        del loaded
        for cold in (False, True):
            found.append(
                interleaved(
                    {name: partial(load_trial, r, cold) for name, r in readers.items()}, rounds
                )
            )
    for column, figures in zip(("save", "load, warm", "load, cold"), found, strict=True):
        report.add(table, column, figures)
    return found


def large(report: Report, folder: Path, rounds: int) -> None:
    state = workloads.gpt2()
    save, warm, cold = save_and_load(
        report, "GPT-2 with AdamW, 1.49 GB", folder, state, rounds, CONTENDERS
    )
    report.at_most("save: time over the fastest peer's", ratio(save, "treevault", *PEERS), 1)
    report.at_most("save: time over the raw write's", ratio(save, "treevault", "raw file"), 1.1)
    for label, figures, limit in (("warm", warm, 1.3), ("cold", cold, 1.5)):
        report.at_most(
            f"{label} load: time over `torch.load`'s",
            ratio(figures, "treevault", "torch.save"),
            limit,
        )
        report.at_most(f"{label} load: time over DCP's", ratio(figures, "treevault", "DCP"), 1)
        report.at_least(
            f"{label} load: speed over Orbax's", ratio(figures, "Orbax", "treevault"), 4
        )
    save_and_load(
        report, "A tenth of it, 149 MB", folder, workloads.tenth(state), rounds, CONTENDERS
    )


def many(report: Report, folder: Path, rounds: int) -> None:
    # DCP and Orbax take minutes for the larger tree.
    names = ("treevault", "raw file", "torch.save", "safetensors")
    save, warm, _ = save_and_load(
        report,
        "100,000 arrays of 256 bytes",
        folder,
        workloads.many(100_000),
        min(rounds, 3),
        names,
    )
    report.at_most(
        "100,000 arrays: save time over `torch.save`'s", ratio(save, "treevault", "torch.save"), 1
    )
    report.at_most(
        "100,000 arrays: load time over `torch.load`'s", ratio(warm, "treevault", "torch.save"), 1
    )
    save_and_load(
        report, "10,000 arrays of 256 bytes", folder, workloads.many(10_000), rounds, names
    )


def small(report: Report, folder: Path, rounds: int) -> None:
    for table, count in (("A 10 KB tree", 40), ("A 1 KB tree", 4)):
        save_and_load(report, table, folder, workloads.many(count), rounds, CONTENDERS)


def changed(report: Report, folder: Path, rounds: int) -> None:
    for column, base in (
        ("503 MB", workloads.weights()),
        ("50 MB", workloads.tenth(workloads.weights())),
    ):
        with treevault.open(fresh(folder / "adapters")) as vault:
            vault.save("run", base)

            def ours(base: State = base, vault: treevault.Vault = vault) -> float:
                return seconds(partial(vault.save, "run", workloads.with_adapters(base)))

            # moonclip skips unchanged tensors too, so it also starts from a saved base.
            moonclip = CONTENDERS["moonclip"](fresh(folder / "moonclip"), base)
            moonclip.save()

            def theirs(base: State = base, contender: Contender = moonclip) -> float:
                contender.state = workloads.with_adapters(base)
                return seconds(contender.save)

            peers = {
                name: partial(save_trial, name, folder, workloads.with_adapters(base))
                for name in PEERS
            } | {"moonclip": theirs}
            figures = interleaved({"treevault": ours} | peers, rounds)
            before = bytes_under(folder / "adapters")
            ours()
            stored = (bytes_under(folder / "adapters") - before) / nbytes(base)
        report.add("A frozen GPT-2 whose adapters, 1% of it, change: save", column, figures)
        if column == "503 MB":
            report.at_least(
                "1% changed: speed over the fastest peer's",
                1 / ratio(figures, "treevault", *PEERS),
                5,
            )
            report.at_most("1% changed: bytes stored", 100 * stored, 2, "%")


def stall(report: Report, folder: Path, rounds: int) -> None:
    for column, state in (
        ("1.49 GB", workloads.gpt2()),
        ("149 MB", workloads.tenth(workloads.gpt2())),
    ):
        figures = _stalls(folder, state, rounds)
        report.add("How long an asynchronous save stalls training", column, figures)
        if column == "1.49 GB":
            report.at_most("stall: time over DCP's", ratio(figures, "treevault", "DCP"), 1)
            report.at_most(
                "stall: time over a copy's",
                ratio(figures, "treevault", "copy into kept buffers"),
                1.2,
            )


def _stalls(folder: Path, state: State, rounds: int) -> dict[str, Figure]:
    kept = {name: value.clone() for name, value in state.items()}

    def stall_of(start) -> float:
        futures = []
        elapsed = seconds(lambda: futures.append(start()))
        futures[0].result()
        return elapsed

    def theirs() -> float:
        target = fresh(folder / "DCP")
        return stall_of(lambda: dcp.async_save(state, checkpoint_id=target))

    with treevault.open(fresh(folder / "async")) as vault:
        trials = {
            "treevault": lambda: stall_of(lambda: vault.save_async("run", state)),
            "copy into kept buffers": lambda: seconds(
                lambda: [kept[k].copy_(v) for k, v in state.items()]
            ),
            "DCP": theirs,
        }
        return interleaved(trials, rounds)


def part(report: Report, folder: Path, rounds: int) -> None:
    layers: dict[str, State] = {}
    for name, value in workloads.gpt2().items():
        layers.setdefault(name.split(".")[3] if ".h." in name else "rest", {})[name] = value
    with treevault.open(fresh(folder / "layers")) as vault:
        total = vault.save("run", layers).nbytes
        trials = {
            "all": lambda: vault.load("run"),
            "one layer, 85 MB": lambda: vault.load("run", path="['5']"),
        }
        figures = interleaved(
            {name: partial(seconds, load) for name, load in trials.items()}, 2 * rounds
        )
    report.add("Part of 1.49 GB", "load, warm", figures)
    share = nbytes(layers["5"]) / total
    report.at_most(
        "one layer: time over its share", ratio(figures, "one layer, 85 MB", "all") / share, 2
    )


def compression(report: Report, folder: Path, rounds: int) -> None:
    for dtype in (torch.float32, torch.bfloat16):
        state = {name: value.to(dtype) for name, value in workloads.weights().items()}
        saves, loads = [], []
        for _ in range(rounds):
            with treevault.open(fresh(folder / "compressed"), compress=True) as vault:
                saves.append(seconds(partial(vault.save, "run", state)))
                loads.append(seconds(partial(vault.load, "run")))
        row, size = str(dtype).removeprefix("torch."), nbytes(state)
        table = "GPT-2's weights, compressed"
        report.add(
            table, "bytes saved", {row: f"{1 - bytes_under(folder / 'compressed') / size:.1%}"}
        )
        for column, times in (("save", saves), ("load, warm", loads)):
            report.add(table, column, {row: f"{size / Figure.of(times).median / 1e9:.2f} GB/s"})


def bytes_under(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
