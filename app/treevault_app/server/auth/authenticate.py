"""Finding who sent a request. A server without a token serves only the account that runs it."""

import getpass
import logging
import os
import re
from base64 import b64decode
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from hmac import compare_digest
from typing import TYPE_CHECKING, TypeVar

from starlette.requests import Request

from treevault_app.server.auth import sessions
from treevault_app.server.auth.roles import Identity
from treevault_app.server.auth.rules import caller_with
from treevault_app.server.projects.service import Service
from treevault_app.server.projects.tokens import SECRET, use_token
from treevault_app.server.settings import Settings
from treevault_schemas.errors import (
    Forbidden,
    InvalidInput,
    ProjectNotFound,
    TreevaultError,
    Unauthorized,
)

if TYPE_CHECKING:
    from treevault_app.server.auth.oidc import Oidc

T = TypeVar("T")
log = logging.getLogger(__name__)

ADMINISTRATOR = Identity("TREEVAULT_TOKEN", "service")
READER = Identity("TREEVAULT_READ_TOKEN", "read")

_JWT = re.compile(r"eyJ[\w-]+\.[\w-]+\.[\w-]*")
_WRONG = (
    "the token is absent or wrong: set TREEVAULT_TOKEN, or send it as "
    "'Authorization: Bearer <token>'"
)


class Authenticator:
    def __init__(self, settings: Settings, service: Service) -> None:
        self._service, self.oidc = service, open_oidc(settings)
        tokenless = settings.token is None and not settings.needs_token
        self._owner = Identity(_account_name(), "service") if tokenless else None
        configured = (settings.token, ADMINISTRATOR), (settings.read_token, READER)
        self._configured = [(_digest(token), caller) for token, caller in configured if token]

    async def identify(self, request: Request) -> Identity:
        """Return the caller, or raise Unauthorized or Forbidden."""
        scheme, token = _authorization(request)
        project = request.state.exchange.place.project
        # A proxy's own password box also makes a browser send Basic.
        if scheme != "bearer" and (cookie := sessions.cookie_of(request)):
            try:
                session = await self._look_up(sessions.find_session, self._service.root, cookie)
                return replace(await self.holder(session, project), signed_in=True)
            except Unauthorized:
                if not (token or self._owner):
                    raise
        if self._owner is None or SECRET.fullmatch(token):
            return await self.holder(sessions.BrowserSession(token), project)
        if not await request.state.peer.is_owner():
            raise Forbidden(
                "this server has no token, so only the account that runs it may use it; to let "
                "others in, start it with TREEVAULT_TOKEN set, and give them that token"
            )
        return self._owner

    async def holder(self, session: sessions.BrowserSession, project: str) -> Identity:
        """Return the caller whom a secret stands for. With OIDC, the role depends on `project`."""
        token, claims = session
        # Comparing digests hides even a token's length from a caller who measures the time.
        given = _digest(token)
        for digest, caller in self._configured:
            if compare_digest(given, digest):
                return caller
        if named := SECRET.fullmatch(token):
            return await self._look_up(self._named, named["project"], named["name"], token)
        if self.oidc and (claims or _JWT.fullmatch(token)):
            return caller_with(claims or await self.oidc.claims_of(token), self.oidc.rules, project)
        raise Unauthorized(_WRONG)

    async def _look_up(self, read: Callable[..., T], *arguments: Hashable) -> T:
        try:
            return await self._service.cached(read, *arguments)
        except Unauthorized:
            raise
        except TreevaultError as error:
            # The caller may be anyone, so the addresses in the cause go only to the log.
            log.error("a token could not be checked: %s", error)
            raise type(error)("the token cannot be checked; the server's log says why") from None

    def _named(self, project: str, name: str, secret: str) -> Identity:
        # The refusal is the same for every cause, so that it tells no stranger what exists.
        with suppress(ProjectNotFound), self._service.repository(project) as repository:
            if token := use_token(repository, project, name, secret):
                return Identity(token.name, token.role, token.project)
        raise Unauthorized(_WRONG)


def open_oidc(settings: Settings) -> "Oidc | None":
    if settings.oidc_issuer is None:
        return None
    try:
        from treevault_app.server.auth.oidc import Oidc
    except ModuleNotFoundError as error:
        raise InvalidInput(f"OIDC needs {error.name}: pip install 'treevault[oidc]'") from None
    return Oidc(settings, settings.oidc_issuer)


def _authorization(request: Request) -> tuple[str, str]:
    """Return the scheme and the token, which for HTTP Basic is the password."""
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    match scheme.lower():
        case "bearer":
            return "bearer", value.strip()
        case "basic":
            with suppress(ValueError):
                return "basic", b64decode(value).partition(b":")[2].decode()
    return "", ""


def _digest(token: str) -> bytes:
    return sha256(token.encode(errors="surrogatepass")).digest()


def _account_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container may run under a number that has no name.
        return str(os.geteuid())
