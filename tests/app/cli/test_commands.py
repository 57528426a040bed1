import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import pytest

import treevault
from tests.app.cli.conftest import fill
from tests.servers import Server, free_port
from treevault_app.cli.commands import application

ROOT = application()
COMMANDS = {
    f"{name} {verb}".strip(): command
    for name, entry in ROOT.commands.items()
    for verb, command in getattr(entry, "commands", {"": entry}).items()
}
COMMAND = [sys.executable, "-m", "treevault_app.cli"]


def test_help_imports_nothing_slow():
    code = (
        "import sys; from treevault_app.cli import main\n"
        f"for words in [[], *map(str.split, {[*ROOT.commands, *COMMANDS]})]:\n"
        "    assert main([*words, '--help']) == 0\n"
        "print(*sys.modules, file=sys.stderr)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    slow = {"treevault", "numpy", "fastapi", "torch", "rich.console", "pydantic"}
    assert "click" in done.stderr.split() and not slow & set(done.stderr.split())


def test_ls_imports_only_what_it_needs(filled, tmp_path):
    code = "import sys; from treevault_app.cli import main; main(['ls']); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    assert "gpt2" in modules and not {"treevault", "pydantic", "rich.console"} & set(modules)


def test_help_describes_the_arguments_and_a_group_alone_lists_its_commands(cli):
    assert "REF  run@step" in cli("show", "-h").out
    assert "revoke" in cli("token").out and "undelete" in cli().out


def test_the_docs_have_every_command_and_option_and_no_others():
    def options(command):
        names = [name for param in command.params for name in param.opts + param.secondary_opts]
        return {name for name in names if name.startswith("--")}

    page = (Path(__file__).parents[3] / "docs" / "cli.md").read_text()
    shared, *sections = re.split(r"^### ", page, flags=re.MULTILINE)
    named = {re.match("`([a-z-]+( [a-z]+)?)", text)[1]: text.split("\n## ")[0] for text in sections}
    assert sorted(named) == sorted(COMMANDS)
    assert options(ROOT) <= set(re.findall(r"--[a-z-]+", shared))
    for name, command in COMMANDS.items():
        documented = set(re.findall(r"--[a-z][a-z-]*", named[name]))
        assert options(command) - options(ROOT) <= documented <= options(command), name


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["shwo"], 2, "Did you mean 'show'?"),
        (["ls", "--jsn"], 2, "--json"),
        (["show"], 2, "Missing argument"),
        (["ls", "gtp2"], 3, "did you mean 'gpt2'?"),
        (["show", "gpt2@wram"], 3, "did you mean 'warm'?"),
        (["show", "gpt2", "--path", "['modle']"], 3, "did you mean \"['model']\"?"),
        (["show", "a/b"], 2, "cannot be a run name"),
        (["rm", "gpt2@warm"], 4, "force"),
        (["average", "gpt2", "--to", "m", "--metric", "loss"], 2, "loss=2.31"),
        (["export", "gpt2", "model.xyz"], 2, ".safetensors"),
        (["ls", "--vault", ""], 2, "empty"),
        (["recover", "--vault", "http://127.0.0.1:8700"], 2, "stop the server"),
        (["project", "ls"], 2, "TREEVAULT_URL"),
        (["token", "create", "ci", "--role", "read", "--expires", "30"], 2, "30d"),
        (["serve", "--workers", "0"], 2, "workers"),
        (["--vault", "elsewhere", "serve"], 2, "--data"),
    ],
)
def test_an_error_is_one_line_and_an_exit_code(cli, filled, arguments, code, message):
    result = cli(*arguments)
    assert (result.code, result.out, result.err.count("\n")) == (code, "", 1)
    assert result.err.startswith("treevault: ") and message in result.err


