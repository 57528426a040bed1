import numpy as np
import safetensors.numpy


def test_watch_prints_a_line_for_each_checkpoint(cli, filled):
    lines = cli("watch", "gpt2", "--after", 10, "--timeout", 0).words
    assert [words[0] for words in lines] == ["gpt2@20", "gpt2@30"] and "loss=1" in lines[0]
    assert cli("watch", "gpt2@warm", "--after", 0, "--timeout", 0, "--json").json["step"] == 10
    assert cli("watch", "gpt2@10").code == 2


def test_follow_keeps_a_folder_and_prints_each_steps_own(cli, local, tmp_path):
    local.save("policy", {"w": np.arange(3)}, step=7)
    live = tmp_path / "live"
    done = cli(
        "follow", "policy", live, "--timeout", 0, "--json", "--vault", tmp_path / "local"
    ).json
    assert (done["step"], done["folder"]) == (7, str(live.resolve()))
    assert safetensors.numpy.load_file(live / "model.safetensors")["w"].tolist() == [0, 1, 2]
