"""Trainers that shard, on two real ranks. The scenes and their checks are in `*_ranks.py`."""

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
    "accelerate-fsdp1": [1, 2, 3],
    "accelerate-fsdp2": [1, 2, 3],
}
"""The steps that each scene leaves in its last run."""


def play(folder, size, scenes=STEPS, **environment):
    module = "tests.library.integrations.sharded_ranks"
    return launch(PYTHON, module, size, folder / "vault", *scenes, **environment)


@pytest.mark.parametrize(
    "trainer", ["lightning-parallel", "lightning-fsdp", "torchtitan", "accelerate"]
)
def test_a_sharded_training_resumes_bit_for_bit(tmp_path, trainer):
    scenes = [scene for scene in STEPS if scene.startswith(trainer)]
    assert play(tmp_path, 2, scenes) == {scene: [STEPS[scene]] * 2 for scene in scenes}
    if trainer == "accelerate":
        assert play(tmp_path, 1, ["accelerate-alone"]) == {"accelerate-alone": [True]}


def test_the_trainer_resumes_bit_for_bit_under_fsdp_and_deepspeed(tmp_path):
    scenes = ["each-node", "fsdp", "fsdp1", "fsdp-lora", "zero-1", "zero-2", "zero-3"]
    module = "tests.library.integrations.trainer_ranks"
    reports = launch(Parent("transformers.trainer"), module, 2, tmp_path / "vault", *scenes)
    assert reports == {scene: [[2, 4]] * 2 for scene in scenes}


@pytest.mark.gpu
def test_they_resume_bit_for_bit_on_gpus(tmp_path):
    import torch

    size = min(2, torch.cuda.device_count())
    reports = play(tmp_path, size, DEVICE="cuda")
    assert all(type(steps) is list for ranks in reports.values() for steps in ranks), reports
    assert all(len(ranks) == size for ranks in reports.values())
