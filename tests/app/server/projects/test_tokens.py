import json
import select
import time
from contextlib import closing
from http.client import IncompleteRead
from pathlib import Path

import httpx
import pytest
import safetensors.numpy

from tests.app.server.probes import MiB, bearer, begin, eventually, noise, problem, reply_on
from tests.app.server.services import ADMIN, Administered
from tests.servers import Server
from treevault_app.server.projects.service import FRESH_SECONDS
from treevault_storage.log.frames import sound_frames


def listed(service, project):
    items = service.http.get(f"/p/{project}/v1/tokens").json()["items"]
    return {token["name"]: token for token in items}


def test_a_token_works_at_once_everywhere_and_is_listed_with_its_last_use(service, other):
    project = service.project()
    token = service.token(project, "read", "ci")
    assert listed(other, project)["ci"]["last_used"] is None
    assert other.get(project, token).status_code == 200
    shown = listed(service, project)["ci"]
    assert shown["last_used"] and token[-48:] not in json.dumps(shown)
    assert set(shown) == {"name", "project", "role", "created", "expires", "last_used"}


def test_a_revocation_holds_at_once_here_and_soon_on_every_replica(service, other):
    project = service.project()
    token = service.token(project, "write", "ci")
    assert service.get(project, token).is_success and other.get(project, token).is_success
    for _ in range(2):
        assert service.http.delete(f"/p/{project}/v1/tokens/ci").status_code == 204
    assert "was revoked" in problem(service.get(project, token), 401, "unauthorized")["detail"]
    assert FRESH_SECONDS < 5
    time.sleep(FRESH_SECONDS)
    problem(other.get(project, token), 401, "unauthorized")
    assert listed(other, project) == {}
    assert other.get(project, service.token(project, "read", "ci")).is_success
    problem(other.get(project, token), 401, "unauthorized")
    mistyped = service.http.delete(f"/p/{project}/v1/tokens/cii")
    assert "did you mean 'ci'" in problem(mistyped, 404, "not_found")["detail"]


def test_a_revocation_ends_running_transfers(service, other):
    project = service.project()
    login = f"Authorization: Bearer {service.token(project, 'save', 'ci')}"
    with service.open(project) as vault:
        vault.save("run", {"w": noise(48 * MiB)})
    body = safetensors.numpy.save({"w": noise(MiB)})
    path = f"/p/{project}/v1/runs/run/checkpoints"
    head = login, f"Content-Length: {len(body)}", "Expect: 100-continue"
    with (
        begin(other.server, f"GET {path}/0?format=msgpack", login) as download,
        begin(other.server, f"POST {path}?format=safetensors", *head) as upload,
    ):
        loading = reply_on(download)
        assert loading.status == 200 and b" 100 " in upload.recv(100)
        service.http.delete(f"/p/{project}/v1/tokens/ci").raise_for_status()
        while not select.select([upload], [], [], 0.1)[0]:
            upload.sendall(body[:1])
            body = body[1:]
        assert reply_on(upload).status == 401
        with pytest.raises((IncompleteRead, ConnectionError)):
            loading.read()


def test_a_token_expires(service):
    project = service.project()
    assert service.get(project, service.token(project, "read", expires_in=3600)).is_success
    token = service.token(project, "read", expires_in=1)
    eventually(lambda: "expired at" in service.get(project, token).text)


def test_a_token_cannot_be_altered_and_its_refusal_tells_nothing(service):
    project, foreign = service.project(), service.project()
    token = service.token(project, "read", "a")
    service.token(project, "admin", "b")
    service.token(foreign, "admin", "a")
    tries = [
        (project, token[:-48] + "0" * 48),
        (project, token.replace(".a.", ".b.")),
        (project, token.replace(".a.", ".c.")),
        (foreign, token.replace(project, foreign)),
        ("absent", token.replace(project, "absent")),
    ]
    details = {problem(service.get(*given), 401, "unauthorized")["detail"] for given in tries}
    assert len(details) == 1


def test_a_name_is_taken_once_and_a_lost_reply_can_be_repeated(service):
    project = service.project()

    def create(key):
        new, headers = {"name": "ci", "role": "read"}, {"idempotency-key": key}
        return service.http.post(f"/p/{project}/v1/tokens", json=new, headers=headers)

    lost, kept = (create("first").json()["token"] for _ in range(2))
    problem(create("second"), 409, "conflict")
    assert [service.get(project, token).status_code for token in (lost, kept)] == [401, 200]
    problem(create("first"), 409, "conflict")


