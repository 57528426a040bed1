"""A failure as a page, for a browser."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from fastapi.routing import APIRoute

from treevault_app.server.auth.authorize import base_path, caller_of, project_of
from treevault_app.server.http.errors import problem_of
from treevault_app.web.links import here, path_parts, url
from treevault_app.web.render import render
from treevault_schemas.errors import TreevaultError

_TITLES = {403: "Not allowed", 404: "Not found", 422: "That cannot be done"}


def error_page(request: Request, status: int, code: str, detail: str) -> Response:
    """Explain a failure. A visitor who has no valid token gets the sign-in page in its place."""
    if status == 401:
        following = here(request) if request.method == "GET" else ""
        return render(request, "sign_in.html", status, next=following, fault=None)
    if code == "no_route" and "" in path_parts(request):  # A trailing or a doubled slash.
        return RedirectResponse(here(request))
    caller, ways = caller_of(request), {"All runs": url(request)}
    if caller.may("read") and not caller.may("service") and caller.project != project_of(request):
        home = base_path(request, caller.project) + "/"
        if caller.signed_in and not project_of(request) and not any(path_parts(request)):
            return RedirectResponse(home)
        ways = {f"Open the project {caller.project}" if caller.project else "All runs": home}
    title = _TITLES.get(status, code.replace("_", " ").capitalize())
    detail = "There is no page at this address." if code == "no_route" else detail
    return render(
        request, "error.html", status, title=title, message=detail, status=status, ways=ways
    )


class PageRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_or_explain(request: Request) -> Response:
            try:
                return await handle(request)
            except (RequestValidationError, TreevaultError) as error:
                problem = problem_of(error)
                return error_page(request, problem.status_code, problem.code, problem.detail)

        return handle_or_explain