@pytest.mark.parametrize(
    "words",
    [
        *("ls", "show r", "diff r r", "stats r", "nonfinite r", "average r --to m"),
        *("export r r.npz", "import absent.npz r", "copy checkpoints other", "tag r t"),
        *("untag r t", "rm r@0", "retention r --keep-last 1", "verify", "gc", "recover"),
    ],
)
def test_a_mistyped_directory_does_not_become_a_repository(cli, tmp_path, words):
    assert cli(*words.split()).code != 0
    assert list(tmp_path.iterdir()) == []


def test_the_nearest_option_names_the_vault(cli, monkeypatch):
    for name in "abc":
        with treevault.open(name) as vault:
            vault.save(name, 0)
    monkeypatch.setenv("TREEVAULT_URL", "a")
    assert cli("ls", "--json").json[0]["name"] == "a"
    assert cli("--vault", "b", "--json", "ls").json[0]["name"] == "b"
    assert cli("--vault", "b", "ls", "--vault", "c", "--json").json[0]["name"] == "c"


def test_a_server_gives_the_same_answers_as_a_directory(cli, filled, tmp_path, monkeypatch):
    with Server(tmp_path / "served", token="secret") as server:
        assert cli("ls", "--vault", server.url).code == 6
        with treevault.open(server.url, "secret") as vault:
            fill(vault)
        monkeypatch.setenv("TREEVAULT_TOKEN", "secret")
        for words in ("diff gpt2@10 gpt2", "stats gpt2", "nonfinite gpt2", "gc"):
            assert cli(*words.split(), "--vault", server.url).words == cli(*words.split()).words
        (served,), (local,) = cli("verify", "--vault", server.url).words, cli("verify").words
        del served[4], local[4]  # How many packs a save fills depends on its threads.
        assert served == local
        assert cli("average", "gpt2@10", "gpt2@20", "--to", "m", "--vault", server.url).code == 0
        monkeypatch.setenv("TREEVAULT_SOURCE_TOKEN", os.environ.pop("TREEVAULT_TOKEN"))
        assert [c["ref"] for c in cli("copy", server.url, "copy", "m", "--json").json] == ["m@0"]


def on_a_terminal(*arguments, before=""):
    ours, theirs = pty.openpty()
    code = f"{before}\nfrom treevault_app.cli import main; main({list(map(str, arguments))})"
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""}
    command = [sys.executable, "-c", code]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
            while data := terminal.read(4096):
                shown += data
    return shown.decode()


def test_users_text_is_neither_markup_nor_an_escape(tmp_path):
    escape = "\x1b]0;title\x07"
    with treevault.open(tmp_path) as vault:
        meta = {escape: f"[red]x[/red] :smile: {escape}\n\ud800"}
        vault.save("[bold]run", {escape: escape}, meta=meta, tags=["[link=x]"])
    shown = on_a_terminal("show", "[bold]run", "--vault", tmp_path)
    assert "\x1b[1m[bold]run@0" in shown and "[link=x]" in shown
    assert r"[red]x[/red] :smile: \x1b]0;title\x07\n\ud800" in shown and "\x07" not in shown


def test_errors_hold_no_escapes_either(cli, filled):
    assert "\x1b" not in cli("show", "gpt2", "--path", "\x1b[2J").err


def test_long_work_shows_a_bar_on_a_terminal_only(cli, filled):
    at_once = "import treevault.transfer.progress; treevault.transfer.progress.DELAY_SECONDS = 0"
    assert "Reading gpt2@30" in on_a_terminal("stats", "gpt2", before=at_once)
    assert "Verifying" in on_a_terminal("verify")
    assert cli("verify").err == ""


def test_serve_serves_the_given_directory(tmp_path):
    with treevault.open(tmp_path) as vault:
        vault.save("served", np.ones(2))
    port = free_port()
    command = [*COMMAND, "serve", "--data", tmp_path, "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            assert any(b"Uvicorn running" in line for line in process.stdout)
            runs = httpx.get(f"http://127.0.0.1:{port}/v1/runs", trust_env=False, timeout=60)
            assert runs.json()["items"][0]["name"] == "served"
        finally:
            process.terminate()
