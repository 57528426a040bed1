"""A browser's session: a cookie that stands for a token."""

from urllib.parse import quote

from fastapi import Request, Response

from treevault_app.server.access import COOKIE, Access
from treevault_app.server.roles import Caller


async def sign_in(request: Request, reply: Response, token: str) -> Caller:
    """Set the session's cookie on `reply`. Raises Unauthorized if the token is wrong."""
    access: Access = request.app.state.access
    caller = await access.holder(token.strip().encode())
    reply.set_cookie(COOKIE, quote(token.strip()), httponly=True)
    return caller


async def sign_out(request: Request, reply: Response) -> None:
    """End the request's session, if it has one."""
    reply.delete_cookie(COOKIE)
