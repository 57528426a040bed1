from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import treevault


def test_a_file_is_imported_into_a_new_vault_and_exported_again(cli):
    np.savez("in.npz", w=np.arange(6.0))
    assert cli("import", "in.npz", "demo", "--step", 3, "--tag", "t").out.startswith("Saved demo@3")
    written = cli("export", "demo@t", "out.safetensors", "--json").json
    assert (written["ref"], written["nbytes"]) == ("demo@3", Path("out.safetensors").stat().st_size)
    assert np.array_equal(load_file("out.safetensors")["w"], np.arange(6.0))


def test_export_replaces_a_file_only_when_told_to(cli, filled):
    Path("out.json").write_text("precious")
    assert cli("export", "gpt2@10", "out.json").code == 4
    assert Path("out.json").read_text() == "precious"
    assert cli("export", "gpt2@10", "out.json", "--path", "['loss']", "--overwrite").code == 0
    assert Path("out.json").read_text().strip() == "3.0"


def test_copy_takes_some_checkpoints_or_all(cli, filled):
    assert "1 checkpoint " in cli("copy", "checkpoints", "backup", "gpt2@20").out
    assert len(cli("copy", "checkpoints", "backup", "--json").json) == 3
    with treevault.open("backup") as backup:
        assert backup.load("gpt2@warm")["loss"] == 3
