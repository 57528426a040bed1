"""The web pages on a tree of 100,000 leaves, and the start of a command."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import httpx
import numpy as np

import treevault
from benchmarks.measure import Report, interleaved, ratio, seconds
from tests.servers import Server


def pages(report: Report, folder: Path, rounds: int) -> None:
    with treevault.open(folder) as vault:
        for moved in (0, 10, 1000):
            layers = {
                f"layer{i}": {
                    f"w{j}": np.full(4, 100.0 * i + j + (i < moved) / 2) for j in range(100)
                }
                for i in range(1000)
            }
            vault.save("wide", layers)

    def first_request(address: str) -> float:
        with (
            Server(folder, fresh=True) as server,  # A new server has no manifest in memory.
            httpx.Client(base_url=server.url, timeout=120, trust_env=False) as http,
        ):
            http.get("/runs/wide")
            return seconds(lambda: http.get(address).raise_for_status())

    addresses = {
        "the first view": "/runs/wide/0",
        "a comparison, 1% changed": "/compare?a=wide@0&b=wide@1",
        "a comparison, all changed": "/compare?a=wide@0&b=wide@2",
    }
    trials = {name: partial(first_request, address) for name, address in addresses.items()}
    report.add("Pages of 100,000 leaves", "time", interleaved(trials, rounds))


def ls(report: Report, folder: Path, rounds: int) -> None:
    with treevault.open(folder) as vault:
        for number in range(100):
            vault.save(f"run-{number % 10}", np.full(4, number), metrics={"loss": 1 / (number + 1)})

    def trial(*arguments: str) -> float:
        # Both run from cached bytecode, as installed packages do.
        options = {"env": os.environ | {"PYTHONDONTWRITEBYTECODE": ""}}
        return seconds(lambda: subprocess.check_output([sys.executable, *arguments], **options))

    trials = {
        "treevault ls": partial(trial, "-m", "treevault_app.cli", "ls", "--vault", str(folder)),
        "import numpy": partial(trial, "-c", "import numpy"),
    }
    figures = interleaved(trials, 3 * rounds)
    report.add("A command", "time", figures)
    report.at_most("`treevault ls`: time over importing NumPy", ratio(figures, *trials), 2.5)
