import os
import pty
import subprocess
import sys

CODE = """
import sys, numpy, treevault, treevault.transfer.progress
treevault.transfer.progress.DELAY_SECONDS = 0
treevault.open(sys.argv[1]).save("[bold]run", numpy.arange(2e6))
"""


def test_a_bar_shows_on_a_terminal_and_nowhere_else(tmp_path):
    command = [sys.executable, "-c", CODE, tmp_path / "vault"]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    ours, theirs = pty.openpty()
    subprocess.run(command, stderr=theirs, check=True, env=os.environ | {"TERM": "xterm"})
    shown = os.read(ours, 1 << 16)
    os.close(ours), os.close(theirs)
    assert b"saving [bold]run" in shown and b"16.0 MB" in shown
