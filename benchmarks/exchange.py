"""The speed of `diff` and `stats`, and the memory that imports and exports take."""

import shutil
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import treevault
from benchmarks.measure import Report, interleaved, ratio, seconds

PROGRAM = """
import re, sys, treevault
with treevault.open("vault") as vault:
    {call}
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
TARGETS = {"dcp": "a", "orbax": "b", "model": "c", "torch": "d.pt", "flax": "e.msgpack"}


def analyses(report: Report, folder: Path, rounds: int) -> None:
    def table(step: int) -> torch.Tensor:
        return load_file(folder / f"{step}.safetensors")["table"]

    with treevault.open(folder / "vault") as vault:
        for step in range(2):
            tree = {"table": torch.randn(250_000, 512)}
            vault.save("run", tree), save_file(tree, folder / f"{step}.safetensors")
        del tree
        calls = {
            "diff": (
                lambda: vault.diff("run@0", "run@1"),
                lambda: (table(0) - table(1)).norm(),
                1.5,
            ),
            "stats": (
                lambda: vault.stats("run@0"),
                lambda: [f(table(0)) for f in (torch.aminmax, torch.std_mean, torch.histc)],
                1.0,
            ),
        }
        for name, (ours, theirs, limit) in calls.items():
            trials = {"treevault": lambda f=ours: seconds(f), "torch": lambda f=theirs: seconds(f)}
            figures = interleaved(trials, rounds)
            report.add("Analyses of 512 MB", f"`{name}`", figures)
            report.at_most(
                f"`{name}`: time over torch's", ratio(figures, "treevault", "torch"), limit
            )


def streaming(report: Report, folder: Path, rounds: int) -> None:
    """Take 2 GB out and in again in each format, each call in a process of its own."""

    def peak(call: str) -> float:
        command = [sys.executable, "-c", PROGRAM.format(call=call)]
        return int(subprocess.check_output(command, cwd=folder)) / 1000

    with treevault.open(folder / "vault") as vault:
        row = torch.randn(4000)
        vault.save("run", {f"w{n}": (row + n).expand(4000, -1) for n in range(32)})
    for format, name in TARGETS.items():
        peaks = {
            "export": peak(f"vault.export('run', {name!r}, format={format!r})"),
            "import": peak(f"vault.import_file({name!r}, {format!r})"),
        }
        shutil.rmtree(folder / name) if (folder / name).is_dir() else (folder / name).unlink()
        report.add("Peak memory for 2 GB", format, {way: f"{n:.0f} MB" for way, n in peaks.items()})
        report.at_most(f"{format}: memory of an export or import", max(peaks.values()), 1000, " MB")
