"""`copy` and `verify` of a service's root, on its files and through its server."""

from contextlib import closing

import numpy as np
import pytest

import treevault
from tests import damage
from tests.app.server.probes import MiB, noise
from tests.app.server.services import ADMIN, READER, Administered
from tests.servers import Server
from treevault_schemas.errors import Conflict, Forbidden

SEEDS = {"": 0, "speech": 1, "vision": 2}


@pytest.fixture
def service(tmp_path):
    with Server(tmp_path / "data", token=ADMIN, read_token=READER) as server:
        service = Administered(server)
        with closing(service.http):
            for project, seed in SEEDS.items():
                with service.open(project and service.project(name=project)) as vault:
                    vault.save("run", {"w": noise(MiB, seed)})
            yield service


def gauge(service, name, project):
    lines = service.get("", READER, "/metrics").text.splitlines()
    [line] = [line for line in lines if line.startswith(f'treevault_{name}{{project="{project}"}}')]
    return float(line.split()[-1])


def test_a_service_goes_to_a_backup_and_from_there_to_a_new_server(service, tmp_path):
    with service.open("") as root, treevault.open(tmp_path / "backup") as backup:
        assert len(root.copy(backup)) == len(root.copy(backup, mirror=True)) == 3
        with Server(tmp_path / "new") as new, treevault.open(new.url) as restored:
            backup.copy(restored)
            for project, seed in SEEDS.items():
                with treevault.open(new.url + (project and f"/p/{project}")) as vault:
                    assert np.array_equal(vault.load("run")["w"], noise(MiB, seed))


def test_a_conflict_in_one_project_stops_no_other(service, tmp_path):
    with service.open("") as root, treevault.open(tmp_path / "backup") as backup:
        root.copy(backup)
        with treevault.open(tmp_path / "backup/projects/speech") as speech:
            speech.save("run", "its own")
        for project in "speech", "vision":
            with service.open(project) as vault:
                vault.save("run", project)
        with pytest.raises(Conflict, match="the project 'speech'"):
            root.copy(backup)
    with treevault.open(tmp_path / "backup/projects/vision") as vision:
        assert vision.load("run") == "vision"


def test_projects_are_never_left_out_silently(service, tmp_path):
    with service.open("", READER) as root, treevault.open(tmp_path / "backup") as backup:
        with pytest.raises(Forbidden, match="only the root was copied"):
            root.copy(backup)
        assert len(backup.checkpoints("run")) == len(root.copy(backup, projects=False)) == 1
        assert not (tmp_path / "backup/projects").exists()
    with service.open("", service.token("", "write")) as root, pytest.warns(match="left out"):
        assert root.verify().checkpoints == 1
    with service.open("") as root, service.open(service.project()) as project:
        with pytest.warns(UserWarning, match="only the root"):
            assert len(root.copy(project)) == 1
        assert project.verify().checkpoints == 1


def test_damage_in_a_project_is_found_measured_and_repaired(service, tmp_path):
    assert gauge(service, "last_verify_timestamp_seconds", "vision") == 0
    with (
        service.open("") as root,
        service.open("vision") as vision,
        treevault.open(tmp_path / "data") as files,
        treevault.open(tmp_path / "backup") as backup,
    ):
        saved = vision.history()[-1].time.timestamp()
        assert gauge(service, "last_save_timestamp_seconds", "vision") == pytest.approx(
            saved, abs=1
        )
        root.copy(backup)
        damage.flip_a_bit(vision, tmp_path / "data/projects/vision", "run", "['w']", -1)
        for found in root.verify(), files.verify():
            assert (found.checkpoints, [d.ref for d in found.damage]) == (3, ["vision/run@0"])
        assert service.http.post("/v1/verify").json()["damage"][0]["ref"] == "vision/run@0"
        assert [gauge(service, "verify_damage", project) for project in SEEDS] == [0, 0, 1]
        assert gauge(service, "last_verify_timestamp_seconds", "vision") >= saved
        assert root.verify(repair_from=backup).repaired == ("vision/run@0",)
        assert gauge(service, "verify_damage", "vision") == 0
