import numpy as np

import treevault


def test_ls_lists_runs_and_checkpoints(cli, filled):
    assert cli("ls").words[1][:5] == ["gpt2", "3", "30", "240.1", "kB"]
    lines = cli("ls", "gpt2").words
    assert [(*line[:2], line[-1]) for line in lines] == [
        ("ref", "loss", "tags"),
        ("gpt2@10", "3", "warm"),
        ("gpt2@20", "1", "UTC"),
        ("gpt2@30", "NaN", "latest"),
    ]
    assert cli("ls", "gpt2", "--json").json[2]["metrics"] == {"loss": {"$float": "nan"}}


def test_an_empty_vault_says_how_to_begin(cli):
    treevault.open("checkpoints").store.create()
    assert "treevault import" in cli("ls").out
    assert cli("ls", "--json").json == []


def test_show_draws_the_tree_with_dtypes_shapes_and_sizes(cli, filled):
    facts, tree = cli("show", "gpt2@warm").out.split("\n\n")
    assert facts.startswith("gpt2@10\n") and facts.split()[-2:] == ["git", "3f2a"]
    assert tree.splitlines() == [
        ".               builtins.dict, 4 leaves   80.0 kB",
        "├─ ['model']    builtins.dict, 3 leaves   80.0 kB",
        "│  ├─ ['w']     float32[100, 200]         80.0 kB",
        "│  ├─ ['head']  float32[100, 200]                  tied to ['model']['w']",
        "│  └─ ['b']     float64[4]               32 bytes",
        "└─ ['loss']     3.0",
    ]


def test_show_takes_a_depth_and_a_path(cli, filled):
    assert cli("show", "gpt2", "--depth", 1, "--json").json["tree"][1:] == [
        {"path": "['model']", "type": "builtins.dict", "leaves": 3, "nbytes": 80032},
        {"path": "['loss']", "type": "float", "value": {"$float": "nan"}},
    ]
    assert cli("show", "gpt2", "--path", '["model"]["b"]', "--json").json["tree"] == [
        {"path": "['model']['b']", "dtype": "float64", "shape": [4], "nbytes": 32}
    ]


def test_show_prints_a_slice(cli):
    with treevault.open("checkpoints") as vault:
        vault.save("run", {"model": {"fc.weight": np.arange(12).reshape(3, 4)}})
    words = "show", "run", "--path", "model.fc.weight", "--slice"
    assert cli(*words, "1:,::2").out == "int64[2, 2]\n[[ 4  6]\n [ 8 10]]\n"
    assert cli(*words, "-1", "--json").json["$array"] == [8, 9, 10, 11]


def test_show_has_the_line_of_descent_and_the_files(cli, filled):
    filled.fork("gpt2@10", "tuned")
    filled.save("chat", 1, parent="tuned@10", files={"config.json": b"{}"})
    lines = cli("show", "chat").words
    assert ["descent", "tuned@10", "←", "gpt2@10"] in lines
    assert lines[-1] == ["config.json", "2", "bytes"]
    assert cli("show", "chat", "--json").json["files"] == {"config.json": 2}


def test_find_ranks_and_filters(cli, filled):
    filled.save("other", 0, metrics={"loss": 2}, meta={"lr": 0.1})

    def refs(*words):
        return [found["ref"] for found in cli("find", *words, "--json").json]

    assert [line[:2] for line in cli("find", "g*", "--metric", "loss").words[1:]] == [
        ["gpt2@20", "1"],
        ["gpt2@10", "3"],
    ]
    assert refs("--metric", "loss", "--mode", "max", "--limit", 2) == ["gpt2@10", "other@0"]
    assert refs("--tag", "warm") + refs("--meta", "lr=0.1") == ["gpt2@10", "other@0"]
    assert cli("find", "none-*").out == "No checkpoint matches\n"


def test_history_tells_each_change_and_who_made_it(cli, filled):
    with treevault.Vault(filled.store.acting(actor="ana")) as ana:
        ana.label("gpt2@20", metrics={"mmlu": 0.5})
        ana.set_retention("gpt2", keep_last=5)
        ana.rename("gpt2", "base")
        ana.delete("base@20")
        ana.store.change_settings(lambda settings: settings.event("token_created", name="ci"))
    assert [" ".join(line[4:]) for line in cli("history", "--limit", 6).words[1:]] == [
        "tagged gpt2@10 got the tag warm",
        "ana labelled gpt2@20 mmlu = 0.5",
        "ana policy_changed gpt2 retention now keeps the last 5",
        "ana renamed base renamed from gpt2 to base",
        "ana deleted base@20 deleted, to the trash",
        "ana token_created created the token ci",
    ]
    assert len(cli("history", "--kind", "deleted", "--actor", "ana", "--json").json) == 1
    assert cli("history", "gpt2", "--json").json[0]["kind"] == "saved"
