"""The forms that put checkpoints in the trash, the trash's page, and restoring from it."""

from collections.abc import Callable, Iterable
from functools import partial

from fastapi import APIRouter, Request, Response

from treevault_app import display
from treevault_app.server.auth.roles import needs
from treevault_app.server.http.routing import Repo
from treevault_app.web.error_pages import PageRoute
from treevault_app.web.forms import Form, number_in
from treevault_app.web.links import url
from treevault_app.web.notices import Undo, result, trashed
from treevault_app.web.pinning import PinnedCheckpoint, PinnedRun, check_seen, seen
from treevault_app.web.render import render
from treevault_app.web.tables import Count, Paged
from treevault_schemas.errors import Conflict, InvalidInput
from treevault_schemas.runs.checkpoints import Checkpoint, as_ref
from treevault_schemas.runs.refs import LATEST, Ref, parse_checkpoint_ref
from treevault_schemas.runs.trash import digest_of
from treevault_schemas.store import Store, every_item

_ROWS = 20
_MOST_UNDONE = 1000
"""The undo of a restore lists its checkpoints in a form, so a larger restore offers none."""

router = APIRouter(route_class=PageRoute)


@router.get("/removal")
@needs("read")
def removal_page(
    request: Request, store: Repo, found: PinnedRun, after: int = -1, only: int | None = None
) -> Response:
    """Tell a dialog which checkpoints it would remove, and give it their digest to send back."""
    if only is None:
        checkpoints = _after(store, found.name, after)
    else:
        checkpoints = [store.checkpoint(Ref(found.name, only))]
    fields = {"expect": digest_of(each.id for each in checkpoints), **seen(_tags(checkpoints))}
    target = store.checkpoint(Ref(found.name, after)) if after >= 0 else None
    return render(request, "removal.html", checkpoints=checkpoints, fields=fields, target=target)


@router.post("/runs/{run}/{at}/rollback")
@needs("write")
def rollback(request: Request, store: Repo, checkpoint: PinnedCheckpoint, form: Form) -> Response:
    force = _force(form, lambda: _after(store, checkpoint.run, checkpoint.step))
    removed = store.rollback(as_ref(checkpoint), force, expect=form["expect"])
    if removed:
        return trashed(request, store, removed, _described(removed))
    next = url(request, "runs", checkpoint.run)
    return result(request, f"{checkpoint.ref} is the latest. Nothing was removed.", next)


@router.post("/delete-checkpoints")
@needs("write")
def delete(request: Request, store: Repo, form: Form) -> Response:
    """`refs` has a pinned ref on each line."""
    if not (refs := list(map(parse_checkpoint_ref, form["refs"].splitlines()))):
        raise InvalidInput("the form names no checkpoint")
    # Unpinned, so that it is `delete` that refuses a step which has been overwritten.
    force = _force(form, lambda: (store.checkpoint(ref.unpinned()[0]) for ref in refs))
    removed = store.delete(refs, force)
    return trashed(request, store, removed, _described(removed))


@router.post("/delete")
@needs("write")
def delete_run(request: Request, store: Repo, found: PinnedRun, form: Form) -> Response:
    force = _force(form, lambda: _after(store, found.name, -1))
    removed = store.delete_run(found.name, force, id=found.id, expect=form["expect"])
    what = f"The run {found.name}, with {display.counted(len(removed), 'checkpoint')},"
    return trashed(request, store, removed, what)


@router.get("/trash")
@needs("read")
def trash_page(request: Request, store: Repo, run: str | None = None, start: Count = 0) -> Response:
    page = Paged(store.trash(run)[::-1], start, _ROWS)
    return render(request, "trash.html", run=run, page=page)


@router.post("/undelete")
@needs("write")
def undelete(request: Request, store: Repo, run: str, deletion: int, form: Form) -> Response:
    step, force = number_in(form, "step", int), bool(form["force"])
    found = next((each for each in store.trash(run) if each.id == deletion), None)
    if found is None:
        raise Conflict("these checkpoints are no longer in the trash; the history says why")
    if step not in (None, *(checkpoint.step for checkpoint in found.checkpoints)):
        raise Conflict(f"this deletion does not have a step {step}")
    ref, name = Ref(run, LATEST if step is None else step), form["name"].strip() or None
    restored = store.undelete(ref, force, deletion=deletion, name=name)
    fields = {"refs": "\n".join(checkpoint.pinned for checkpoint in restored), "force": 1}
    fields |= seen(_tags(restored))
    # Deleting them again would not bring back a checkpoint that they have displaced.
    is_simple = not force and found.cause != "overwrite" and len(restored) <= _MOST_UNDONE
    undo = Undo(url(request, "delete-checkpoints"), fields) if is_simple else None
    page = url(request, "runs", restored[0].run)
    return result(request, f"{_described(restored)} came back from the trash.", page, undo)


def _after(store: Store, run: str, step: int) -> list[Checkpoint]:
    every = every_item(partial(store.checkpoints, run, limit=10_000))
    return [checkpoint for checkpoint in every if checkpoint.step > step]


def _force(form: Form, removed: Callable[[], Iterable[Checkpoint]]) -> bool:
    """Read the box “Force”, which covers only the tags that the form showed."""
    if form["force"]:
        check_seen(form, _tags(removed()), "the tags on these checkpoints")
    return bool(form["force"])


def _tags(checkpoints: Iterable[Checkpoint]) -> list[tuple[int, str]]:
    return sorted((checkpoint.step, tag) for checkpoint in checkpoints for tag in checkpoint.tags)


def _described(checkpoints: list[Checkpoint]) -> str:
    first = checkpoints[0]
    return f"{len(checkpoints):,} checkpoints of {first.run}" if checkpoints[1:] else first.ref
