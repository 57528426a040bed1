"""The reply to a form: what it did, how to undo that, and the page to show next.

The reply is a notice, which `actions.js` carries to the next page. So no replica keeps anything,
and no address can make a page claim that something was done.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fastapi import Request, Response

from treevault_app.server.auth.authorize import caller_of
from treevault_app.web.links import url
from treevault_app.web.render import render
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.trash import Deletion
from treevault_schemas.store import Store


class Undo(NamedTuple):
    """The form that takes an action back. Like any form, it names the ids that it means."""

    action: str
    fields: Mapping[str, object]


def result(
    request: Request, message: str, next: str, undo: Undo | None = None, status: int = 200
) -> Response:
    is_offered = caller_of(request).may("write") and not is_undo(request)
    undo = undo if is_offered else None
    return render(request, "result.html", status, message=message, next=next, undo=undo)


def is_undo(request: Request) -> bool:
    return "undo" in request.query_params


def deletion_of(store: Store, removed: Sequence[Checkpoint]) -> Deletion | None:
    """Find the deletion that a call made, from the checkpoints that the call returned."""
    for deletion in reversed(store.trash(removed[0].run) if removed else []):
        if any(checkpoint.id == removed[0].id for checkpoint in deletion.checkpoints):
            return deletion
    return None


def trashed(request: Request, store: Store, removed: Sequence[Checkpoint], what: str) -> Response:
    """Report a deletion on its run's page or, if nothing is left of the run, on the list."""
    run, deletion = removed[0].run, deletion_of(store, removed)
    next = url(request, "runs", run) if store.checkpoints(run, limit=1).items else url(request)
    undo = Undo(url(request, "undelete", run=run, deletion=deletion.id), {}) if deletion else None
    return result(request, f"{what} went to the trash.", next, undo)
