"""Looking after a server: health, metrics, verify and gc."""

from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Annotated

from anyio import move_on_after, to_thread
from fastapi import Query, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel

from treevault.client.session import API_VERSION
from treevault.projects.registry import list_entries
from treevault.projects.whole_service import verify_each
from treevault_app.server.auth.authenticate import READER
from treevault_app.server.auth.authorize import caller_of, project_of, service_of
from treevault_app.server.auth.roles import needs
from treevault_app.server.http.replies import JsonReply
from treevault_app.server.http.routing import Repo, api_router
from treevault_app.server.monitoring import metrics
from treevault_app.server.routes.runs import Expect
from treevault_schemas import api
from treevault_schemas.errors import TreevaultError, Unavailable
from treevault_schemas.runs.reports import Verified

router = api_router("operations")

_GAUGE_SECONDS = 8
"""Prometheus gives up on a scrape after 10."""


class Version(BaseModel):
    protocol: int


@router.post("/v1/verify", response_model=api.Verified)
@needs("write")
async def verify(
    request: Request,
    full: Annotated[bool, Query(description="Check every hash, not only sizes.")] = True,
    projects: Annotated[bool, Query(description="With false, the root leaves them out.")] = True,
) -> Response:
    """Name each damaged checkpoint and path. The administrator's call covers the projects."""
    service, project = service_of(request), project_of(request)

    def verify_all() -> Verified:
        covers = projects and not project and caller_of(request).may("service")
        names = [entry.name for entry in list_entries(service.root)] if covers else []
        return verify_each(names, lambda name: service.verify(name or project, full))

    verified = await request.app.state.capacity.long(verify_all)
    return JsonReply({"ok": verified.ok, **asdict(verified)})


@router.post("/v1/gc", response_model=api.Collected)
@needs("write")
async def gc(request: Request, repository: Repo, expect: Expect = None) -> Response:
    """Empty the trash, and free all that no checkpoint, upload or lease needs."""
    collect = partial(repository.gc, expect=expect)
    return JsonReply(asdict(await request.app.state.capacity.long(collect)))


@router.get("/livez", response_model=api.Health)
@needs("anyone")
async def liveness() -> Response:
    """Answer 200 while the process runs, even if storage is away. It needs no token."""
    return JsonReply({"status": "ok"})


@router.get("/healthz", response_model=api.Health)
@needs("anyone")
async def health(request: Request) -> Response:
    """Answer 200 while the repository can be reached, else 503. It needs no token."""
    if not await request.app.state.health.is_good():
        # Anyone may ask, so the addresses in the cause go only to the log.
        raise Unavailable("the repository cannot be reached; the server's log says why")
    return JsonReply({"status": "ok"})


@router.get("/v1/version", response_model=Version)
@needs("anyone")
async def version() -> Response:
    """Get the version of the Python client's protocol. It needs no token."""
    return JsonReply({"protocol": int(API_VERSION)})


@router.get("/metrics", response_class=PlainTextResponse)
@needs("read")
async def get_metrics(request: Request) -> Response:
    """Get the server's traffic and each project's use, in Prometheus's text format.

    Under a project, it has only that project's use.
    """
    service, project, caller = service_of(request), project_of(request), caller_of(request)
    sees_all = not project and (caller.may("service") or caller.name == READER.name)

    def measure() -> bytes:
        return metrics.usage([service.project(project), *(service.projects() if sees_all else ())])

    text = b"" if project else await to_thread.run_sync(metrics.traffic)
    # The counters matter most during an outage, so they are then sent without the gauges.
    with suppress(TreevaultError), move_on_after(_GAUGE_SECONDS):
        text += await to_thread.run_sync(measure, abandon_on_cancel=True)
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")
