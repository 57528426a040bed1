"""Signing in with a token, and out again."""

import re

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from treevault_app.server.auth import sessions
from treevault_app.server.auth.authorize import base_path
from treevault_app.server.auth.roles import needs
from treevault_app.web.errors import PageRoute
from treevault_app.web.forms import Form
from treevault_app.web.links import redirect
from treevault_app.web.render import render
from treevault_schemas.errors import Unauthorized

router = APIRouter(route_class=PageRoute)


@router.get("/sign-in")
@needs("anyone")
def sign_in_page(request: Request, next: str = "") -> Response:
    return render(request, "sign_in.html", next=next, fault=None)


@router.post("/sign-in")
@needs("anyone")
async def sign_in(request: Request, form: Form) -> Response:
    reply = RedirectResponse("", 303)
    try:
        caller = await sessions.sign_in(request, reply, form["token"])
    except Unauthorized:
        fault = "This token is wrong, or has expired or been revoked."
        return render(request, "sign_in.html", 401, next=form["next"], fault=fault)
    home = base_path(request, caller.project) + "/"
    # Browsers read //host and /\host as another site, also with a tab between the two.
    is_ours = form["next"].startswith(home) and re.fullmatch(r"/(?!/)[!-\[\]-~]*", form["next"])
    reply.headers["location"] = form["next"] if is_ours else home
    return reply


@router.post("/sign-out")
@needs("anyone")
async def sign_out(request: Request) -> Response:
    reply = redirect(request, "sign-in")
    await sessions.sign_out(request, reply)
    return reply
