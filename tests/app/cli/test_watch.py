def test_watch_prints_a_line_for_each_checkpoint(cli, filled):
    lines = cli("watch", "gpt2", "--after", 10, "--timeout", 0).words
    assert [words[0] for words in lines] == ["gpt2@20", "gpt2@30"] and "loss=1" in lines[0]
    assert cli("watch", "gpt2@warm", "--after", 0, "--timeout", 0, "--json").json["step"] == 10
    assert cli("watch", "gpt2@10").code == 2
