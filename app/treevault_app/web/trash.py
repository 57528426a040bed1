"""The trash, and the offer to undo a deletion.

A page names a deletion by its run and its time, so that it never brings back a later one.
"""

from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response

from treevault_app.server.auth.roles import needs
from treevault_app.server.http.routing import Repo
from treevault_app.web.errors import PageRoute
from treevault_app.web.forms import Form, number_in
from treevault_app.web.links import redirect
from treevault_app.web.render import render
from treevault_app.web.tables import Count, Paged
from treevault_schemas.errors import Conflict
from treevault_schemas.runs.refs import LATEST, Ref
from treevault_schemas.runs.trash import Deletion
from treevault_schemas.store import Store

_ROWS = 20

router = APIRouter(route_class=PageRoute)


@router.get("/trash")
@needs("read")
def trash_page(request: Request, store: Repo, run: str | None = None, start: Count = 0) -> Response:
    deletions = store.trash(run)
    last = {deletion.run: deletion.deleted for deletion in deletions}
    page = Paged(deletions[::-1], start, _ROWS)
    return render(request, "trash.html", run=run, page=page, last=last)


@router.post("/undelete")
@needs("write")
def undelete(request: Request, store: Repo, run: str, deleted: str, form: Form) -> Response:
    step = number_in(form, "step", int)
    ref = Ref(run, LATEST if step is None else step)
    holders = [
        deletion.deleted.isoformat()
        for deletion in store.trash(run)
        if step is None or step in [each.step for each in deletion.checkpoints]
    ]
    if deleted not in holders:
        what = "any checkpoint" if step is None else f"a step {step}"
        raise Conflict(f"the trash does not have {what} from this deletion")
    if deleted != holders[-1]:
        raise Conflict("a later deletion of this run has to be restored first")
    store.undelete(ref, bool(form["force"]))
    return redirect(request, "runs", run)


def offer_undo(request: Request, store: Store, run: str) -> Response:
    """Go to the run, or to the list if nothing is left of it, with a button for the undo."""
    undo = [f"{run}@{deletion.deleted.isoformat()}" for deletion in store.trash(run)[-1:]]
    parts = ("runs", run) if store.checkpoints(run, limit=1).items else ()
    return redirect(request, *parts, undo=undo)


def _offered(request: Request, store: Repo) -> Deletion | None:
    run, _, deleted = request.query_params.get("undo", "").partition("@")
    deletions = store.trash(run) if run else []
    return next((each for each in deletions if each.deleted.isoformat() == deleted), None)


Undoable = Annotated[Deletion | None, Depends(_offered)]
"""This is the deletion that `offer_undo` named, for as long as it is in the trash."""
