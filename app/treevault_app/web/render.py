"""Rendering templates, with every value escaped."""

from collections.abc import Callable, Coroutine, Mapping
from datetime import UTC, datetime
from functools import partial, wraps
from typing import Any

from fastapi import Request, Response
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from treevault.analysis.places import is_container, label
from treevault_app import display
from treevault_app.server.auth.authorize import base_path, caller_of, project_of
from treevault_app.web import links
from treevault_schemas.errors import shorten

_templates = Environment(
    loader=PackageLoader("treevault_app.web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals.update(
    now=partial(datetime.now, UTC),
    label=label,
    is_container=is_container,
    saving=display.saving,
    removals=display.REMOVALS,
)
_templates.filters.update(
    commas="{:,}".format,
    counted=display.counted,
    digits_for=display.digits_for,
    exact=display.exact,
    happening=display.happening,
    moment=display.moment,
    name=display.name,
    number=display.number,
    onset=display.onset,
    percent=display.percent,
    plain=display.plain,
    rules=display.rules,
    shorten=shorten,
    size=display.size,
    steps=display.steps,
    transition=display.transition,
)


def render(
    request: Request,
    template: str,
    status: int = 200,
    /,
    pinned: Mapping[str, str] | None = None,
    **values: Any,
) -> HTMLResponse:
    """Fill a template. `pinned` replaces parameters in every link from the page to itself."""
    pinned = pinned or {}
    given = [item for item in request.query_params.multi_items() if item[0] not in pinned]
    page = _templates.get_template(template).render(
        url=partial(links.url, request),
        here=partial(links.here, request, **pinned),
        pinned=pinned,
        parameters=[*given, *pinned.items()],
        root=base_path(request, ""),
        project=project_of(request),
        visitor=caller_of(request),
        has_oidc=bool(request.app.state.settings.oidc_issuer),
        has_tokens=bool(request.app.state.settings.token or project_of(request)),
        **values,
    )
    # Metadata and attribute names may hold lone surrogates, which UTF-8 cannot.
    body = page.encode(errors="backslashreplace")
    return HTMLResponse(body, status, headers={"Cache-Control": "no-store"})


def long_job(page: Callable[..., Response]) -> Callable[..., Coroutine[Any, Any, Response]]:
    """Queue a page that may read whole checkpoints, so that it does not hold up saves.

    The page must have a parameter named `request`.
    """

    @wraps(page)
    async def wait_for_a_turn(**values: Any) -> Response:
        reply: Response = await values["request"].app.state.capacity.long(partial(page, **values))
        return reply

    return wait_for_a_turn
