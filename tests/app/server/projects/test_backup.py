"""The backup and the restore that docs/deployment.md describes."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.app.server.probes import MiB, noise, problem
from tests.app.server.services import ADMIN, Administered
from tests.servers import Server
from treevault_app.cli import main


def copy_files(source, destination):
    """Make `destination` hold what `source` does, as `rsync --delete` or an S3 tool would."""
    if isinstance(source, Path):
        shutil.rmtree(destination, ignore_errors=True)
        return shutil.copytree(source, destination)
    from obstore.store import S3Store

    old, new = (
        S3Store.from_url(url, client_options={"allow_http": True}) for url in (source, destination)
    )
    for found in new.list().collect():
        new.delete(found["path"])
    for found in old.list().collect():
        new.put(found["path"], old.get(found["path"]).bytes())


def below(data, name):
    return data / name if isinstance(data, Path) else f"{data}/{name}"


def recover_and_verify(*locations):
    for location in locations:
        for command in "recover", "verify":
            assert main([command, "--vault", str(location)]) == 0


def fill(service):
    tokens = {}
    for seed, project in enumerate(
        ["", service.project("1GB", "vision"), service.project(name="nlp")]
    ):
        tokens[project] = service.token(project, "write", "ci")
        with service.open(project, tokens[project]) as vault:
            vault.save("run", noise(MiB, seed), tags=["prod"])
    return tokens


def test_the_whole_service_comes_back_from_its_files_alone(place):
    backup = type(place["data"])(f"{place['data']}-backup")
    with Server(**place) as server:
        tokens = fill(service := Administered(server))
        revoked = service.token("vision", "admin", "gone")
        service.http.delete("/p/vision/v1/tokens/gone").raise_for_status()
        before = [service.http.get(path).json() for path in ("/v1/projects", "/v1/tokens?all=1")]
    copy_files(place["data"], backup)
    restored = place | {"data": backup}
    with Server(**restored) as server:
        service = Administered(server)
        assert [service.http.get(p).json() for p in ("/v1/projects", "/v1/tokens?all=1")] == before
        problem(service.get("vision", revoked), 401, "unauthorized")
        for seed, (project, token) in enumerate(tokens.items()):
            with service.open(project, token) as vault:
                assert np.array_equal(vault.load("run@prod"), noise(MiB, seed))
                assert {event.actor for event in vault.history("run")} == {"ci"}
                assert vault.save("run", 1).step == 1


@pytest.mark.slow
def test_one_project_is_restored_while_the_others_keep_their_later_work(place):
    vision = below(place["data"], "projects/vision")
    backup = type(place["data"])(f"{place['data']}-vision")
    with Server(**place) as server:
        tokens = fill(service := Administered(server))
        server.stop()
        copy_files(vision, backup)
        server.start()
        with service.open("vision") as vault, service.open("nlp") as nlp:
            vault.delete_run("run", force=True)
            vault.gc()
            nlp.save("run", "later")
        server.stop()
        copy_files(backup, vision)
        recover_and_verify(vision)
        server.start()
        with service.open("vision", tokens["vision"]) as vault, service.open("nlp") as nlp:
            assert np.array_equal(vault.load("run@prod"), noise(MiB, 1))
            assert nlp.load("run") == "later"


@pytest.mark.slow
def test_a_project_that_lost_its_marker_is_recovered_with_the_root(tmp_path):
    place = {"data": tmp_path / "data"}
    with Server(**place, token=ADMIN) as server:
        tokens = fill(service := Administered(server))
        server.stop()
        (place["data"] / "projects" / "vision" / "treevault.json").unlink()
        recover_and_verify(place["data"])
        server.start()
        for seed, (project, token) in enumerate(tokens.items()):
            with service.open(project, token) as vault:
                assert np.array_equal(vault.load("run@prod"), noise(MiB, seed))


def test_a_project_that_lost_its_files_is_an_error_and_spoils_no_other(tmp_path):
    with Server(tmp_path / "data", token=ADMIN) as server:
        fill(service := Administered(server))
        server.stop()
        shutil.rmtree(tmp_path / "data" / "projects" / "nlp")
        server.start()
        assert (
            str(tmp_path) in problem(service.get("nlp", ADMIN), 500, "repository_error")["detail"]
        )
        assert str(tmp_path) not in service.get("nlp", f"tv.nlp.ci.{'0' * 48}").text
        items = service.http.get("/v1/projects").json()["items"]
        assert [(p["name"], p["stored_bytes"] is None) for p in items] == [
            ("nlp", True),
            ("vision", False),
        ]
        assert len(service.http.get("/v1/tokens?all=true").json()["items"]) == 2
        assert 'treevault_stored_bytes{project="vision"}' in service.http.get("/metrics").text
        assert service.http.delete("/v1/projects/nlp?force=true").status_code == 204
