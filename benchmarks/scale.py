"""A vault of 100,000 checkpoints, and a run of 50,000, each made by real saves."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np

import treevault
from benchmarks.measure import Figure, Report, interleaved, seconds

TABLE = "A vault of 100,000 checkpoints"
RUNS = {"long": 50_000, "short": 1_000} | {f"sweep-{n}": 100 for n in range(490)}

_IN_A_NEW_PROCESS = """
import json, sys, time, treevault
from benchmarks.scale import peak_megabytes
treevault.open(sys.argv[2]).load("warm")  # So that imports are not timed.
start = time.perf_counter()
{}
print(json.dumps([time.perf_counter() - start, peak_megabytes()]))
"""


def scale(report: Report, folder: Path, rounds: int) -> None:
    if not (place := folder / "vault").exists():
        _fill(place)
    with treevault.open(folder / "other") as other:
        other.save("warm", _tree(0))

    def in_a_new_process(statement: str) -> list[float]:
        command = [
            sys.executable,
            "-c",
            _IN_A_NEW_PROCESS.format(statement),
            place,
            folder / "other",
        ]
        return json.loads(subprocess.check_output(command))

    load = "treevault.open(sys.argv[1]).load('long')"
    opening = Figure.of([in_a_new_process(load)[0] for _ in range(rounds)])
    report.add(TABLE, "time", {"open and load `latest`, in a new process": opening})
    report.at_most("open and load `latest` among 100,000", opening.median, 0.1, " s")
    for name, call in {
        "verify": "assert treevault.open(sys.argv[1]).verify().ok",
        "recover": "treevault.recover(sys.argv[1])",
    }.items():
        elapsed, peak = in_a_new_process(call)
        report.add(TABLE, "time", {f"`{name}`": f"{elapsed:.1f} s, in {peak:.0f} MB"})
        report.at_most(f"memory of `{name}` at 100,000 checkpoints", peak, 500, " MB")

    with treevault.open(place) as vault:
        for name, trial in {"`watch(after=)`": _watch, "deleting the latest": _delete}.items():
            times = interleaved(
                {run: partial(trial, vault, run) for run in ("long", "short")}, rounds
            )
            report.add(TABLE, "time", {f"{name}, in a run of 50,000": times["long"]})
            ratio = times["long"].median / times["short"].median
            report.at_most(f"{name}: a run of 50,000 over one of 1,000", ratio, 2)


def peak_megabytes() -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1000


def _tree(step: int) -> dict[str, object]:
    return {"w": np.full(16, step), "step": step}


def _fill(place: Path) -> None:
    number = 0
    with treevault.open(place) as vault:
        for run, count in RUNS.items():
            for step in range(count):
                number += 1
                vault.save(run, _tree(number), step=step, metrics={"loss": 1 / (1 + step)})


def _watch(vault: treevault.Vault, run: str) -> float:
    before = vault.inspect(f"{run}@{RUNS[run] - 2}").checkpoint
    return seconds(lambda: next(vault.watch(run, after=before)))


def _delete(vault: treevault.Vault, run: str) -> float:
    elapsed = seconds(partial(vault.delete, f"{run}@latest"))
    vault.undelete(run)
    return elapsed
