from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

import treevault
from tests.damage import flip_a_bit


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


def test_a_folder_of_steps_is_imported_and_a_model_exported(cli, caplog):
    for step in (5, 10):
        (folder := Path(f"job/checkpoint-{step}")).mkdir(parents=True)
        save_file({"w": np.full(2, step)}, folder / "model.safetensors")
        (folder / "trainer_state.json").write_text(f'{{"global_step": {step}}}')
        (folder / "mine.pkl").touch()
    assert [line[:2] for line in cli("import", "job", "a").words] == [
        ["Saved", "a@5:"],
        ["Saved", "a@10:"],
    ]
    assert "'mine.pkl' (a pickle)" in caplog.text
    assert cli("import", "job", "a").out.startswith("Nothing is new: a@10")
    assert "holds no model" in cli("import", "job", "a", "--no-steps").err
    assert (
        cli("export", "a", "out", "--json").json["nbytes"]
        == Path("out/model.safetensors").stat().st_size
    )
    assert cli("export", "a@5", "out").code == 4
    assert cli("export", "a@5", "out", "--optimizer", "--overwrite").code == 0
    assert (
        load_file("out/model.safetensors")["w"][0] == 5 and Path("out/trainer_state.json").exists()
    )


def test_a_mirror_follows_a_deletion_and_mends_damage(cli, filled, tmp_path):
    assert cli("copy", "checkpoints", "backup").code == 0
    filled.delete("gpt2@30")
    assert cli("copy", "checkpoints", "backup", "--mirror").code == 0
    assert [found["step"] for found in cli("ls", "gpt2", "--vault", "backup", "--json").json] == [
        10,
        20,
    ]
    flip_a_bit(filled, tmp_path / "checkpoints", "gpt2@20", "['model']['w']")
    failed = cli("copy", "checkpoints", "second")
    assert failed.code == 5 and "gpt2@20" in failed.err and "\\n" not in failed.err
    repaired = cli("verify", "--repair-from", "backup")
    assert (repaired.code, repaired.out.splitlines()[0]) == (0, "Repaired gpt2@20")
