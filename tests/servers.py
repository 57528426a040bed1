"""A real server process on a free loopback port."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from tests.forks import SERVER

_reservations = deque(maxlen=128)


def free_port():
    """Pick a port below the range of outgoing connections, so that it stays free over a restart.

    Holding the UDP port of the same number keeps other test processes from picking it too.
    """
    while True:
        port = random.SystemRandom().randrange(15000, 32000)
        reservation = socket.socket(type=socket.SOCK_DGRAM)
        with socket.socket() as probe, suppress(OSError):
            reservation.bind(("127.0.0.1", port))
            probe.bind(("127.0.0.1", port))
            if len(_reservations) == _reservations.maxlen:
                _reservations.popleft().close()
            _reservations.append(reservation)
            return port
        reservation.close()


class Server:
    """`with Server(directory, token="secret") as server`: the keywords are the server's settings.

    `environment` adds other variables, and `wrapper` is a command to run the server under.
    With either, with several workers or with `fresh=True` it is a new interpreter, else a fork.
    """

    def __init__(self, data, *, environment=None, wrapper=(), fresh=False, **settings):
        self.data, self.port = data, settings.pop("port", None) or free_port()
        self.settings, self._environment, self._wrapper = settings, environment or {}, wrapper
        self._fresh = fresh or environment or wrapper or "workers" in settings
        self.url = f"http{'s' * ('ssl_certfile' in settings)}://127.0.0.1:{self.port}"
        self._directory = tempfile.TemporaryDirectory(prefix="treevault-server-")
        self._log = Path(self._directory.name, "log")
        self._log.touch()
        self._process, self._requests, self._parsed = None, [], 0

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
        # pytest shows this beside a test that fails.
        print(*[line for line in self.log.splitlines() if '"level": "info"' not in line], sep="\n")
        self._directory.cleanup()

    @property
    def pid(self):
        return self._process.pid

    @property
    def log(self):
        """All that it has written, over every restart."""
        return self._log.read_text()

    def requests(self):
        """The log's record of each finished request."""
        with self._log.open("rb") as log:
            log.seek(self._parsed)
            lines = [line for line in log if line.endswith(b"\n")]
        self._parsed += sum(map(len, lines))
        self._requests += [json.loads(line) for line in lines if b'"request_id"' in line]
        return list(self._requests)

    def start(self):
        settings = {"data": self.data, "port": self.port, **self.settings}
        environment = {
            **{k: v for k, v in os.environ.items() if not k.startswith("TREEVAULT_")},
            **{f"TREEVAULT_{k.upper()}": str(v) for k, v in settings.items() if v is not None},
            "TMPDIR": self._directory.name,
            **self._environment,
        }
        with self._log.open("ab") as log:
            earlier = log.tell()
            program = "-m", "treevault_app.server"
            options = {"env": environment, "stdout": log, "stderr": log}
            if self._fresh:
                command = [*self._wrapper, sys.executable, *program]
                self._process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, process_group=0, **options
                )
            else:
                self._process = SERVER.start(*program, **options)
        try:
            self._wait_until_ready(earlier)
        except BaseException:
            self.kill()
            raise
        return self

    def stop(self):
        """SIGTERM, and wait for the end."""
        self._process.terminate()
        try:
            self._process.wait(90)
        finally:
            self.kill()

    def kill(self):
        """SIGKILL, for its workers too."""
        if self._process.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()

    def restart(self):
        self.stop()
        return self.start()

    def _wait_until_ready(self, earlier):
        deadline = time.monotonic() + 120
        with self._log.open("rb") as log:
            log.seek(earlier)
            said = b""
            while self._process.poll() is None and time.monotonic() < deadline:
                said += log.read()
                if b"Traceback" in said:
                    break  # A worker that cannot start would be started again for ever.
                started = said.count(b"Application startup complete")
                if b"Uvicorn running on" in said and started >= self.settings.get("workers", 1):
                    with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                        return
                time.sleep(0.02)
            raise RuntimeError(f"the server did not start:\n{(said + log.read()).decode()}")
