"""Every route and page against every role, and what the role `save` cannot get done."""

import re
import uuid
from dataclasses import replace

import pytest
from fastapi.routing import iter_route_contexts

from tests.app.server.probes import MiB, bearer, noise, problem
from tests.app.server.services import ADMIN, READER, base
from treevault.exchange.models.file_names import WEIGHTS_FILE, WEIGHTS_PATH
from treevault_app.server.app import create_app
from treevault_app.server.auth.roles import ROLES, declared_role
from treevault_app.server.http.routing import api_router
from treevault_app.server.settings import read_settings
from treevault_schemas.chunks.chunk import Chunk
from treevault_schemas.errors import Forbidden, InvalidInput
from treevault_schemas.runs.checkpoints import Commit
from treevault_schemas.runs.refs import Ref

EXPECTED = {
    "anyone": r"GET /(healthz|livez|v1/version|assets/.*|sign-in/.*)|\w+ /sign-(in|out)",
    "service": r"\w+ (/v1)?/projects.*",
    "admin": r"\w+ (/v1)?/tokens.*",
    "read": r"(GET|HEAD) .*|\w+ /v1/(leases|holds|packs)/.*|POST /api/models/.*|POST /v1/damaged",
    "save": r"\w+ /v1/uploads/.*|POST /v1/runs/{run}/(checkpoints|average)|PUT .*/tags/{tag}"
    r"|POST .*/(label|fork|tag)|PUT .*/files/{name}",
    "write": r".*",
}
"""The first pattern that fits gives the role. It is stated apart from the routes on purpose."""


DECLARED = {
    (method, route.path_format): declared_role(route.endpoint)
    for route in iter_route_contexts(create_app(read_settings()).routes)
    for method in route.methods
}


def test_each_route_declares_the_role_that_its_kind_needs():
    assert {
        (method, path): next(
            role for role, kind in EXPECTED.items() if re.fullmatch(kind, f"{method} {path}")
        )
        for method, path in DECLARED
    } == DECLARED
    assert {("GET", "/"), ("GET", "/runs/{run}"), ("GET", "/docs")} <= set(DECLARED)


def test_a_route_without_a_role_cannot_be_added():
    with pytest.raises(TypeError, match="must declare its role"):
        api_router("runs").get("/v1/forgotten")(lambda: None)


def test_the_openapi_document_states_each_role(service):
    paths = service.http.get("/openapi.json").json()["paths"]
    stated = {(m.upper(), path): paths[path][m]["x-role"] for path in paths for m in paths[path]}
    assert stated.items() <= DECLARED.items()
    assert {route for route in DECLARED if route[1].startswith("/v1/")} <= set(stated)


@pytest.mark.parametrize("within", ["a project", pytest.param("the root", marks=pytest.mark.slow)])
def test_every_route_and_page_lets_in_exactly_the_roles_that_it_should(service, within):
    project, foreign = service.project() if within == "a project" else "", service.project()
    callers = [(service.token(project, role), role, 403) for role in ROLES[1:-1]] + [
        (ADMIN, "service", None),
        (READER, "anyone" if project else "read", 403),
        (service.token(foreign, "admin"), "anyone", 403),
        (None, "anyone", 401),
    ]
    if project:
        callers.append((service.token("", "admin"), "anyone", 403))
    wrong = []
    for (method, path), needed in DECLARED.items():
        if (method, path) == ("POST", "/sign-in"):
            continue  # Its 401 is about the token in its form.
        url = base(project) + re.sub(r"{\w+}", "absent", path)
        for token, role, refusal in callers:
            request = service.http.build_request(method, url, headers=bearer(token))
            if token is None:
                del request.headers["authorization"]
            reply = service.http.send(request, stream=True)
            reply.close() if "event-stream" in reply.headers.get(
                "content-type", ""
            ) else reply.read()
            allowed = ROLES.index(role) >= ROLES.index(needed)
            if allowed:
                right = reply.status_code not in (401, 403, 405) and reply.status_code < 500
            else:
                right = reply.status_code == refusal
            if not right:
                wrong.append((method, path, token, reply.status_code))
    assert wrong == []


