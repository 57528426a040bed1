import pytest

import treevault
from tests.servers import Server
from treevault_schemas.errors import Unauthorized


@pytest.fixture
def url(cli, tmp_path, monkeypatch):
    with Server(tmp_path / "served", token="secret") as server:
        monkeypatch.setenv("TREEVAULT_URL", server.url)
        monkeypatch.setenv("TREEVAULT_TOKEN", "secret")
        yield server.url


def test_a_project_from_its_creation_to_its_removal(cli, url):
    assert cli("project", "create", "vision", "--quota", "2TB").code == 0
    assert cli("project", "create", "vision").code == 4
    assert cli("project", "set", "visoin", "--quota", "1TB").code == 3
    assert "2TB" in cli("project", "set", "vision", "--quota", "1,5TB").err
    assert cli("project", "ls").words[1][2:] == ["kB", "2.0", "TB", "0%"]  # Its log.
    assert cli("--json", "project", "set", "vision", "--quota", "none").json["quota"] is None
    create = "token create ci --project vision --role save --expires 30d"
    [[token]] = cli(*create.split()).words
    [[rotated]] = cli("token", "rotate", "ci", "--overlap", "1h").words
    assert rotated != token and rotated.startswith("tv.vision.ci.")
    with treevault.open(f"{url}/p/vision", token=token) as vault:
        vault.save("run", 1)
        [listed] = cli("token", "ls", "--json").json
        assert listed["project"] == "vision" and listed["expires"] and listed["last_used"]
        assert cli("token", "revoke", "ci").out == "Revoked ci of vision\n"
        with pytest.raises(Unauthorized, match="revoked"):
            vault.runs()
    assert cli("token", "revoke", "nobody").code == 3
    assert cli("project", "rm", "vision").code == 4
    assert cli("project", "rm", "vision", "--force").code == 0
    assert cli("project", "ls", "--json").json == []


def test_history_says_who_promoted_and_deleted_and_who_changed_tokens(cli, url):
    cli("project", "create", "vision", "--quota", "1GB")
    token = cli("token", "create", "ana", "--project", "vision", "--role", "write").out
    with treevault.open(f"{url}/p/vision", token=token) as vault:
        vault.save("run", 1)
        vault.tag("run@0", "prod")
        vault.delete_run("run", force=True)
    cli("token", "revoke", "ana")

    def has(lines, *words):
        return any(all(word in line for word in words) for line in lines.splitlines())

    of_run, of_project = (
        cli("history", *run, "--vault", f"{url}/p/vision") for run in (["run"], [])
    )
    print(of_run.out, of_project.out)
    assert has(of_run.out, "ana", "tagged", "prod", "UTC") and has(of_run.out, "ana", "deleted")
    assert has(of_project.out, "TREEVAULT_TOKEN", "revoked", "ana")
    assert has(of_project.out, "TREEVAULT_TOKEN", "quota")
    assert has(cli("history").out, "TREEVAULT_TOKEN", "created", "vision")


def test_tokens_of_one_name_are_told_apart_by_their_project(cli, url, monkeypatch):
    def projects(*options):
        return [token["project"] for token in cli("token", "ls", "--json", *options).json]

    tokens = {}
    for project in "", "a", "b":
        assert not project or cli("project", "create", project).code == 0
        tokens[project] = cli("token", "create", "ci", "--role", "admin", "--project", project).out
    refused = cli("token", "revoke", "ci")
    assert refused.code == 2 and "--project '' or --project 'a' or --project 'b'" in refused.err
    assert projects() == ["", "a", "b"]
    assert projects("--vault", f"{url}/p/a/") == ["a"]
    assert projects("--vault", f"{url}/p/a,{url}/p/a", "--project", "b") == ["b"]
    monkeypatch.setenv("TREEVAULT_TOKEN", tokens[""])
    assert projects() == [""]
    monkeypatch.setenv("TREEVAULT_TOKEN", tokens["a"])
    assert "/p/a" in cli("token", "ls").err
    assert cli("token", "revoke", "ci", "--project", "b").code == 6
    assert cli("token", "revoke", "ci", "--vault", f"{url}/p/a").code == 0
