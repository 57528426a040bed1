"""Calls on a run of 50,000 checkpoints, beside the same calls on a run of 1,000."""

import tracemalloc
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import treevault
from benchmarks.measure import Figure, Report, seconds
from treevault_schemas.runs.checkpoints import Commit
from treevault_storage.packs.usage import get_manifest
from treevault_storage.runs import saving
from treevault_storage.runs.change import Change

SHORT, LONG = 1_000, 50_000
TABLE = "Long runs"


def long_runs(report: Report, folder: Path, rounds: int) -> None:
    with ExitStack() as stack:
        vaults = {n: stack.enter_context(_filled(folder / str(n), n)) for n in (SHORT, LONG)}
        for name, call in {"watch(after=)": _catch_up, "delete the latest": _delete_latest}.items():
            samples: dict[int, list[float]] = {count: [] for count in vaults}
            for _ in range(8 * rounds):
                for count, vault in vaults.items():
                    samples[count].append(seconds(partial(call, vault), collect=False))
            figures = {count: Figure.of(times) for count, times in samples.items()}
            report.add(TABLE, name, {f"{count:,}": figure for count, figure in figures.items()})
            ratio = figures[LONG].median / figures[SHORT].median
            report.at_most(f"{name}, in a run of {LONG:,} over one of {SHORT:,}", ratio, 2)
        vault = vaults[LONG]
        for name, work in {
            "delete_run": lambda: vault.delete_run("run"),
            "trash": vault.trash,
            "undelete": lambda: vault.undelete("run"),
            "set_retention": lambda: vault.set_retention("run", keep_last=1),
        }.items():
            tracemalloc.start()
            work()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            report.add(f"{TABLE}: peak memory", name, {f"{LONG:,}": f"{peak / 1e6:.0f} MB"})


def _catch_up(vault: treevault.Vault) -> None:
    assert len(list(vault.watch("run", after=vault.run("run").latest_step - 3, timeout=0))) == 3


def _delete_latest(vault: treevault.Vault) -> None:
    vault.delete("run@latest")


def _filled(folder: Path, count: int) -> treevault.Vault:
    """Commit one small tree at every step, thousands of steps to a transaction to save time."""

    def fill(change: Change, steps: range) -> None:
        manifest = get_manifest(change.records, change.run("run").entry(0)["manifest"])
        for step in steps:
            commit = Commit("run", step, {"loss": 1 / step}, {"lr": 0.1})
            saving.save(change, commit, saving.Staged(manifest, 0, frozenset()))

    with treevault.open(folder) as vault:
        vault.save("run", {"w": 1}, step=0, metrics={"loss": 2})
        for start in range(1, count, 5000):
            vault.store._change(fill, range(start, min(start + 5000, count)))
        vault.gc()  # This writes the snapshot that so many single saves would have led to.
    return treevault.open(folder)
