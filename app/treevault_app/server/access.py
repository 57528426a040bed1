"""Who may ask for what: the Host and Origin checks, and the two tokens."""

from base64 import b64decode
from dataclasses import replace
from hashlib import sha256
from hmac import compare_digest
from urllib.parse import unquote

from starlette.requests import Request

from treevault_app.server.roles import Caller
from treevault_app.server.settings import Settings
from treevault_schemas.errors import Forbidden, Unauthorized

COOKIE = "treevault"


class Access:
    def __init__(self, settings: Settings) -> None:
        self._open = settings.token is None and not settings.needs_token
        self._write, self._read = (
            token and sha256(token.encode()).digest()
            for token in (settings.token, settings.read_token)
        )

    async def identify(self, request: Request) -> Caller:
        if self._open:
            if not await request.state.peer.is_owner():
                raise Forbidden(
                    "this server has no token, so only the account that runs it may use it; to "
                    "let others in, start it with TREEVAULT_TOKEN set, and give them that token"
                )
            return Caller("owner", "service")
        given = _token(request.headers.get("authorization", ""))
        session = request.cookies.get(COOKIE, "")
        if session and not given:
            return replace(await self.holder(unquote(session).encode()), signed_in=True)
        return await self.holder(given)

    async def holder(self, token: bytes) -> Caller:
        # Digests, so that the time taken does not even tell a token's length.
        given = sha256(token).digest()
        if self._write and compare_digest(given, self._write):
            return Caller("TREEVAULT_TOKEN", "service")
        if self._read and compare_digest(given, self._read):
            return Caller("TREEVAULT_READ_TOKEN", "read")
        raise Unauthorized(
            "the token is absent or wrong: set TREEVAULT_TOKEN, or send it as "
            "'Authorization: Bearer <token>'"
        )


def _token(authorization: str) -> bytes:
    """A bearer token, or the password of HTTP Basic, with which browsers sign in."""
    scheme, _, value = authorization.partition(" ")
    if scheme.lower() == "bearer":
        return value.strip().encode()
    try:
        return b64decode(value).partition(b":")[2] if scheme.lower() == "basic" else b""
    except ValueError:
        return b""
