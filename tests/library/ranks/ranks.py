"""Real processes, one for each rank, that run the functions of a module and report on each."""

import json
import os
import sys
import tempfile
import traceback
from contextlib import ExitStack
from pathlib import Path

from tests.servers import free_port


def launch(parent, module, size, location, *scenes, **environment):
    """For each scene, what it returned or raised on each rank that lived to say."""
    shared = {
        "WORLD_SIZE": str(size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    with ExitStack() as exits:
        files = [exits.enter_context(tempfile.TemporaryFile("w+")) for _ in range(size)]
        processes = [
            exits.enter_context(
                parent.start(
                    *(
                        "-m",
                        module if "." in module else f"tests.library.ranks.{module}",
                        location,
                        *scenes,
                    ),
                    env=os.environ | shared | environment | {"RANK": str(rank)},
                    cwd=Path(__file__).parents[3],
                    stdout=file,
                )
            )
            for rank, file in enumerate(files)
        ]
        for process, file in zip(processes, files, strict=True):
            process.wait(200)
            file.seek(0)
        outputs = [file.read() for file in files]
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
