"""Real Python processes that start at once, as forks of a parent that has done their imports.

    TORCH.run("-m", "tests.library.program", folder, env=..., cwd=...).stdout

A fork has its own arguments, environment, directory, output, seeds and process group, and ends as
any Python does. Whatever a library reads from the environment as it is imported was read by the
parent. Use `subprocess` where that matters, and to test what a new interpreter imports.
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress


class Parent:
    """A process that imports `modules` when it is first needed, and then only forks."""

    def __init__(self, *modules):
        self._modules, self._process, self._lock = modules, None, threading.Lock()

    def start(self, *arguments, env=None, cwd=None, stdout=None, stderr=None):
        """Start `python ARGUMENTS`: a script, `-m` or `-c`. `stdout` and `stderr` are files."""
        request = {
            "arguments": list(map(str, arguments)),
            "env": dict(os.environ if env is None else env),
            "cwd": os.path.abspath(cwd or "."),
        }
        ours, theirs = socket.socketpair()
        with self._lock, theirs:
            if self._process is None:
                self._launch()
            output = [stdout.fileno() if stdout else 1, stderr.fileno() if stderr else 2]
            socket.send_fds(self._requests, [b"."], [theirs.fileno(), *output])
        ours.sendall(json.dumps(request).encode() + b"\n")
        return Fork(ours, request["arguments"])

    def run(self, *arguments, check=True, timeout=None, **options):
        """Run to the end, as `subprocess.run(..., capture_output=True, text=True)` does."""
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
            with self.start(*arguments, stdout=out, stderr=err, **options) as fork:
                fork.wait(timeout)
            out.seek(0), err.seek(0)
            done = subprocess.CompletedProcess(fork.args, fork.returncode, out.read(), err.read())
        if check and done.returncode:
            raise AssertionError(f"exit code {done.returncode}:\n{done.stdout}\n{done.stderr}")
        return done

    def _launch(self):
        self._requests, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", __file__, str(theirs.fileno()), *self._modules]
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
            )
        atexit.register(self._close)

    def _close(self):
        self._requests.close()
        self._process.wait()


class Fork:
    """A running process, with the methods of `subprocess.Popen`. Leaving its `with` kills it."""

    def __init__(self, connection, args):
        self._reports, self.args, self.returncode = connection.makefile("rb", 0), args, None
        connection.close()
        self.pid = int(self._reports.readline())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.wait()

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        if self.returncode is None:
            waiting = select.poll()
            waiting.register(self._reports, select.POLLIN)
            if not waiting.poll(None if timeout is None else timeout * 1000):
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._reports:
                self.returncode = int(self._reports.readline())
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


NUMPY = Parent("numpy", "treevault.vault", "treevault_storage.repository", "treevault_app.cli")
SERVER = Parent("uvicorn", "treevault_app.server.serve", "treevault_app.server.app")
TORCH = Parent(
    "torch",
    "torch._dynamo",  # The first optimizer imports it.
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "treevault.vault",
    "treevault_storage.repository",
)
JAX = Parent("jax", "flax.nnx", "optax", "treevault.vault", "treevault_storage.repository")


def _fork_on_request(requests):
    """Return in each new fork, with its request. The parent ends when its tests have."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 3)[1]:
        if os.fork() == 0:
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return _fork_and_report(*descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def _fork_and_report(descriptor, stdout, stderr):
    """Return in the fork. This process stays behind to report the fork's id and exit code."""
    with socket.socket(fileno=descriptor) as connection, connection.makefile("rb") as lines:
        request = json.loads(lines.readline())
        if pid := os.fork():
            with suppress(OSError):
                os.setpgid(pid, pid)
                connection.sendall(b"%d\n" % pid)
                connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            os._exit(0)
    for given, standard in (stdout, 1), (stderr, 2):
        os.dup2(given, standard)
        os.close(given)
    return request


def _become(arguments, env, cwd):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].seed()
    match arguments:
        case ["-m", module, *rest]:
            sys.argv, sys.path = ["-m", *rest], [cwd, *sys.path]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.argv, sys.path = ["-c", *rest], ["", *sys.path]
            main = sys.modules["__main__"] = type(sys)("__main__")
            exec(code, vars(main))
        case [script, *_]:
            sys.argv, sys.path = arguments, [os.path.dirname(os.path.abspath(script)), *sys.path]
            runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    for name in sys.argv[2:]:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    _become(**_fork_on_request(socket.socket(fileno=int(sys.argv[1]))))