def test_only_the_service_lists_every_projects_tokens(service):
    project = service.project()
    for where in project, "":
        reply = service.get(where, service.token(where, "admin"), "/v1/tokens?all=true")
        problem(reply, 403, "forbidden")


def test_a_saver_adds_but_gets_nothing_deleted_or_replaced(service):
    project = service.project()
    with (
        service.open(project) as owner,
        service.open(project, service.token(project, "save")) as ci,
    ):
        for step, loss in enumerate([1.0, 2.0, 3.0]):
            ci.save("run", step, step=step, metrics={"loss": loss})
        ci.tag("run@1", "prod")
        ci.label("run@0", metrics={"accuracy": 0.5}, meta={"note": "first"})
        ci.add_files("run@2", {"report": b"first"})
        owner.set_retention("run", keep_last=1, keep_best=1, metric="loss")
        before = owner.checkpoints("run")
        for attempt in (
            lambda: ci.delete("run@0"),
            lambda: ci.delete_run("run", force=True),
            lambda: ci.rollback("run@0", force=True),
            lambda: ci.rename("run", "elsewhere"),
            lambda: ci.save("run", "other", step=0, overwrite=True),
            lambda: ci.save("run", "other", step=1, overwrite=True, force=True),
            lambda: ci.set_retention("run", keep_best=None),
            lambda: ci.untag("run", "prod"),
            lambda: ci.tag("run@2", "prod"),
            lambda: ci.save("run", 9, step=9, tags=["prod"]),
            lambda: ci.label("run@0", metrics={"loss": 9.0}),
            lambda: ci.label("run@0", metrics={"loss": None}),
            lambda: ci.save("run", 0, step=0, metrics={"loss": 9.0}),
            lambda: ci.label("run@0", meta={"note": None}),
            lambda: ci.label("run@prod", meta={WEIGHTS_PATH: "['ema']"}),
            lambda: ci.save("run", 1, step=1, meta={WEIGHTS_FILE: "other.safetensors"}),
            lambda: ci.add_files("run@2", {"report": b"second"}, overwrite=True),
            lambda: ci.add_files("run@prod", {"adapter_config.json": b"{}"}),
            lambda: ci.average(["run@2"], "run", step=0, overwrite=True),
            ci.gc,
        ):
            with pytest.raises(Forbidden):
                attempt()
        assert owner.checkpoints("run") == before
        ci.save("run", 3, step=3, metrics={"loss": 4.0})
        assert [kept.step for kept in owner.checkpoints("run")] == [0, 1, 3]


def test_a_saver_cannot_alter_a_checkpoint_by_committing_it_again(service):
    project, weights = service.project(), noise(MiB)
    with (
        service.open(project) as owner,
        service.open(project, service.token(project, "save")) as ci,
    ):
        saved = owner.save("run", weights, step=1, meta={"note": "kept"}, tags=["prod"])
        owner.save("other", noise(MiB, 1))
        content, other = (ci.store.manifest(Ref(run)).content for run in ("run", "other"))

        def commit(**more):
            ci.store.upload(uuid.uuid4().hex, "run").commit(Commit("run", 1, **more), content)

        commit(overwrite=True, original=replace(saved, created=saved.created.replace(year=2001)))
        # The right hash, on a patch that gives other bytes.
        (good,), (wrong,) = content.arrays[0].data, other.arrays[0].data
        content.arrays[0].data = (Chunk(good.hash, MiB, wrong.pack, wrong.offset, 100, wrong),)
        with pytest.raises(InvalidInput, match="another hash"):
            commit()
        owner.gc()
        assert owner.checkpoints("run") == [saved]
        assert (owner.load("run@prod") == weights).all()