@pytest.mark.parametrize(
    "change",
    [
        {"role": "service"},
        {"name": "TREEVAULT_TOKEN"},
        {"name": "a/b"},
        {"name": "ci\n"},
        {"name": ""},
        {"expires_in": 0},
        {"expires_in": 10**30},
        {"expires": 5},
    ],
    ids=str,
)
def test_a_bad_token_is_refused(service, change):
    reply = service.http.post("/v1/tokens", json={"name": "bad", "role": "read", **change})
    problem(reply, 422, "invalid_input")


def test_the_log_names_the_actor_and_no_file_or_log_holds_a_token(service):
    project = service.project()
    token = service.token(project, "admin", "maria")
    pasted = service.http.delete(f"/p/{project}/v1/tokens/{token}", headers=bearer(token))
    request_id = problem(pasted, 404, "not_found")["request_id"]
    requests = service.server.requests
    [line] = eventually(lambda: [line for line in requests() if line["request_id"] == request_id])
    assert (line["actor"], line["project"]) == ("maria", project)
    assert all(secret not in service.server.log + pasted.text for secret in (token[-48:], ADMIN))
    if isinstance(data := service.server.data, Path):
        files = [file for file in (data / "projects" / project).rglob("*") if file.is_file()]
        stored = b"".join(map(Path.read_bytes, files))
        stored += b"".join(text for frame in sound_frames(stored) for text in frame.values)
        assert b"maria" in stored and token[-48:].encode() not in stored


def test_the_history_says_who_did_what_also_for_a_run_that_is_gone(service, other):
    project = service.project("1GB")
    tokens = {name: service.token(project, "write", name) for name in ("ana", "bob")}
    with service.open(project, tokens["ana"]) as ana, other.open(project, tokens["bob"]) as bob:
        ana.save("run", 1)
        bob.tag("run@0", "prod")
        ana.delete_run("run", force=True)
        service.http.delete(f"/p/{project}/v1/tokens/ana").raise_for_status()
        of_run = [(event.kind, event.actor) for event in bob.history("run")]
        of_project = [(e.kind, e.actor, e.details) for e in bob.history() if e.run is None]
    assert of_run == [("saved", "ana"), ("tagged", "bob"), ("deleted", "ana")]
    assert of_project == [
        ("quota_changed", "TREEVAULT_TOKEN", {"quota": 10**9, "before": None}),
        ("token_created", "TREEVAULT_TOKEN", {"name": "ana", "role": "write", "expires": None}),
        ("token_created", "TREEVAULT_TOKEN", {"name": "bob", "role": "write", "expires": None}),
        ("token_revoked", "TREEVAULT_TOKEN", {"name": "ana", "role": "write"}),
    ]


def test_a_server_without_a_token_holds_a_named_one_to_its_role(tmp_path):
    with Server(tmp_path / "data") as server, httpx.Client(base_url=server.url) as http:
        token = http.post("/v1/tokens", json={"name": "ci", "role": "read"}).json()["token"]
        problem(http.post("/v1/gc", headers=bearer(token)), 403, "forbidden")
        assert http.post("/v1/gc", headers=bearer("for-another-server")).is_success
        http.delete("/v1/tokens/ci").raise_for_status()
        problem(http.get("/v1/runs", headers=bearer(token)), 401, "unauthorized")


def test_a_rotated_secret_holds_for_the_overlap_and_no_longer(service):
    project = service.project()
    first = service.token(project, "read", "ci", expires_in=3600)

    def rotate(overlap, **headers):
        path = f"/p/{project}/v1/tokens/ci/rotate"
        return service.http.post(path, json={"overlap": overlap}, headers=headers).json()["token"]

    def valid(*secrets):
        return [service.get(project, secret).is_success for secret in secrets]

    lost, second = (rotate(600, **{"idempotency-key": "once"}) for _ in range(2))
    third = rotate(600)
    assert valid(first, lost, second, third) == [True, False, True, True]
    fourth = rotate(0)
    assert valid(first, second, third, fourth) == [False, False, False, True]
    assert listed(service, project)["ci"]["expires"]
    fifth = rotate(600)
    service.http.delete(f"/p/{project}/v1/tokens/ci")
    assert valid(fourth, fifth) == [False, False]


def test_a_revocation_ends_an_open_pages_stream_without_an_internal_error(tmp_path):
    with Server(tmp_path / "data", token=ADMIN) as server:
        service = Administered(server)
        login = f"Authorization: Bearer {service.token('', 'read', 'ana')}"
        with closing(service.http), begin(server, "GET /v1/events", login) as stream:
            assert reply_on(stream).status == 200
            service.http.delete("/v1/tokens/ana").raise_for_status()

            def ended():
                service.http.post("/v1/runs/run/checkpoints", json=1)
                return [r for r in server.requests() if r["path"] == "/v1/events"]

            assert eventually(ended)[0]["code"] == "unauthorized"
        server.stop()
        assert '"level": "error"' not in server.log
