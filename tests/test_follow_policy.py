import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_workers_logits_equal_the_trainers_at_each_step():
    example = Path(__file__).parents[1] / "examples" / "follow_policy.py"
    output = subprocess.check_output([sys.executable, example, "--tiny", "--steps=3"], text=True)
    rows = [line.split() for line in output.splitlines() if line[0].isdigit()]
    assert [len(set(row[2:])) for row in rows] == [1, 1, 1]
    assert len({row[2] for row in rows}) == 3
