import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import safetensors.numpy
from prometheus_client.parser import text_string_to_metric_families

from tests.app.server.probes import MiB, begin, eventually, noise, problem, reply_on
from tests.app.server.services import ADMIN, READER, Administered
from tests.servers import Server
from treevault_app.server.projects import pool
from treevault_app.server.projects.service import FRESH_SECONDS
from treevault_schemas.errors import ProjectNotFound, StorageFull, TreevaultError
from treevault_schemas.runs.checkpoints import Commit
from treevault_storage.repository import Repository


def gauges(reply):
    return {
        (sample.name, sample.labels.get("project")): sample.value
        for family in text_string_to_metric_families(reply.raise_for_status().text)
        for sample in family.samples
    }


def test_projects_share_no_runs_bytes_or_types(service, other):
    first, second, array = service.project(), service.project(), noise(MiB, 1)
    service.http.put(f"/p/{first}/v1/types/a.State", json={"kind": "mapping"}).raise_for_status()
    with other.open(first) as vault:
        assert vault.save("only-here", array).new_bytes >= MiB
        assert vault.save("only-here", array).new_bytes == 0
    for project in second, "":
        with service.open(project) as vault:
            assert "only-here" not in [run.name for run in vault.runs()]
            assert vault.save("again", array).new_bytes >= MiB
            vault.delete_run("again")
            vault.gc()
            assert vault.verify().ok
        problem(service.get(project, ADMIN, "/v1/types/a.State"), 404, "unknown_type")
    with service.open(first) as vault:
        assert np.array_equal(vault.load("only-here"), array)


def test_a_lease_or_a_pack_of_one_project_means_nothing_in_another(service):
    first, second = service.project(), service.project()
    with service.open(first) as ours, service.open(second) as theirs:
        ours.save("run", {"w": noise(MiB, 2)})
        content = ours.inspect("run").content
        with pytest.raises(TreevaultError):
            theirs.store.upload("0" * 32).commit(Commit("run"), content)
        assert theirs.runs() == []


def test_a_stranger_cannot_tell_which_projects_exist(service):
    project, token = service.project(), service.token(service.project(), "admin")
    for given, path in (token, "/v1/runs"), ("wrong", "/v1/runs"), ("wrong", "/healthz"):
        real, absent = (service.get(name, given, path).json() for name in (project, "absent"))
        assert real | {"request_id": ""} == absent | {"request_id": ""}


def test_a_mistyped_project_is_not_taken_for_an_empty_one(service):
    with service.open("absent") as vault:
        for call in vault.runs, lambda: vault.load("run"), lambda: vault.save("run", 1):
            with pytest.raises(ProjectNotFound, match="no project 'absent'"):
                call()


@pytest.mark.parametrize(
    "change",
    [{"name": name} for name in ("", "..", "a/b", "a.2", "Vision", "resolve", "a\n", "a" * 41)]
    + [{"quota": quota} for quota in (0, -1, "2,5TB", "2 TB or so", "lots", True, 2**63)],
    ids=str,
)
def test_a_bad_project_is_refused(service, change):
    problem(service.http.post("/v1/projects", json={"name": "bad", **change}), 422, "invalid_input")


def test_one_of_several_who_create_a_project_gets_it_and_may_repeat_that(replicas):
    def create(number):
        new, key = {"name": "contested", "quota": 1000 + number}, {"idempotency-key": str(number)}
        return replicas[number % 2].http.post("/v1/projects", json=new, headers=key)

    with ThreadPoolExecutor() as pool:
        statuses = [reply.status_code for reply in pool.map(create, range(4))]
    assert sorted(statuses) == [201, 409, 409, 409]
    winner = statuses.index(201)
    assert replicas[0].get("contested", ADMIN, "/v1/project").json()["quota"] == 1000 + winner
    assert create(winner).status_code == 201


def test_a_removed_project_leaves_nothing_to_the_next_of_its_name(service, other):
    project = service.project("1GB")
    token = service.token(project, "write")
    with other.open(project, token) as vault:
        vault.save("run", noise(MiB, 3))
    problem(service.http.delete(f"/v1/projects/{project}"), 409, "conflict")
    assert service.http.delete(f"/v1/projects/{project}?force=true").status_code == 204
    problem(other.get(project, ADMIN), 404, "project_not_found")
    if isinstance(data := service.server.data, Path):
        assert not (data / "projects" / project).exists()
    service.project(name=project)
    problem(other.get(project, token), 401, "unauthorized")
    with other.open(project) as vault, other.open("") as root:
        assert vault.runs() == vault.history() == []
        kinds = [event.kind for event in root.history() if event.details.get("name") == project]
    assert kinds == ["project_created", "project_removed", "project_created"]


