def steps(vault):
    return [checkpoint.step for checkpoint in vault.checkpoints("gpt2")]


def test_a_tag_moves_and_goes(cli, filled):
    assert cli("tag", "gpt2@20", "warm").out == "gpt2@warm is gpt2@20\n"
    assert cli("untag", "gpt2", "warm").code == 0
    assert not any(checkpoint.tags for checkpoint in filled.checkpoints("gpt2"))


def test_rm_deletes_all_that_it_is_given_or_nothing(cli, filled):
    assert cli("rm", "gpt2").code == 2
    assert cli("rm", "gpt2@20", "gpt2@99").code == 3
    assert cli("rm", "gpt2@20", "gpt2@10").code == 4
    assert steps(filled) == [10, 20, 30]
    assert len(cli("rm", "gpt2@latest", "gpt2@latest", "gpt2@10", "--force", "--json").json) == 2
    assert steps(filled) == [20]


def test_retention_keeps_the_rules_that_are_not_given(cli, filled):
    assert cli("retention", "gpt2").out == "gpt2 keeps everything\n"
    assert "Would delete gpt2@20" in cli("retention", "gpt2", "--keep-last", 1, "--dry-run").out
    assert cli("retention", "gpt2", "--keep-best", 1, "--metric", "loss").code == 0
    assert cli("retention", "gpt2", "--keep-last", 1).out == (
        "gpt2 keeps the last 1, the 1 with the lowest loss\n"
    )
    assert steps(filled) == [10, 20, 30]
    changed = cli("retention", "gpt2", "--clear", "--keep-last", 1, "--json").json
    assert changed["retention"]["keep_best"] is None
    assert [checkpoint["step"] for checkpoint in changed["removed"]] == [20]
    assert steps(filled) == [10, 30]
