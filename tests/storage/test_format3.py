"""A repository that format 3 wrote, which every later release has to open whole."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import treevault
from tests.storage import test_format2
from tests.storage.test_format2 import check_values, files_in, tree

FIXTURE = Path(__file__).with_name("format3")


def write(folder):
    """Make the fixture: that of format 2 in a snapshot, and entries that thin, rename and label."""
    test_format2.write(folder)
    with treevault.open(folder) as vault:
        vault.set_retention("old", thin={"opt": 1})
        for step in (5, 6):
            vault.save("old", tree(step), step=step, meta={"lr": 0.1}, parent="run@3")
        vault.rename("old", "new")
    shutil.rmtree(folder / "treevault.tmp")


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "copy")


def check(vault):
    check_values(vault)
    thinned, whole = vault.checkpoints("new")[:2]
    assert (thinned.thinned, whole.meta, whole.parent) == (("['opt']",), {"lr": 0.1}, "run@3")
    np.testing.assert_equal(vault.load(thinned), {"w": tree(5)["w"], "name": "é"})
    np.testing.assert_equal(vault.load(whole), tree(6))


def test_it_opens_with_all_its_values(copy):
    assert [*copy.glob("log/*/*.snapshot")] and len([*copy.glob("log/*/*.entry")]) > 3
    before = files_in(copy)
    with treevault.open(copy) as vault:
        check(vault)
    assert before.items() <= files_in(copy).items()  # `verify` adds an entry for its checks.


@pytest.mark.parametrize("recovered", [False, True])
def test_it_takes_new_saves_that_reuse_its_bytes(copy, recovered):
    if recovered:
        (copy / "treevault.json").unlink()
        assert treevault.recover(copy).checkpoints == 6
    with treevault.open(copy) as vault:
        assert vault.save("run", tree(3)).new_bytes == 0
        vault.gc()
        check(vault)