def test_a_quota_empties_the_trash_then_refuses_and_loses_nothing_else(service, other):
    project = service.project("10MiB")
    with other.open(project) as vault:
        for step in range(2):
            vault.save("run", noise(4 * MiB, step))
        vault.delete("run@0")
        assert vault.trash()
        vault.save("run", noise(4 * MiB, 2))
        assert vault.trash() == []
        with pytest.raises(StorageFull, match=r"(?s)\d.*quota.*\d"):
            vault.save("run", noise(4 * MiB, 3))
        assert [kept.step for kept in vault.checkpoints("run")] == [1, 2]
        service.http.patch(f"/v1/projects/{project}", json={"quota": 1}).raise_for_status()
        time.sleep(FRESH_SECONDS)
        assert np.array_equal(vault.load("run@1"), noise(4 * MiB, 1))
        vault.delete("run@1")
        other.token(project, "read", "ci")
        other.http.delete(f"/p/{project}/v1/tokens/ci").raise_for_status()
        other.http.patch(f"/v1/projects/{project}", json={"quota": None}).raise_for_status()
        vault.save("run", noise(16 * MiB, 4))
        assert vault.verify().ok


def test_saves_at_once_on_two_replicas_do_not_pass_the_quota_together(replicas):
    project = replicas[0].project("20MiB")

    def save(number):
        body = safetensors.numpy.save({"w": noise(8 * MiB, 10 + number)})
        path = f"/p/{project}/v1/runs/{number}/checkpoints?format=safetensors"
        return replicas[number % 2].http.post(path, content=body).status_code

    with ThreadPoolExecutor() as pool:
        statuses = list(pool.map(save, range(4)))
    assert set(statuses) <= {201, 507} and statuses.count(201) <= 2
    assert replicas[0].get(project, ADMIN, "/v1/project").json()["stored_bytes"] <= 20 * MiB


def test_a_body_over_the_quota_is_refused_long_before_its_end(service):
    path = f"/p/{service.project('1MiB')}/v1/runs/run/checkpoints?format=safetensors"
    body = safetensors.numpy.save({"w": noise(128 * MiB)})
    head = f"Authorization: Bearer {ADMIN}", f"Content-Length: {len(body)}"
    with begin(service.server, f"POST {path}", *head) as upload:
        upload.sendall(body[: 96 * MiB])
        assert reply_on(upload).status == 507


def test_metrics_have_each_projects_use_for_those_who_may_know_it(service, other):
    project, foreign = service.project("1GB"), service.project()
    with service.open(project) as vault:
        vault.save("run", noise(MiB, 5))
    stored, quota = ("treevault_stored_bytes", project), ("treevault_quota_bytes", project)
    reader = service.token(project, "read")
    whole = gauges(other.get("", READER, "/metrics"))
    assert MiB <= whole[stored] < 2 * MiB and whole[quota] == 10**9
    assert whole["treevault_stored_bytes", foreign] < 2000  # Its log.
    own = gauges(other.get(project, reader, "/metrics"))
    assert own[quota] == 10**9 and {name for _, name in own} == {project}
    of_root = gauges(other.get("", service.token("", "read"), "/metrics"))
    assert {name for _, name in of_root} == {None, ""}


@pytest.mark.slow
def test_idle_projects_cost_no_thread_connection_or_file(place):
    with Server(**place) as server:
        service, process = Administered(server), psutil.Process(server.pid)

        def use(count):
            for _ in range(count):
                path = f"/p/{service.project()}/v1/runs/run/checkpoints"
                service.http.post(path, json=1).raise_for_status()
            service.http.get("/metrics").raise_for_status()

        use(pool.MOST_IDLE)
        threads, files = process.num_threads(), process.num_fds()
        use(16)
        eventually(lambda: process.num_threads() < threads + 8 and process.num_fds() < files + 8)


def test_a_project_is_closed_when_it_is_idle_and_never_while_it_is_used(tmp_path, monkeypatch):
    def is_open(name):
        return not opened[name]._log.closed

    def open_one(folder):
        opened[folder] = Repository(tmp_path / folder)
        return opened[folder]

    opened = {}
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0)
    with closing(pool.Pool(open_one)) as projects:
        with projects.borrowed("busy") as busy:
            with projects.borrowed("idle"):
                assert is_open("idle")
            eventually(lambda: not is_open("idle"))
            assert busy.runs().items == []
        with projects.borrowed("idle") as again:
            assert again.runs().items == []


def test_only_the_administrator_finds_a_projects_name_in_the_roots_history(service):
    with service.open("") as root:
        start, reader = root.store.summary().last_event, service.token("", "admin")
        project = service.project()
        root.save(f"after-{start}", 1)
    for path in "/v1/history", "/history", f"/v1/events?after={start}&timeout=0":
        assert project in service.get("", ADMIN, path).text
        shown = service.get("", reader, path).text
        assert project not in shown and f"after-{start}" in shown


def test_a_repository_is_closed_early_only_if_no_request_uses_it():
    closed = []
    with closing(pool.Pool(lambda _: SimpleNamespace(close=lambda: closed.append(1)))) as opened:
        with opened.borrowed("a"):
            opened.close_if_idle("a")
        assert not closed
        opened.close_if_idle("a")
        assert closed and opened.take_if_open("a") is None
