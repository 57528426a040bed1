"""Real processes, one for each rank, that run the functions of a module and report on each."""

import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

from tests.servers import free_port


def launch(module, size, location, *scenes, environment=None):
    """For each scene, what it returned or raised on each rank that lived to say."""
    shared = {
        "WORLD_SIZE": str(size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", f"tests.library.ranks.{module}", str(location), *scenes],
            env=os.environ | shared | {"RANK": str(rank)} | (environment or {}),
            cwd=Path(__file__).parents[3],
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(size)
    ]
    try:
        outputs = [process.communicate(timeout=500)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    reports = [
        json.loads(line[7:])
        for output in outputs
        for line in output.splitlines()
        if line.startswith("REPORT ")
    ]
    return {scene: [result for name, result in reports if name == scene] for scene in scenes}


def play(scenes):
    """The main program of a rank."""
    for name in sys.argv[2:]:
        try:
            result = scenes[name](sys.argv[1])
        except BaseException as error:
            traceback.print_exc()
            result = f"{type(error).__name__}: {error}"
        print("\nREPORT", json.dumps([name, result]), flush=True)
    os._exit(0)  # A clean shutdown would wait for a rank that a scene has killed.
