"""What a visitor can do to a checkpoint or a run. Each form makes one call and shows the result."""

from fastapi import APIRouter, Request, Response

from treevault_app.server.auth.roles import needs
from treevault_app.server.http.routing import Repo
from treevault_app.web.errors import PageRoute
from treevault_app.web.forms import Form, number_in
from treevault_app.web.links import redirect
from treevault_app.web.pinning import PinnedRef
from treevault_app.web.trash import offer_undo
from treevault_schemas.errors import Conflict, InvalidInput
from treevault_schemas.store import ANYWHERE

router = APIRouter(route_class=PageRoute)


@router.post("/runs/{run}/{at}/tag")
@needs("save")
def tag(request: Request, store: Repo, ref: PinnedRef, form: Form) -> Response:
    store.tag(ref, form["tag"].strip(), ANYWHERE if form["move"] else None)
    return redirect(request, "runs", *ref)


@router.post("/runs/{run}/{at}/untag")
@needs("write")
def untag(request: Request, store: Repo, ref: PinnedRef, form: Form) -> Response:
    if form["tag"] not in store.checkpoint(ref).tags:
        raise Conflict(f"{ref} no longer has the tag {form['tag']!r:.200}; reload the page")
    store.untag(ref.run, form["tag"])
    return redirect(request, "runs", *ref)


@router.post("/runs/{run}/{at}/label")
@needs("save")
def label(request: Request, store: Repo, ref: PinnedRef, form: Form) -> Response:
    metric, key = form["metric"].strip(), form["key"].strip()
    if (form["value"] and not metric) or (form["text"] and not key) or not (metric or key):
        raise InvalidInput("name the metric, or the key of the metadata")
    metrics = {metric: number_in(form, "value", float)} if metric else {}
    store.label(ref, metrics, {key: form["text"] or None} if key else {})
    return redirect(request, "runs", *ref)


@router.post("/runs/{run}/{at}/fork")
@needs("save")
def fork(request: Request, store: Repo, ref: PinnedRef, form: Form) -> Response:
    forked = store.fork(ref, form["name"].strip())
    return redirect(request, "runs", forked.run, forked.step)


@router.post("/runs/{run}/{at}/rollback")
@needs("write")
def rollback(request: Request, store: Repo, ref: PinnedRef, form: Form) -> Response:
    if store.rollback(ref, bool(form["force"])):
        return offer_undo(request, store, ref.run)
    return redirect(request, "runs", ref.run)


@router.post("/runs/{run}/{at}/delete")
@needs("write")
def delete(request: Request, store: Repo, ref: PinnedRef, id: str, form: Form) -> Response:
    store.delete([ref._replace(at=f"{ref.at}@{id}")], bool(form["force"]))
    return offer_undo(request, store, ref.run)


@router.post("/rename")
@needs("write")
def rename(request: Request, store: Repo, run: str, form: Form) -> Response:
    store.rename(run, form["name"].strip())
    return redirect(request, "runs", form["name"].strip())


@router.post("/delete")
@needs("write")
def delete_run(request: Request, store: Repo, run: str, form: Form) -> Response:
    store.delete_run(run, bool(form["force"]))
    return offer_undo(request, store, run)
