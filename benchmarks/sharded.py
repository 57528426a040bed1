"""FSDP2 beside DCP: saved by 4 processes, and loaded warm by 2 and by 1."""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.measure import Figure, Report, ratio
from tests.servers import free_port


def fsdp(report: Report, folder: Path, rounds: int) -> None:
    for mode, ranks in (("save", 4), ("load", 2), ("load", 1)):
        launcher = [
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={ranks}",
            "--master-addr=127.0.0.1",
            f"--master-port={free_port()}",
        ]
        output = subprocess.check_output(
            [sys.executable, *launcher, "-m", "benchmarks.ranks", mode, folder, str(rounds)]
        )
        figures = {
            name: Figure(**found) for name, found in json.loads(output.splitlines()[-1]).items()
        }
        report.add("GPT-2 with AdamW under FSDP2", f"{mode} on {ranks}", figures)
        report.at_most(
            f"FSDP2 {mode} on {ranks}: time over DCP's", ratio(figures, "treevault", "DCP"), 1
        )
