"""The addresses in a page. Each starts with the proxy's prefix and the project of its request."""

from collections.abc import Mapping
from urllib.parse import quote, urlencode

from fastapi import Request
from fastapi.responses import RedirectResponse

from treevault_app.server.auth.authorize import base_path


def address(base: str, parts: tuple[object, ...], query: Mapping[str, object]) -> str:
    """Make an address. Quote each part, leave out empty parameters, and repeat a list's.

    >>> address("/p/nlp", ("runs", "50% #1"), {"q": "a&b", "start": None, "log": ["x", "y"]})
    '/p/nlp/runs/50%25%20%231?q=a%26b&log=x&log=y'
    """
    given = {name: value for name, value in query.items() if value not in (None, "", [])}
    path = f"{base}/" + "/".join(quote(str(part), safe="") for part in parts)
    return f"{path}?{urlencode(given, True, errors='backslashreplace')}" if given else path


def url(request: Request, /, *parts: object, **query: object) -> str:
    return address(base_path(request), parts, query)


def here(request: Request, /, **changes: object) -> str:
    """Link to the requested page with some parameters changed. None removes one."""
    query = {name: request.query_params.getlist(name) for name in request.query_params}
    return url(request, *filter(None, path_parts(request)), **query | changes)


def path_parts(request: Request) -> list[str]:
    path: str = request.scope["path"]
    return path.removeprefix(base_path(request)).split("/")[1:]


def redirect(request: Request, /, *parts: object, **query: object) -> RedirectResponse:
    return RedirectResponse(url(request, *parts, **query), 303)
