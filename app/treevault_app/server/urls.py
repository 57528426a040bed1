"""A request's URL, taken apart into the proxy's prefix, the project and the route's own path."""

import re
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from starlette.datastructures import Headers
from starlette.types import Scope

from treevault.projects.registry import PROJECT_NAME
from treevault_schemas.errors import InvalidInput

PREFIX = re.compile(r"(/[\w~@+-][\w~@+.-]*)*", re.ASCII)
_PROJECT = re.compile(rf"/p/({PROJECT_NAME.pattern})(/.*)?", re.DOTALL)
_FILE_NAME = re.compile(rb"(/checkpoints/[^/]+/files/).*")


class Place(NamedTuple):
    """The part of a URL before the route's own path. `project` is "" for the root."""

    prefix: str = ""
    project: str = ""

    @property
    def base_path(self) -> str:
        return self.prefix + (self.project and f"/p/{self.project}")


def locate(scope: Scope, headers: Headers, prefix: str) -> Place:
    """Find the request's place, and set `root_path` so that the routes see only the rest."""
    path = scope["path"]
    if stripped := headers.get("x-forwarded-prefix", "").rstrip("/"):
        if not PREFIX.fullmatch(stripped):
            raise InvalidInput(f"the X-Forwarded-Prefix {stripped!r:.100} is no plain path")
        prefix = prefix or stripped
    elif f"{path}/".startswith(f"{prefix}/"):
        path = path.removeprefix(prefix)
    found = _PROJECT.fullmatch(path)
    place = Place(prefix, found[1] if found else "")
    path = (found[2] if found else path) or "/"
    _check_text(scope, path)
    scope["root_path"], scope["path"] = place.base_path, place.base_path + path
    return place


def project_in(path: str) -> str:
    """
    >>> project_in("/p/vision/runs"), project_in("/runs")
    ('vision', '')
    """
    return found[1] if (found := _PROJECT.fullmatch(path)) else ""


def _check_text(scope: Scope, path: str) -> None:
    """Refuse a URL that decoding would quietly turn into another name."""
    raw_path, query = scope["raw_path"], scope["query_string"]
    try:
        query.decode("ascii")
        unquote_to_bytes(raw_path + b"?" + query).decode()
    except UnicodeDecodeError:
        raise InvalidInput("a URL holds text as percent-encoded UTF-8") from None
    if b"%2f" in _FILE_NAME.sub(rb"\1", raw_path).lower() and path.startswith("/v1/runs/"):
        raise InvalidInput("a run name or a tag cannot hold '/'")
