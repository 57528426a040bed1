"""Signing a browser in and out."""

from anyio import to_thread
from fastapi import Request, Response

from treevault_app.server.auth import cookies
from treevault_app.server.auth.authenticate import Authenticator
from treevault_app.server.auth.authorize import base_path, service_of
from treevault_app.server.auth.roles import Caller


async def sign_in(request: Request, reply: Response, token: str) -> Caller:
    """Set a new session's cookie on `reply`. Raises Unauthorized if the token is wrong."""
    authenticator: Authenticator = request.app.state.authenticator
    caller = await authenticator.holder(token := token.strip())
    await _end_session(request)
    root, holder = service_of(request).root, f"{caller.project}/{caller.name}"
    reply.set_cookie(
        cookies.cookie_name(request),
        await to_thread.run_sync(cookies.start_session, root, token, holder),
        max_age=cookies.LIFE_SECONDS,
        path=base_path(request, "") or "/",
        # Behind a proxy, only the Origin tells that the browser speaks HTTPS.
        secure=request.headers.get("origin", request.scope["scheme"]).startswith("https"),
        httponly=True,
        samesite="lax",
    )
    return caller


async def sign_out(request: Request, reply: Response) -> None:
    """End the request's session, if it has one."""
    await _end_session(request)
    reply.delete_cookie(cookies.cookie_name(request), base_path(request, "") or "/")


async def _end_session(request: Request) -> None:
    if cookie := cookies.cookie_of(request):
        service = service_of(request)
        await to_thread.run_sync(cookies.end_session, service.root, cookie)
        service.forget()
