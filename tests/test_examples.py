import subprocess
import sys
from pathlib import Path

import pytest

import treevault
from tests.servers import free_port

EXAMPLES = Path(__file__).parents[1] / "examples"

pytestmark = pytest.mark.slow  # Each starts several new interpreters that import a framework.


@pytest.mark.parametrize(
    "command", [["resume_torch.py", "--tiny"], ["resume_jax.py"]], ids=lambda c: c[0]
)
def test_a_job_resumes_bit_for_bit_across_a_restart_of_the_server(command):
    output = subprocess.check_output([sys.executable, *command], cwd=EXAMPLES, text=True)
    rows = [line.split() for line in output.splitlines() if line[0].isdigit()]
    assert [row[1] for row in rows] == [row[2] for row in rows]
    assert len({row[1] for row in rows}) == 8


def test_fsdp_resumes_under_torchrun_on_fewer_ranks(tmp_path):
    def losses(folder, ranks, until):
        launcher = [
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={ranks}",
            "--master-addr=127.0.0.1",
            f"--master-port={free_port()}",
        ]
        subprocess.run(
            [sys.executable, *launcher, EXAMPLES / "resume_fsdp.py", folder, f"--until={until}"],
            check=True,
        )
        with treevault.open(folder) as vault:
            return [checkpoint.metrics["loss"] for checkpoint in vault.checkpoints("fsdp")]

    assert len(losses(tmp_path / "resumed", 2, 2)) == 2
    assert losses(tmp_path / "resumed", 1, 5) == pytest.approx(
        losses(tmp_path / "straight", 1, 5), rel=1e-5
    )
