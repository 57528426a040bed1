import json
import os
from typing import NamedTuple

import numpy as np
import pytest

import treevault
from treevault_app.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)

    @property
    def words(self):
        """Of each line."""
        assert self.code == 0, self.err
        return [line.split() for line in self.out.splitlines()]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty directory."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith("TREEVAULT_") or name == "FORCE_COLOR":
            monkeypatch.delenv(name)
    return lambda *arguments: Result(main(list(map(str, arguments))), *capsys.readouterr())


def fill(vault):
    for step, loss in [(10, 3.0), (20, 1.0), (30, float("nan"))]:
        weight = np.full((100, 200), step, np.float32)
        tree = {"model": {"w": weight, "head": weight, "b": np.arange(4.0)}, "loss": loss}
        vault.save("gpt2", tree, step=step, metrics={"loss": loss}, meta={"git": "3f2a"})
    vault.tag("gpt2@10", "warm")


@pytest.fixture
def filled(tmp_path):
    """The vault that commands use when they are told of no other."""
    with treevault.open(tmp_path / "checkpoints") as vault:
        fill(vault)
        yield vault
