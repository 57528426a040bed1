import shlex
from pathlib import Path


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


def test_a_tag_moves_only_from_where_it_is_expected(cli, filled):
    assert [cli("tag", "gpt2@20", "warm", "--expect", at).code for at in (30, "none", "x", 10)] == [
        4,
        4,
        2,
        0,
    ]
    assert cli("tag", "gpt2@30", "new", "--expect", "none", "--json").json["tags"] == ["new"]


def test_labels_are_merged_and_dropped(cli, filled):
    given = [
        "--metric",
        "mmlu=0.31",
        "--meta",
        "note=a=b",
        "--meta",
        "lr=1e-3",
        "--drop-meta",
        "git",
    ]
    assert (
        cli("label", "gpt2@10", *given).out
        == "Labelled gpt2@10: loss=3, mmlu=0.31, note=a=b, lr=0.001\n"
    )
    labelled = cli("label", "gpt2@10", "--drop-metric", "loss", "--json").json
    assert (labelled["metrics"], labelled["meta"]) == ({"mmlu": 0.31}, {"note": "a=b", "lr": 0.001})
    assert cli("label", "gpt2@10").code == cli("label", "gpt2@10", "--meta", "note").code == 2


def test_files_and_folders_are_added(cli, filled):
    Path("more/sub").mkdir(parents=True)
    for name in ("a.txt", "more/a.txt", "more/sub/b.txt"):
        Path(name).write_text(name)
    assert "would both be called 'a.txt'" in cli("add-files", "gpt2", "a.txt", "more").err
    assert cli("add-files", "gpt2", "more").out == "Added 2 files to gpt2@30\n"
    assert cli("add-files", "gpt2", "a.txt").code == 4
    assert cli("add-files", "gpt2", "a.txt", "--overwrite").code == 0
    assert dict(filled.files("gpt2")) == {"a.txt": b"a.txt", "sub/b.txt": b"more/sub/b.txt"}


def test_a_run_is_forked_and_renamed(cli, filled):
    assert cli("fork", "gpt2@warm", "lr2").out == "Forked lr2@10 from gpt2@10\n"
    assert cli("rename", "gpt2", "lr2").code == 4
    assert cli("rename", "gpt2", "base", "--json").json == {"run": "base", "from": "gpt2"}
    assert filled.checkpoints("lr2")[0].parent == "base@10"


def test_each_deletion_says_how_to_undo_it_and_that_works(cli, filled):
    assert cli("trash").out == "The trash has nothing\n"
    assert cli("delete-run", "gpt2").code == 4
    for words, left in [
        ("rm gpt2@20", [10, 30]),
        ("rm gpt2@20 gpt2@30", [10]),
        ("rollback gpt2@20", [10, 20]),
        ("delete-run gpt2 --force", []),
    ]:
        *_, undo, free = cli(*words.split()).words
        assert steps(filled) == left and free[-2:] == ["treevault", "gc"]
        assert cli("trash", "gpt2").words[1][0] == cli("trash", "--json").json[0]["run"] == "gpt2"
        assert cli(*undo[undo.index("treevault") + 1 :]).out.startswith("Restored gpt2@")
        assert steps(filled) == [10, 20, 30]
    assert filled.checkpoints("gpt2")[0].tags == ("warm",)


def test_the_way_back_names_the_vault_that_the_deletion_did(cli, filled):
    cli("copy", "checkpoints", "other one")
    cli("rm", "gpt2@20")
    for words in (
        ("rm", "gpt2@20", "--vault", "other one"),
        ("--vault", "other one", "rm", "gpt2@20"),
    ):
        undo, free = (
            shlex.split(line.partition("treevault")[2]) for line in cli(*words).out.splitlines()[1:]
        )
        assert cli(*undo).out == "Restored gpt2@20\n" and cli(*free).code == 0
    assert steps(filled) == [10, 30] and filled.trash()


def test_a_run_is_thinned_and_a_subtree_is_forked(cli, local, tmp_path):
    for step in range(3):
        local.save("r", {"model": step, "opt": -step})
    place = "--vault", tmp_path / "local"
    assert cli("retention", "r", "--thin", "opt", *place).code == 2
    said = cli("retention", "r", "--thin", "opt=2", *place).out
    assert said.startswith(
        "r keeps everything, but opt only in the last 2\nr@0 was thinned of opt\n"
    )
    assert cli("fork", "r@1", "part", "--path", "opt", *place).code == 0
    assert (local.load("r@0"), local.load("part")) == ({"model": 0}, -1)
    cli("delete-run", "r", *place), cli("undelete", "r", "--name", "back", *place)
    assert len(local.checkpoints("back")) == 3
