def test_diff_gives_a_line_for_each_change_and_a_summary(cli, filled):
    lines = [" ".join(line) for line in cli("diff", "gpt2@10", "gpt2@20").words]
    assert lines[1:] == [
        "changed ['model']['w'] float32[100, 200] 10 100%",
        "changed ['model']['head'] float32[100, 200] 10 100%",
        "changed ['loss'] 3.0 → 1.0 2 66.7%",
        "gpt2@10 → gpt2@20: 3 changed, 1 unchanged",
    ]
    assert cli("diff", "gpt2", "gpt2").out == "gpt2@30 → gpt2@30: no differences, 4 unchanged\n"
    [change] = cli("diff", "gpt2@10", "gpt2", "--path", "['loss']", "--json").json["changes"]
    assert change["max_abs"] == {"$float": "nan"}


def test_diff_ranks_layers(cli, filled):
    [_, layer, _] = cli("diff", "gpt2@10", "gpt2@20", "--layers").words
    assert layer == ["model", "2", "of", "3", "100%"]


def test_stats_gives_figures_and_a_histogram(cli, filled):
    line = cli("stats", "gpt2", "--path", "['model']['b']").words[1]
    assert line == ["['model']['b']", "float64[4]", "0", "3", "1.5", "1.118", *"████"]
    assert [leaf["nan"] for leaf in cli("stats", "gpt2", "--json").json] == [0, 0, 0, 1]


def test_nonfinite_names_the_step(cli, filled):
    assert "first appears in gpt2@30, after step 20" in cli("nonfinite", "gpt2").out
    filled.save("fine", {"best": float("inf")})
    assert cli("nonfinite", "fine", "--json").json is None
    assert cli("nonfinite", "fine", "--strict", "--json").json["step"] == 0
    filled.save("lost", 0, step=17, metrics={"loss": float("nan")})
    assert cli("nonfinite", "lost").out.splitlines() == [
        "NaN or Inf is already in lost@17, the oldest checkpoint that the run has",
        "The metric loss is NaN",
    ]


def test_average_saves_the_mean_with_its_labels(cli, filled):
    labels = ["--to", "soup", "--step", 5, "--tag", "a", "--tag", "b", "--metric", "loss=0.5"]
    saved = cli("average", "gpt2@10", "gpt2@20", *labels, "--json").json
    assert (saved["ref"], saved["tags"], saved["metrics"]) == ("soup@5", ["a", "b"], {"loss": 0.5})
    assert (filled.load("soup")["model"]["w"] == 15).all()
    assert cli("average", "gpt2", *labels, "--overwrite").code == 4
    assert "Saved soup@5" in cli("average", "gpt2", *labels, "--overwrite", "--force").out
