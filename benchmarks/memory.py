"""The memory that a save or a load needs beyond the tree. Linux only."""

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path

import treevault
from benchmarks import workloads
from benchmarks.measure import Report, fresh


def peak_growth(work: Callable[[], object]) -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Or memory that is free but resident would hide new use.
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    work()
    return _status("VmHWM") - before


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def memory(report: Report, folder: Path, rounds: int) -> None:
    states = {
        "1.49 GB": workloads.gpt2,
        "149 MB": lambda: workloads.tenth(workloads.gpt2()),
        "100,000 arrays": lambda: workloads.many(100_000),
        "10,000 arrays": lambda: workloads.many(10_000),
    }
    for column, make in states.items():
        state = make()
        extra = _extra(folder, state)
        report.add(
            "Peak memory beyond the tree",
            column,
            {name: f"{size / 1e6:.0f} MB" for name, size in extra.items()},
        )
        if column in ("1.49 GB", "100,000 arrays"):
            limit = max(128, workloads.nbytes(state) / 1e7)
            report.at_most(f"extra memory, {column}", max(extra.values()) / 1e6, limit, " MB")


def _extra(folder: Path, state: workloads.State) -> dict[str, int]:
    with treevault.open(fresh(folder / "memory")) as vault:
        save = peak_growth(lambda: vault.save("run", state))
        tree = peak_growth(lambda: {name: value.clone() for name, value in state.items()})
        load = peak_growth(lambda: vault.load("run")) - tree
        return {
            "save": save,
            "load": max(0, load),
            "load with into=": peak_growth(lambda: vault.load("run", into=state)),
        }
