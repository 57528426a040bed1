"""Gives each of the library's doctests an empty working directory and a small `vault`."""

import numpy as np
import pytest

import treevault

# Importing torchtitan may patch torch for the whole process.
collect_ignore = ["treevault/integrations/torchtitan.py"]


@pytest.fixture(autouse=True)
def example_vault(request, doctest_namespace, tmp_path, monkeypatch):
    """The vault has the run "gpt2", with the steps 100 to 400 and the metric "loss"."""
    monkeypatch.chdir(tmp_path)
    doctest_namespace.update(np=np, treevault=treevault)
    if not any("vault." in example.source for example in request.node.dtest.examples):
        yield
        return
    with treevault.open(tmp_path / "example") as vault:
        for step, loss in [(100, 3.0), (200, 2.5), (300, 2.0), (400, 2.25)]:
            weights = np.full((2, 3), step, "float32")
            tree = {"model": {"w": weights}, "opt": {"m": -weights}, "step": step}
            vault.save("gpt2", tree, step=step, metrics={"loss": loss})
        doctest_namespace["vault"] = vault
        yield
