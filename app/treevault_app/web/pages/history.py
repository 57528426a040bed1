"""The history of a run or of the whole vault, newest first."""

from typing import Any

from fastapi import APIRouter, Request, Response

from treevault_app.server.auth.roles import needs
from treevault_app.server.http.routing import Repo
from treevault_app.web.error_pages import PageRoute
from treevault_app.web.render import render

_ROWS = 50
_KINDS = {
    "": "Every event",
    "saved": "Saves and forks",
    "tagged": "Tags",
    "labelled": "Labels",
    "deleted": "Deletions",
    "restored": "Restores",
    "purged": "Purges of the trash",
    "renamed": "Renames",
    "policy_changed": "Retention changes",
    "token_created": "New tokens",
    "token_revoked": "Revoked tokens",
}

router = APIRouter(route_class=PageRoute)


@router.get("/history")
@needs("read")
def history_page(
    request: Request, store: Repo, run: str = "", kind: str = "", actor: str = "", before: str = ""
) -> Response:
    page = store.events(
        run or None,
        before or None,
        _ROWS,
        kind=kind or None,
        actor=actor.strip() or None,
        newest_first=True,
    )
    filters: dict[str, Any] = {"run": run, "kind": kind, "actor": actor, "before": before}
    return render(request, "history.html", page=page, kinds=_KINDS, **filters)
