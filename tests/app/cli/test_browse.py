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
    treevault.open("checkpoints").close()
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
