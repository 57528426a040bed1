"""The service's projects with their use and quota, and a project's tokens."""

from datetime import timedelta
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import TypeAdapter, ValidationError

from treevault_app.display import size
from treevault_app.server.auth.authorize import caller_of, project_of, service_of
from treevault_app.server.auth.roles import needs
from treevault_app.server.settings import Size
from treevault_app.web.error_pages import PageRoute
from treevault_app.web.forms import Form, number_in
from treevault_app.web.links import url
from treevault_app.web.notices import Undo, result
from treevault_app.web.render import render
from treevault_app.web.snippets import vault_address
from treevault_app.web.tables import Count, Paged
from treevault_schemas.errors import InvalidInput

_ROWS = 50

router = APIRouter(route_class=PageRoute)


@router.get("/projects")
@needs("service")
def projects_page(request: Request, start: Count = 0) -> Response:
    page = Paged(service_of(request).projects(), start, _ROWS)
    return render(request, "projects.html", page=page)


@router.post("/projects")
@needs("service")
def create_project(request: Request, form: Form) -> Response:
    name = form["name"].strip()
    service_of(request).create_project(caller_of(request).name, name, _quota(form))
    return result(request, f"Created the project {name}.", url(request, "projects"))


@router.post("/projects/{name}/quota")
@needs("service")
def set_quota(request: Request, name: str, form: Form) -> Response:
    service, quota = service_of(request), _quota(form)
    undo = Undo(url(request, "projects", name, "quota"), {"quota": service.project(name).quota})
    service.set_quota(caller_of(request).name, name, quota)
    message = f"{name} now has {f'a quota of {size(quota)}' if quota else 'no quota'}."
    return result(request, message, url(request, "projects"), undo)


@router.get("/tokens")
@needs("admin")
def tokens_page(request: Request, start: Count = 0) -> Response:
    return _tokens(request, start, made=None)


@router.post("/tokens")
@needs("admin")
def create_token(request: Request, form: Form) -> Response:
    role: Any = form["role"]
    days = number_in(form, "days", int)
    life = None if days is None else timedelta(days=max(0, min(days, timedelta.max.days)))
    actor, name = caller_of(request).name, form["name"].strip()
    made = service_of(request).create_token(actor, project_of(request), name, role, life)
    # The reply is the page itself: the secret is shown once, and must not be stored on the way.
    return _tokens(request, 0, made=made, address=vault_address(request))


@router.post("/tokens/{name}/revoke")
@needs("admin")
def revoke_token(request: Request, name: str) -> Response:
    service_of(request).revoke_token(caller_of(request).name, project_of(request), name)
    return result(request, f"Revoked the token {name}.", url(request, "tokens"))


def _tokens(request: Request, start: int, **values: Any) -> Response:
    page = Paged(service_of(request).tokens(project_of(request)), start, _ROWS)
    return render(request, "tokens.html", page=page, **values)


def _quota(form: Form) -> int | None:
    text = form["quota"].strip()
    try:
        return int(TypeAdapter(Size).validate_python(text)) if text else None
    except ValidationError:
        raise InvalidInput(f"a quota is a size such as 500 GB, not {text!r:.80}") from None
