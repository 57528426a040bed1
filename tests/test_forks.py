"""Other tests believe what a fork reports, so it must report as a new process would."""

import os
import signal
import subprocess
import sys

import pytest

from tests.forks import NUMPY

PROGRAM = """
import atexit, os, sys
atexit.register(print, "at exit")
print(__name__, sys.argv[1:], os.getcwd(), os.environ["WORD"])
print("complaint", file=sys.stderr)
sys.exit(3)
"""


@pytest.mark.parametrize("arguments", [["-c", PROGRAM], ["-m", "program"], ["program.py"]])
def test_a_fork_says_what_a_new_process_says(arguments, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    options = {"cwd": tmp_path, "env": os.environ | {"WORD": "word"}}
    fork = NUMPY.run(*arguments, "a b", check=False, **options)
    new = subprocess.run(
        [sys.executable, *arguments, "a b"], capture_output=True, text=True, **options
    )
    assert (fork.returncode, fork.stdout, fork.stderr) == (3, new.stdout, new.stderr)


def test_a_failure_and_a_signal_are_reported():
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        NUMPY.run("-c", "1 / 0")
    with NUMPY.start("-c", "import signal; signal.pause()") as fork:
        assert fork.poll() is None
        fork.terminate()
        assert fork.wait() == -signal.SIGTERM
