"""Who may ask for what: the Host and Origin checks, and the two tokens."""

import re
from base64 import b64decode
from hashlib import sha256
from hmac import compare_digest
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from treevault_app.server.settings import Settings, is_loopback
from treevault_schemas.errors import Forbidden, Unauthorized

_READS = re.compile(
    r"(GET|HEAD) .*|POST /v1/blobs/read|(PUT /v1/leases|DELETE /v1/holds)/\w+"
    r"|POST /v1/holds/\w+/renew",
    re.DOTALL,
)


class Access:
    def __init__(self, settings: Settings) -> None:
        self._names = settings.public_names
        self._local = is_loopback(settings.host)
        self._open = settings.token is None and not settings.needs_token
        self._write, self._read = (
            token and sha256(token.encode()).digest()
            for token in (settings.token, settings.read_token)
        )

    def admit(self, method: str, path: str, headers: Headers) -> bool:
        """Refuse the request, or say whether its sender may also write."""
        self._check_site(headers)
        if self._open or path == "/healthz":
            return self._open
        # Digests, so that the time taken does not even tell a token's length.
        given = sha256(_token(headers.get("authorization", ""))).digest()
        if self._write and compare_digest(given, self._write):
            return True
        if not (self._read and compare_digest(given, self._read)):
            raise Unauthorized(
                "the token is absent or wrong: set TREEVAULT_TOKEN, send it as 'Authorization: "
                "Bearer <token>', or give it to a browser as the password"
            )
        if not _READS.fullmatch(f"{method} {path}"):
            raise Forbidden("this token is read-only")
        return False

    def _check_site(self, headers: Headers) -> None:
        """A browser sends a page's requests wherever the page says, with any password it knows."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        name = _name(f"//{host}")
        if self._local and not is_loopback(name) and name not in self._names:
            raise Forbidden(
                f"the Host {host!r:.100} is not this machine; behind a proxy, "
                "list its name in TREEVAULT_ALLOWED_HOSTS"
            )
        if origin is not None:
            if origin.lower().partition("://")[2] != host and _name(origin) not in self._names:
                raise Forbidden(f"pages from the Origin {origin!r:.100} may not use this server")
        elif (
            headers.get("sec-fetch-site") in ("cross-site", "same-site")
            and headers.get("sec-fetch-dest") != "document"
        ):
            raise Forbidden("pages from other sites may link to this server, but not load from it")


def _name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _token(authorization: str) -> bytes:
    """A bearer token, or the password of HTTP Basic, with which browsers sign in."""
    scheme, _, value = authorization.partition(" ")
    if scheme.lower() == "bearer":
        return value.strip().encode()
    try:
        return b64decode(value).partition(b":")[2] if scheme.lower() == "basic" else b""
    except ValueError:
        return b""
