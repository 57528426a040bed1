"""Run a job straight through and again across a restart, and compare the losses of the two."""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import treevault

Train = Callable[[treevault.Vault, str, int, argparse.Namespace], list[float]]
"""A function that resumes the run if it exists, trains up to a step, saves, and returns losses."""


def main(train: Train, parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        url, run, until = options.job
        with treevault.open(url) as vault:
            print(json.dumps(train(vault, run, int(until), options)))
        return

    with tempfile.TemporaryDirectory() as data:
        with serving(data) as url:
            straight = job(url, "straight", options.steps)
            resumed = job(url, "interrupted", options.steps // 2)
        with serving(data) as url:
            resumed += job(url, "interrupted", options.steps)
    print(f"step  {'uninterrupted':<22}interrupted")
    for step, (first, second) in enumerate(zip(straight, resumed, strict=True), 1):
        print(f"{step:<6}{first!r:<22}{second!r}")
        if step == options.steps // 2:
            print("      (saved; new server, new process; loaded)")
    if straight != resumed:
        sys.exit("The losses differ.")
    print("The losses are bit-identical.")


def job(url: str, run: str, until: int) -> list[float]:
    """Train in a new process, and return the losses of its steps."""
    command = [sys.executable, *sys.argv, "--job", url, run, str(until)]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


@contextmanager
def serving(data: str) -> Iterator[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "treevault_app.cli",
        "serve",
        "--data",
        data,
        "--port",
        str(port),
    ]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
    ):
        try:
            while not listening(port):
                if server.poll() is not None:
                    log.seek(0)
                    sys.exit(log.read())
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
