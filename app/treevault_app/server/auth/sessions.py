"""A browser's session: its cookie, and its record in the root's repository.

The cookie holds a secret, masked with a key that the record keeps, so neither reveals the secret
alone. The secret is the token that was typed, which each request checks again, so revoking a token
ends its sessions. After an OIDC sign-in the secret is random, and the record has the claims.
"""

import re
import secrets
import time
from hashlib import sha256, shake_256
from typing import NamedTuple

from anyio import to_thread
from starlette.requests import Request
from starlette.responses import Response

from treevault_app.server.auth.roles import Identity
from treevault_schemas.errors import Unauthorized
from treevault_schemas.tree.scalars import Json
from treevault_storage.repository import Repository
from treevault_storage.settings import StoredSettings

LIFE_SECONDS = 14 * 24 * 3600
_OIDC_LIFE_SECONDS = 12 * 3600
"""The provider is asked only at sign-in, so a person who has left keeps access this long."""
_SESSIONS_PER_HOLDER = 200
_FOLDER = "session/"
_COOKIE = re.compile(r"[0-9a-f]{32}\.([0-9a-f]{2})+")


class BrowserSession(NamedTuple):
    secret: str
    claims: Json = None

    @property
    def seconds(self) -> int:
        return _OIDC_LIFE_SECONDS if self.claims else LIFE_SECONDS


async def sign_in(
    request: Request, reply: Response, caller: Identity, session: BrowserSession
) -> None:
    """Start a session for a caller who has been authenticated, and set its cookie on `reply`."""
    await _end_current(request)
    root, holder = request.app.state.service.root, f"{caller.project}/{caller.name}"
    cookie = await to_thread.run_sync(start_session, root, session, holder)
    set_cookie(request, reply, cookie, session.seconds)


async def sign_out(request: Request, reply: Response) -> None:
    """End the request's session, if it has one."""
    await _end_current(request)
    set_cookie(request, reply, "", 0)


def cookie_name(request: Request, suffix: str = "") -> str:
    """Name a cookie by the port, since browsers share cookies among the servers of a host."""
    port = request.headers.get("host", "").rpartition(":")[2]
    return (f"treevault-{port}" if re.fullmatch("[0-9]{1,5}", port) else "treevault") + suffix


def set_cookie(
    request: Request, reply: Response, value: str, seconds: int, suffix: str = ""
) -> None:
    path = request.state.exchange.place.prefix or "/"
    name, secure = cookie_name(request, suffix), browser_scheme(request) == "https"
    reply.set_cookie(name, value, seconds, path=path, secure=secure, httponly=True, samesite="lax")


def browser_scheme(request: Request) -> str:
    """Return the scheme that the browser uses. Behind a proxy, only a header tells."""
    told = request.headers.get("origin"), request.headers.get("x-forwarded-proto")
    secure = any(text and text.startswith("https") for text in (*told, request.scope["scheme"]))
    return "https" if secure else "http"


def cookie_of(request: Request) -> str | None:
    cookie = request.cookies.get(cookie_name(request), "")
    return cookie if _COOKIE.fullmatch(cookie) else None


def start_session(root: Repository, session: BrowserSession, holder: str) -> str:
    """Return a new cookie. Expired sessions are removed, and so are the holder's oldest."""
    id, key, now = secrets.token_hex(16), secrets.token_hex(32), time.time()
    new = {"key": key, "holder": holder, "expires": now + session.seconds}
    if session.claims:
        # Reading the repository must not be enough to make up a cookie.
        new |= {"claims": session.claims, "hash": _hash(session.secret)}

    def start(settings: StoredSettings) -> None:
        held = 1
        for name, record in sorted(settings.list(_FOLDER).items(), key=lambda s: -s[1]["expires"]):
            same = record["holder"] == holder
            held += same
            if record["expires"] < now or (same and held > _SESSIONS_PER_HOLDER):
                settings.put(name, None)
        settings.put(_FOLDER + id, new)

    root.change_settings(start)
    return f"{id}.{_mask(session.secret.encode(), key).hex()}"


def find_session(root: Repository, cookie: str) -> BrowserSession:
    id, _, masked = cookie.partition(".")
    record = root.setting(_FOLDER + id)
    if record and record["expires"] >= time.time():
        secret = _mask(bytes.fromhex(masked), record["key"]).decode(errors="replace")
        if "claims" not in record or record["hash"] == _hash(secret):
            return BrowserSession(secret, record.get("claims"))
    raise Unauthorized("the session has ended; sign in again")


async def _end_current(request: Request) -> None:
    if cookie := cookie_of(request):
        service = request.app.state.service
        await to_thread.run_sync(_end, service.root, _FOLDER + cookie.partition(".")[0])
        service.forget()


def _end(root: Repository, name: str) -> None:
    if root.setting(name):  # Anyone may sign out, and a stranger must not make the log grow.
        root.change_settings(lambda settings: settings.put(name, None))


def _hash(secret: str) -> str:
    return sha256(secret.encode()).hexdigest()


def _mask(data: bytes, key: str) -> bytes:
    pad = shake_256(key.encode()).digest(len(data))
    return bytes(byte ^ mask for byte, mask in zip(data, pad, strict=True))
