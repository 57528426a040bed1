"""Templates into pages. Every value is escaped, and errors become pages too."""

from collections.abc import Callable, Coroutine
from functools import partial, wraps
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, urlencode

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from fastapi.routing import APIRoute
from jinja2 import Environment, PackageLoader, StrictUndefined

from treevault.analysis.places import is_container, label
from treevault_app import display
from treevault_schemas.errors import InvalidInput, TreevaultError


def url(*parts: object, **query: object) -> str:
    """A link with each part quoted, and without the empty parameters.

    >>> url("runs", "50% #1", q="a&b", after=None)
    '/runs/50%25%20%231?q=a%26b'
    """
    given = {name: value for name, value in query.items() if value not in (None, "")}
    path = "/" + "/".join(quote(str(part), safe="") for part in parts)
    return f"{path}?{urlencode(given, errors='backslashreplace')}" if given else path


_templates = Environment(
    loader=PackageLoader("treevault_app.web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals.update(url=url, label=label, is_container=is_container, saving=display.saving)
_templates.filters.update(
    size=display.size,
    number=display.number,
    percent=display.percent,
    counted=display.counted,
    moment=display.moment,
    plain=display.plain,
    rules=display.rules,
)


def render(template: str, status: int = 200, /, **values: Any) -> HTMLResponse:
    # Metadata and attribute names may hold lone surrogates, which UTF-8 cannot.
    page = _templates.get_template(template).render(values).encode(errors="backslashreplace")
    return HTMLResponse(page, status, headers={"Cache-Control": "private, no-cache"})


def long_job(page: Callable[..., Response]) -> Callable[..., Coroutine[Any, Any, Response]]:
    """Keeps a page that may read whole checkpoints from holding up saves. It takes `request`."""

    @wraps(page)
    async def wait_for_a_turn(**values: Any) -> Response:
        reply: Response = await values["request"].app.state.capacity.long(partial(page, **values))
        return reply

    return wait_for_a_turn


class PageRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_or_explain(request: Request) -> Response:
            try:
                return await handle(request)
            except RequestValidationError as error:
                fault = error.errors()[0]
                return _error_page(InvalidInput(f"{fault['loc'][-1]}: {fault['msg']}"))
            except TreevaultError as error:
                return _error_page(error)

        return handle_or_explain


def _error_page(error: TreevaultError) -> HTMLResponse:
    title = HTTPStatus(error.status).phrase if error.status == 404 else error.code.replace("_", " ")
    return render("error.html", error.status, title=title.capitalize(), message=str(error))
