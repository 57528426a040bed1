import threading

import numpy as np
import pytest
import safetensors.numpy

import treevault


def publish(vault, step, **options):
    weights = {name: np.zeros(100_000, np.float32) for name in ("a", "b")}
    weights["a"][0] = weights["b"][-1] = step
    vault.save("policy", weights, step=step, files={"config.json": b"{}"}, **options)


def step_in(folder):
    weights = safetensors.numpy.load((folder / "model.safetensors").read_bytes())
    assert weights["a"][0] == weights["b"][-1]
    return weights["a"][0]


def test_the_folder_follows_a_tag_and_only_the_last_two_stay(local, tmp_path):
    folders = []
    for step in range(4):
        publish(local, step, tags=["prod"])
        publish(local, step + 100)
        ((checkpoint, folder),) = local.follow_folder("policy@prod", tmp_path / "live", timeout=0)
        assert checkpoint.step == step_in(tmp_path / "live") == step_in(folder) == step
        folders.append(folder)
    assert sorted(folder.parent.iterdir()) == folders[2:]
    assert (tmp_path / "live" / "config.json").read_bytes() == b"{}"


def test_a_reader_never_finds_the_folder_absent_or_mixed(local, tmp_path):
    following, done, seen = local.follow_folder("policy", tmp_path / "live"), threading.Event(), []

    def read():
        while not done.is_set():
            seen.append(step_in(tmp_path / "live"))

    publish(local, 0), next(following)
    (reader := threading.Thread(target=read)).start()
    try:
        for step in range(1, 8):
            publish(local, step), next(following)
            count = len(seen)
            while len(seen) <= count + 1:
                assert reader.is_alive()
    finally:
        done.set(), reader.join()
    assert seen == sorted(seen) and set(range(1, 8)) <= set(seen)


def test_files_that_are_added_to_the_step_reach_the_folder(local, tmp_path):
    following = local.follow_folder("policy", tmp_path / "live", timeout=0)
    publish(local, 0), next(following)
    local.add_files("policy", {"tokenizer.json": b"{}"})
    assert len(list(following)) == 1 and (tmp_path / "live" / "tokenizer.json").exists()


def test_a_folder_with_other_files_is_left_alone(local, tmp_path):
    publish(local, 0)
    (notes := tmp_path / "mine" / "notes").parent.mkdir(), notes.touch()
    with pytest.raises(treevault.Conflict, match="did not make it"):
        list(local.follow_folder("policy", notes.parent, timeout=0))
    assert notes.exists()
    notes.unlink()
    assert len(list(local.follow_folder("policy", notes.parent, timeout=0))) == 1
