"""What a route knows of its request: the caller, the vault, and the path that links start with."""

import re

from fastapi import Request

from treevault_app.server.gate import Exchange
from treevault_app.server.roles import Caller, Role, declared_role
from treevault_schemas.errors import Forbidden
from treevault_storage.repository import Repository

_READS = re.compile(r"(GET|HEAD) .*|POST /v1/blobs/read|\w+ /v1/(leases|holds)/.*", re.DOTALL)


async def admit(request: Request) -> None:
    """Refuse a caller who lacks the route's role. The app runs this before every route."""
    if not _exchange(request).admitted:
        await check_again(request)
        _exchange(request).admitted = True


async def check_again(request: Request) -> None:
    """Raise if the caller may no longer use the route. A stream calls this every second."""
    exchange, route = _exchange(request), request.scope["route"]
    role: Role = declared_role(route.endpoint) or (
        "read" if _READS.fullmatch(f"{request.method} {route.path}") else "write"
    )
    if role != "anyone":
        exchange.caller = await request.app.state.access.identify(request)
        if not exchange.caller.may(role):
            raise Forbidden("this token is read-only")


async def repository_of(request: Request) -> Repository:
    """The repository of the request's project, acting for its caller. Routes take it as `Repo`."""
    if project_of(request):
        raise Forbidden("this server has no projects")
    repository: Repository = request.app.state.repository
    return repository.acting(key=request.headers.get("idempotency-key"))


def caller_of(request: Request) -> Caller:
    """The admitted caller. On a route that `anyone` may use, it is always the stranger."""
    return _exchange(request).caller


def project_of(request: Request) -> str:
    """The name of the project in the request's URL, or "" for the root."""
    return _exchange(request).place.project


def base_path(request: Request, project: str | None = None) -> str:
    """What goes before "/v1/…" or "/runs/…" in a link: "", "/vault" or "/vault/p/vision".

    `project` names another project than the request's, and "" the root.
    """
    place = _exchange(request).place
    return (place if project is None else place._replace(project=project)).base_path


def _exchange(request: Request) -> Exchange:
    exchange: Exchange = request.state.exchange
    return exchange
