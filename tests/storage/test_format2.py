"""A repository that format 2 wrote, which every later release has to open whole."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import treevault

FIXTURE = Path(__file__).with_name("format2")


def tree(step):
    weights = np.arange(20_000, dtype="float32")
    weights[: 10 * step] = -step
    return {"w": weights, "opt": (np.full(3, step), {7: None}), "name": "é"}


def write(folder):
    """Make the fixture: compressed chunks, patches, a rewritten pack, a file, labels and a fork."""
    with treevault.open(folder, compress=True) as vault:
        noise = np.random.default_rng(0).random(2000)
        vault.save("gone", {"noise": noise, "small": tree(1)["opt"]})
        vault.set_retention("run", keep_last=5, keep_best=1, metric="loss")
        for step in (1, 2, 3):
            vault.save("run", tree(step), step=step, metrics={"loss": abs(step - 2)})
        vault.add_files("run@3", {"config.json": b"{}"})
        vault.tag("run@1", "prod")
        vault.fork("run@2", "fork")
        vault.delete_run("gone")
        vault.gc()


@pytest.mark.parametrize("recovered", [False, True])
def test_it_opens_with_all_its_values(tmp_path, recovered):
    copy = shutil.copytree(FIXTURE, tmp_path / "copy")
    if recovered:
        (copy / "catalog.sqlite").unlink()
        treevault.recover(copy)
    with treevault.open(copy) as vault:
        for ref, step in {"run": 3, "run@best": 2, "run@prod": 1, "fork": 2}.items():
            np.testing.assert_equal(vault.load(ref), tree(step))
        assert [run.name for run in vault.runs()] == ["fork", "run"]
        assert dict(vault.files("run")) == {"config.json": b"{}"}
        assert vault.checkpoints("fork")[0].parent == "run@2"
        assert vault.retention("run").keep_last == 5
        assert vault.history("gone")[-1].kind == "deleted"
        assert vault.save("run", tree(4)).step == 4
        assert vault.verify().ok
