"""The pytree functions, and the time that an import takes."""

import os
import subprocess
import sys
import timeit
from functools import partial
from pathlib import Path

import jax
import torch.utils._pytree

import treevault
from benchmarks import workloads
from benchmarks.measure import Report, interleaved, ratio

OURS, THEIRS = "treevault.tree", "torch.utils._pytree"


def trees(report: Report, folder: Path, rounds: int) -> None:
    nested: dict = {}
    for name, value in workloads.gpt2().items():
        *parents, last = name.split(".")
        level = nested
        for parent in parents:
            level = level.setdefault(parent, {})
        level[last] = value
    small = {"a": [1, 2, (3, 4)], "b": {"c": 5, "d": None}}
    libraries = {OURS: treevault.tree, THEIRS: torch.utils._pytree}
    for size, tree, calls in (("592 leaves", nested, 100), ("6 leaves", small, 10_000)):
        for function, arguments in (
            ("tree_flatten", (tree,)),
            ("tree_map", (lambda leaf: leaf, tree)),
        ):
            calling = {
                name: partial(getattr(library, function), *arguments)
                for name, library in libraries.items()
            }
            figures = interleaved(
                {name: partial(_per_call, call, calls) for name, call in calling.items()}, rounds
            )
            report.add("Pytree functions", f"`{function}`, {size}", figures)
            report.at_least(
                f"`{function}`, {size}: speed over torch's", ratio(figures, THEIRS, OURS), 2.5
            )
        for count, function in ((1, lambda leaf: leaf), (2, lambda leaf, _: leaf)):
            maps = {OURS: treevault.tree.tree_map, "jax.tree": jax.tree.map}
            figures = interleaved(
                {
                    name: partial(_per_call, partial(mapping, function, *[tree] * count), calls)
                    for name, mapping in maps.items()
                },
                rounds,
            )
            name = f"`tree_map` over {count} of {size}: time over JAX's"
            report.at_most(name, ratio(figures, OURS, "jax.tree"), 1.2)


def _per_call(call, count: int) -> float:
    return timeit.timeit(call, number=count) / count


def imports(report: Report, folder: Path, rounds: int) -> None:
    def trial(module: str) -> float:
        code = (
            f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
        )
        # Both run from cached bytecode, as installed packages do.
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
        return float(subprocess.check_output([sys.executable, "-c", code], env=environment))

    figures = interleaved(
        {module: partial(trial, module) for module in ("treevault", "numpy")}, 3 * rounds
    )
    report.add("Import", "time", figures)
    report.at_most("`import treevault`: time over NumPy's", ratio(figures, "treevault", "numpy"), 2)
