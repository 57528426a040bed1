"""`save_async`."""

import subprocess
import sys
import threading

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import treevault
from tests.corpus.compare import differences
from treevault.transfer.writer import Writer


def state(value):
    return {
        "big": torch.full((1500, 1000), value),
        "turned": np.full((300, 200), value).T,
        "small": np.full(2, value),
        "log": [value],
    }


@pytest.fixture
def gate(local, monkeypatch):
    """Holds every save before it stores its first byte."""
    opened, array = threading.Event(), Writer.array
    monkeypatch.setattr(Writer, "array", lambda *args: opened.wait() and array(*args))
    yield opened
    opened.set()


def test_later_changes_never_reach_the_checkpoint(local, gate):
    tree, meta = state(1.0), {"seen": [1]}
    pending = local.save_async("run", tree, meta=meta)
    for name in ("big", "turned", "small"):
        tree[name] += 1
    tree["log"].append(2), meta["seen"].append(2)
    assert not pending.done()
    gate.set()
    assert differences(state(1.0), local.load("run")) == []
    assert pending.result().meta == {"seen": [1]}


def test_saves_commit_in_order_through_the_same_buffers(vault):
    for value in range(4):
        vault.save_async("run", state(float(value)))
    vault.save("run", state(4.0))
    for step in range(5):
        assert differences(state(float(step)), vault.load(f"run@{step}")) == []


def test_a_jax_array_that_was_loaded_is_not_touched_by_the_next_save(local):
    local.save_async("run", jnp.ones(100_000))
    loaded = local.load("run")
    local.save_async("run", jnp.zeros(100_000)).result()
    assert loaded.all()


def test_a_failure_is_raised_once_by_whoever_comes_first(local):
    local.save("run", 1, step=0)
    for notice in (lambda: local.save("other", 1), lambda: local.save_async("other", 1)):
        local.save_async("run", 2, step=0)
        with pytest.raises(treevault.Conflict):
            notice()
    assert isinstance(local.save_async("run", 2, step=0).exception(), treevault.Conflict)
    assert local.save("other", 1).step == 0
    local.save_async("run", 2, step=0)
    with pytest.raises(treevault.Conflict):
        local.close()


def test_a_tree_that_cannot_be_saved_is_refused_at_once(local):
    with pytest.raises(treevault.Unsupported):
        local.save_async("run", object())


EXITING = """
import atexit, multiprocessing, sys
atexit.register(lambda: (print("other handlers ran"), sys.stderr.flush(), print("to their end")))
import numpy, treevault

def job():
    treevault.open(sys.argv[1]).save_async("run", numpy.arange(8e6) + int(sys.argv[2]), step=0)

if sys.argv[3:]:
    child = multiprocessing.get_context("fork").Process(target=job)
    child.start(), child.join()
    sys.exit(child.exitcode)
job()
"""


@pytest.mark.parametrize("how", [[], pytest.param(["forked"], marks=pytest.mark.slow)])
def test_the_interpreter_finishes_a_save_and_reports_its_failure(local, tmp_path, how):
    def run(value):
        command = [sys.executable, "-c", EXITING, tmp_path / "local", value, *how]
        return subprocess.run(command, capture_output=True, text=True)

    assert run("1").returncode == 0
    assert local.load("run")[-1] == 8e6
    failed = run("2")
    assert failed.returncode == (1 if how else 120) and "Conflict" in failed.stderr
    assert failed.stdout == "other handlers ran\nto their end\n"
