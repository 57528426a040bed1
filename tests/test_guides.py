"""What the guides promise beyond running: a real SIGTERM, and a resume that goes on bit for bit."""

import os
import re
from pathlib import Path

import pytest
import torch

import treevault
from tests.forks import JAX, TORCH
from tests.servers import free_port

DOCS = Path(__file__).parents[1] / "docs"
SIGTERM = "__import__('signal').raise_signal(15)"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", (DOCS / page).read_text(), re.M | re.S)


def replaced(code, old, new):
    assert code.count(old) == 1
    return code.replace(old, new)


def loaded(folder, ref, **options):
    with treevault.open(folder / "checkpoints") as vault:
        return vault.load(ref, **options)


def steps(folder, run):
    with treevault.open(folder / "checkpoints") as vault:
        return [checkpoint.step for checkpoint in vault.checkpoints(run)]


@pytest.fixture
def folders(tmp_path):
    for name in "straight", "preempted":
        (tmp_path / name).mkdir()
    return tmp_path / "straight", tmp_path / "preempted"


def test_the_pytorch_loop_goes_on_bit_for_bit_after_sigterm(folders):
    code = "".join(["import torch; torch.manual_seed(0)\n", *blocks("pytorch.md", "python")[:2]])
    last = "    train_step()\n"
    preempted = replaced(code, last, f"{last}    if state['step'] == 27: {SIGTERM}\n")
    TORCH.run("-c", code, cwd=folders[0])
    TORCH.run("-c", preempted, cwd=folders[1])
    assert steps(folders[1], "job") == [10, 20, 27]
    TORCH.run("-c", code, cwd=folders[1])
    a, b = (loaded(folder, "job@40", path="['model']") for folder in folders)
    torch.testing.assert_close(a, b, rtol=0, atol=0)


@pytest.mark.slow
def test_the_linen_loop_goes_on_bit_for_bit_after_sigterm(folders):
    found = blocks("jax.md", "python")
    head, loop = "".join(found[:2]), found[4]
    preempted = replaced(loop, "vault.save(", f"    if state.step == 27: {SIGTERM}\nvault.save(")
    JAX.run("-c", head + loop, cwd=folders[0])
    JAX.run("-c", head + preempted, cwd=folders[1])
    assert steps(folders[1], "linen") == [10, 20, 27]
    JAX.run("-c", head + loop, cwd=folders[1])
    a, b = (loaded(f, "linen@40", path="[0].params", framework="torch") for f in folders)
    torch.testing.assert_close(a, b, rtol=0, atol=0)


@pytest.mark.slow
def test_the_sharded_program_stops_all_ranks_when_one_is_preempted(folders):
    def run(code, folder):
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
        first, second = (
            TORCH.start("-c", code, cwd=folder, env=os.environ | job | {"RANK": r, "LOCAL_RANK": r})
            for r in "01"
        )
        with first, second:
            assert (first.wait(120), second.wait(120)) == (0, 0)

    (code,) = blocks("pytorch.md", "py")
    code = replaced(code, "< 100", "< 20")
    step = '        state["step"] += 1\n'
    signal = f"        if (dist.get_rank(), state['step']) == (1, 7): {SIGTERM}\n"
    run(code, folders[0])
    run(replaced(code, step, step + signal), folders[1])
    run(code, folders[1])
    assert steps(folders[1], "sharded") == [7, 20]
    a, b = (loaded(folder, "sharded", path="['model']") for folder in folders)
    torch.testing.assert_close(a, b, rtol=0, atol=0)
