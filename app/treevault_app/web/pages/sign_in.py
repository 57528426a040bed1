"""Signing in with a token or at the company's OIDC provider, and out again."""

import re
import secrets
from urllib.parse import quote, unquote

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from treevault_app.server.auth import sessions
from treevault_app.server.auth.authenticate import Authenticator
from treevault_app.server.auth.authorize import base_path
from treevault_app.server.auth.roles import needs
from treevault_app.server.urls import project_in
from treevault_app.web.error_pages import PageRoute
from treevault_app.web.forms import Form
from treevault_app.web.links import redirect
from treevault_app.web.render import render
from treevault_schemas.errors import Forbidden, NotFound, Unauthorized

router = APIRouter(route_class=PageRoute)

_FLOW_COOKIE, _FLOW_SECONDS = "-oidc", 15 * 60


@router.get("/sign-in")
@needs("anyone")
def sign_in_page(request: Request, next: str = "") -> Response:
    return render(request, "sign_in.html", next=next, fault=None)


@router.post("/sign-in")
@needs("anyone")
async def sign_in(request: Request, form: Form) -> Response:
    try:
        return await _enter(request, sessions.BrowserSession(form["token"].strip()), form["next"])
    except Unauthorized:
        fault = "This token is wrong, or has expired or been revoked."
        return render(request, "sign_in.html", 401, next=form["next"], fault=fault)


@router.get("/sign-in/oidc")
@needs("anyone")
async def start_oidc(request: Request, next: str = "") -> Response:
    """Send the browser to the provider. A cookie keeps the flow, so any replica can finish it."""
    if (oidc := request.app.state.authenticator.oidc) is None:
        raise NotFound("this server has no TREEVAULT_OIDC_ISSUER")
    flow = [secrets.token_hex(32) for _ in range(3)]
    reply = RedirectResponse(await oidc.sign_in_url(_callback_url(request), *flow), 303)
    kept = ":".join([*flow, quote(next[:1000], safe="")])
    sessions.set_cookie(request, reply, kept, _FLOW_SECONDS, _FLOW_COOKIE)
    return reply


@router.get("/sign-in/callback")
@needs("anyone")
async def finish_oidc(
    request: Request, state: str = "", code: str = "", error: str = ""
) -> Response:
    if (oidc := request.app.state.authenticator.oidc) is None:
        raise NotFound("this server has no TREEVAULT_OIDC_ISSUER")
    *flow, next = request.cookies.get(sessions.cookie_name(request, _FLOW_COOKIE), "").split(":")
    try:
        if len(flow) != 3 or not state or flow[0] != state:
            raise Unauthorized("it began in another browser or tab, or too long ago; try again")
        if not code:
            raise Unauthorized(f"the provider answered {error!r:.100}")
        claims = await oidc.finish_sign_in(_callback_url(request), code, *flow[1:])
        reply = await _enter(
            request, sessions.BrowserSession(secrets.token_hex(32), claims), unquote(next)
        )
    except (Forbidden, Unauthorized) as refusal:
        fault = f"The sign-in failed: {refusal}."
        reply = render(request, "sign_in.html", refusal.status, next=unquote(next), fault=fault)
    sessions.set_cookie(request, reply, "", 0, _FLOW_COOKIE)
    return reply


@router.post("/sign-out")
@needs("anyone")
async def sign_out(request: Request) -> Response:
    reply = redirect(request, "sign-in")
    await sessions.sign_out(request, reply)
    return reply


async def _enter(request: Request, session: sessions.BrowserSession, next: str) -> Response:
    """Start the session, and go on to `next` if that is a page of the caller's project."""
    authenticator: Authenticator = request.app.state.authenticator
    root = base_path(request, "")
    caller = await authenticator.holder(session, project_in(next.removeprefix(root)))
    home = base_path(request, caller.project) + "/"
    # Browsers read //host and /\host as another site, also with a tab between the two.
    is_ours = next.startswith(home) and re.fullmatch(r"/(?!/)[!-\[\]-~]*", next)
    reply = RedirectResponse(home, 303)
    reply.headers["location"] = next if is_ours else home
    await sessions.sign_in(request, reply, caller, session)
    return reply


def _callback_url(request: Request) -> str:
    """The provider accepts only addresses that were registered, so a false Host gains nothing."""
    origin = f"{sessions.browser_scheme(request)}://{request.headers.get('host')}"
    return f"{origin}{base_path(request, '')}/sign-in/callback"
