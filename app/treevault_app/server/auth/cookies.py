"""The cookie of a browser's session: a token, masked with a key that the root's repository keeps.

Neither the cookie nor the key reveals the token alone, and the cookie is useless once the key is
removed. The token is checked on each request, so revoking it ends its sessions too.
"""

import re
import secrets
import time
from hashlib import shake_256

from starlette.requests import Request

from treevault_schemas.errors import Unauthorized
from treevault_storage.repository import Repository
from treevault_storage.settings import Settings

LIFE_SECONDS = 14 * 24 * 3600
_SESSIONS_PER_TOKEN = 200
_FOLDER = "session/"
_COOKIE = re.compile(r"[0-9a-f]{32}\.([0-9a-f]{2})+")


def cookie_name(request: Request) -> str:
    """Name the cookie by the port, since browsers share cookies among the servers of a host."""
    port = request.headers.get("host", "").rpartition(":")[2]
    return f"treevault-{port}" if re.fullmatch("[0-9]{1,5}", port) else "treevault"


def cookie_of(request: Request) -> str | None:
    cookie = request.cookies.get(cookie_name(request), "")
    return cookie if _COOKIE.fullmatch(cookie) else None


def start_session(root: Repository, token: str, holder: str) -> str:
    """Return a new cookie, and remove the sessions that have expired and `holder`'s oldest."""
    session, key, now = secrets.token_hex(16), secrets.token_hex(32), time.time()

    def start(settings: Settings) -> None:
        kept = 1
        for name, record in sorted(settings.list(_FOLDER).items(), key=lambda s: -s[1]["expires"]):
            kept += record["holder"] == holder
            if record["expires"] < now or (
                record["holder"] == holder and kept > _SESSIONS_PER_TOKEN
            ):
                settings.put(name, None)
        record = {"key": key, "holder": holder, "expires": now + LIFE_SECONDS}
        settings.put(_FOLDER + session, record)

    root.change_settings(start)
    return f"{session}.{_mask(token.encode(), key).hex()}"


def token_behind(root: Repository, cookie: str) -> str:
    session, _, masked = cookie.partition(".")
    record = root.setting(_FOLDER + session)
    if not record or record["expires"] < time.time():
        raise Unauthorized("the session has ended; sign in again")
    return _mask(bytes.fromhex(masked), record["key"]).decode(errors="replace")


def end_session(root: Repository, cookie: str) -> None:
    name = _FOLDER + cookie.partition(".")[0]
    if root.setting(name):  # Anyone may sign out, and a stranger must not make the log grow.
        root.change_settings(lambda settings: settings.put(name, None))


def _mask(data: bytes, key: str) -> bytes:
    pad = shake_256(key.encode()).digest(len(data))
    return bytes(byte ^ mask for byte, mask in zip(data, pad, strict=True))
