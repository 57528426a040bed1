"""Checking a caller's role, and giving a route its caller, its repository and its base path."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial

from anyio import to_thread
from fastapi import Request

from treevault_app.server.auth.authenticate import Authenticator
from treevault_app.server.auth.roles import ANONYMOUS, Identity, declared_role
from treevault_app.server.limits import estimates
from treevault_app.server.projects.service import Service
from treevault_app.server.urls import Place
from treevault_schemas.errors import Forbidden, InvalidInput
from treevault_storage.repository import Repository

_LONGEST_KEY = 255


class RequestState:
    """What the server has learnt about one request. It is at `request.state.exchange`."""

    def __init__(self) -> None:
        self.caller, self.place = ANONYMOUS, Place()
        self.check_again: Callable[[], Awaitable[None]] | None = None
        """Set once the caller is admitted. It raises if the caller has lost access since."""
        self.at_end = ExitStack()
        """Closed after the reply's last byte."""


async def admit(request: Request) -> None:
    """Refuse a caller who lacks the route's role, and reserve memory. Runs before every route."""
    exchange = _exchange(request)
    if exchange.check_again is None:
        await check_again(request)
        exchange.check_again = partial(check_again, request)
        state = request.app.state
        await state.capacity.reserve(estimates.on_entry(request, state.memory.total))


async def check_again(request: Request) -> None:
    """Raise if the caller may not use the route now. The middleware calls this while bytes flow."""
    role = declared_role(request.scope["route"].endpoint)
    if role == "anyone":
        return
    authenticator: Authenticator = request.app.state.authenticator
    caller = _exchange(request).caller = await authenticator.identify(request)
    if caller.role != "service" and caller.project != project_of(request):
        home = f"the project {caller.project!r}" if caller.project else "the root vault"
        raise Forbidden(
            f"the token {caller.name!r} is only for {home}, "
            f"at {base_path(request, caller.project) or '/'} on this server"
        )
    if not caller.may(role):
        has = "is read-only" if caller.role == "read" else f"has the role {caller.role!r}"
        needed = "the server's TREEVAULT_TOKEN" if role == "service" else f"the role {role!r}"
        raise Forbidden(f"the token {caller.name!r} {has}, and this needs {needed}")
    if project := project_of(request):  # Raises if there is no such project.
        service = service_of(request)
        await service.cached(service.folder_and_quota, project)


async def repository_of(request: Request) -> Repository:
    """Return the request's repository, acting for its caller. Routes take it as `Repo`."""
    caller, service = caller_of(request), service_of(request)
    if not caller.may("read"):
        raise Forbidden("a route that anyone may use has no repository")
    repository, quota = service.root, None
    if project := project_of(request):
        folder, quota = await service.cached(service.folder_and_quota, project)
        pool = service.pool
        repository = pool.take_if_open(folder) or await to_thread.run_sync(pool.take, folder)
        _exchange(request).at_end.callback(pool.give_back, folder)
    return repository.acting(
        actor=caller.name,
        key=key_of(request),
        may_remove=caller.may("write"),
        sees_projects=caller.may("service"),
        quota=quota,
    )


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def caller_of(request: Request) -> Identity:
    """Return the admitted caller. Public routes get an anonymous caller."""
    return _exchange(request).caller


def project_of(request: Request) -> str:
    """Return the name of the project in the request's URL, or "" for the root."""
    return _exchange(request).place.project


def key_of(request: Request) -> str | None:
    """Return the Idempotency-Key, which makes a change safe to repeat."""
    key = request.headers.get("idempotency-key")
    if key is not None and not 0 < len(key) <= _LONGEST_KEY:
        raise InvalidInput(f"an Idempotency-Key has 1 to {_LONGEST_KEY} characters")
    return key


def base_path(request: Request, project: str | None = None) -> str:
    """Return what goes before "/v1/…" or "/runs/…" in a link: "", "/vault" or "/vault/p/vision".

    `project` names another project than the request's, and "" the root.
    """
    place = _exchange(request).place
    return (place if project is None else place._replace(project=project)).base_path


def _exchange(request: Request) -> RequestState:
    exchange: RequestState = request.state.exchange
    return exchange
