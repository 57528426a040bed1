"""Trainers that shard, on two real ranks. The scenes and their checks are in `sharded_ranks.py`."""

import pytest

from tests.forks import Parent
from tests.library.ranks.ranks import launch

pytestmark = pytest.mark.slow

PYTHON = Parent("accelerate", "lightning", "pytorch_lightning", "torch.distributed.fsdp")
STEPS = {
    "lightning-parallel": [6],
    "lightning-parallel-whole": [6],
    "lightning-fsdp": [6],
    "lightning-fsdp-whole": [6],
    "torchtitan": [4, 6],
    "accelerate-ddp": [1, 2, 3],
    "accelerate-fsdp2": [1, 2, 3],
}
"""The steps that each scene leaves in its last run."""


def play(folder, size, **environment):
    module = "tests.library.integrations.sharded_ranks"
    return launch(PYTHON, module, size, folder / "vault", *STEPS, **environment)


@pytest.fixture(scope="module")
def on_the_cpu(tmp_path_factory):
    return play(tmp_path_factory.mktemp("sharded"), 2)


def test_each_trainer_resumes_bit_for_bit(on_the_cpu):
    assert on_the_cpu == {scene: [steps] * 2 for scene, steps in STEPS.items()}


@pytest.mark.gpu
def test_each_trainer_resumes_bit_for_bit_on_gpus(tmp_path):
    import torch

    size = min(2, torch.cuda.device_count())
    reports = play(tmp_path, size, DEVICE="cuda")
    assert all(type(steps) is list for ranks in reports.values() for steps in ranks), reports
    assert all(len(ranks) == size for ranks in reports.values())
