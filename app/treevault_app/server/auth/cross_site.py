"""Refusing requests from other sites' pages, to which a browser would add the user's session."""

from urllib.parse import urlsplit

from starlette.datastructures import Headers

from treevault_app.server.settings import Settings, is_loopback
from treevault_schemas.errors import Forbidden


def check_site(settings: Settings, method: str, headers: Headers) -> None:
    """Raise unless the request comes from a program, from our own pages, or by following a link."""
    host, origin = headers.get("host", "").lower(), headers.get("origin")
    name, public = _host_name(f"//{host}"), settings.public_names
    if is_loopback(settings.host) and not is_loopback(name) and name not in public:
        raise Forbidden(
            f"the Host {host!r:.100} is not this machine; behind a proxy, "
            "list its name in TREEVAULT_ALLOWED_HOSTS"
        )
    # Browsers state the site only over HTTPS and on loopback, so the Origin counts too.
    site = headers.get("sec-fetch-site")
    by_link = method == "GET" and headers.get("sec-fetch-dest") == "document"
    if site in ("cross-site", "same-site") and not by_link:
        raise Forbidden("pages from other sites may link to this server, but not use it")
    if origin is None or site == "same-origin":
        return
    if origin.lower().partition("://")[2] != host and _host_name(origin) not in public:
        raise Forbidden(f"pages from the Origin {origin!r:.100} may not use this server")


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
