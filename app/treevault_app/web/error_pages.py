"""Failures as pages, for a browser."""

from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from anyio import to_thread
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from fastapi.routing import APIRoute

from treevault_app.server.auth.authorize import base_path, caller_of, project_of, repository_of
from treevault_app.server.http.errors import problem_of
from treevault_app.web.links import here, path_parts, url
from treevault_app.web.notices import is_undo
from treevault_app.web.render import render
from treevault_schemas.errors import Conflict, NotFound, TreevaultError
from treevault_schemas.store import Store

_TITLES = {403: "Not allowed", 404: "Not found", 422: "That cannot be done"}


_CONTROLS = {
    "force": "tick “Force” to go ahead",
    "move": "tick “Move it here” to take it",
    "name": "fill in “Restore as” to give the deleted run another name",
}
"""What to do on the page, for each option that the library's refusals name."""


def error_page(
    request: Request, status: int, code: str, detail: str, ways: dict[str, str] | None = None
) -> Response:
    """Explain a failure, with links that lead on. A visitor without a token is asked to sign in."""
    if status == 401:
        following = here(request) if request.method == "GET" else ""
        return render(request, "sign_in.html", status, next=following, fault=None)
    if code == "no_route" and "" in path_parts(request):  # A trailing or a doubled slash.
        return RedirectResponse(here(request))
    caller, ways = caller_of(request), (ways or {}) | {"All runs": url(request)}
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
    """A route whose failures are pages that speak of the page's own controls."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_or_explain(request: Request) -> Response:
            try:
                return await handle(request)
            except (RequestValidationError, TreevaultError) as error:
                problem = problem_of(error)
                detail, ways = _reworded(request, error) or problem.detail, None
                if isinstance(error, NotFound) and (run := _run_of(request)):
                    store = await repository_of(request)
                    if found := await to_thread.run_sync(_whereabouts, request, store, run):
                        detail, ways = found
                return error_page(request, problem.status_code, problem.code, detail, ways)

        return handle_or_explain


def _reworded(request: Request, error: Exception) -> str | None:
    """Replace the advice about an option, which follows a message's last semicolon."""
    cause = str(error).rsplit("; ", 1)[0]
    control = _CONTROLS.get(error.option or "") if isinstance(error, TreevaultError) else None
    if is_undo(request) and (control or isinstance(error, Conflict)):  # An undo has no controls.
        return f"This can no longer be undone from here: {cause}"
    return control and f"{cause}; {control}"


def _run_of(request: Request) -> str | None:
    return request.path_params.get("run") or request.query_params.get("run")


def _whereabouts(request: Request, store: Store, run: str) -> tuple[str, dict[str, str]] | None:
    """Say where a run has gone, with a link, if it was renamed or is in the trash."""
    with suppress(NotFound):
        if (name := store.run(run).name) == run:
            return None
        step = [request.path_params["at"]] if "at" in request.path_params else []
        link = url(request, "runs", name, *step, path=request.query_params.get("path"))
        return f"{run} has been renamed to {name}.", {f"Open {name}": link}
    if store.trash(run):
        return f"{run} has been deleted.", {"Open its trash": url(request, "trash", run=run)}
    return None
