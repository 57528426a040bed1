def test_a_folders_hidden_files_are_left_out_and_named(local, tmp_path, caplog):
    folder = tmp_path / "clone"
    for name in (".git/config", ".env", ".gitattributes", "sub/.DS_Store", "sub/config.json"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    local.save("r", 1, files=folder)
    assert list(local.files("r")) == [".gitattributes", "sub/config.json"]
    assert ".env, .git, sub/.DS_Store" in caplog.text

    local.add_files("r", {".env": folder / ".env"})
    assert local.files("r")[".env"] == b".env"
