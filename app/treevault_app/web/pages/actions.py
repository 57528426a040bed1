"""The forms that tag, label, fork and rename. Each makes one call, and offers the opposite call."""

from collections.abc import Iterable
from typing import Any

from fastapi import APIRouter, Request, Response

from treevault.saving.labels import label_changes
from treevault_app import display
from treevault_app.server.auth.authorize import caller_of
from treevault_app.server.auth.roles import needs
from treevault_app.server.http.routing import Repo
from treevault_app.web.error_pages import PageRoute
from treevault_app.web.forms import Form, number_in
from treevault_app.web.links import url
from treevault_app.web.notices import Undo, result
from treevault_app.web.pinning import PinnedCheckpoint, PinnedRun, check_seen, seen
from treevault_schemas.errors import Conflict, InvalidInput, NotFound
from treevault_schemas.json.strict import parse_json
from treevault_schemas.manifest.content import dumps
from treevault_schemas.runs.checkpoints import Checkpoint, as_ref
from treevault_schemas.runs.refs import Ref, check_tag
from treevault_schemas.runs.trash import digest_of
from treevault_schemas.tree.scalars import decode_meta, encode_meta

router = APIRouter(route_class=PageRoute)


@router.post("/runs/{run}/{at}/tag")
@needs("save")
def tag(request: Request, store: Repo, checkpoint: PinnedCheckpoint, form: Form) -> Response:
    # An undo sends the name exactly as it was, with any spaces at its ends.
    name = check_tag(form["exact_tag"] or form["tag"].strip())
    try:
        holder = store.checkpoint(Ref(checkpoint.run, name))
    except NotFound:
        holder = None
    if holder and holder.id == checkpoint.id:
        raise Conflict(f"{checkpoint.ref} has the tag {name} already")
    check_seen(form, holder and holder.id, f"the tag {name}")
    if holder and not form["move"]:
        raise Conflict(f"step {holder.step} has the tag {name}; move it", option="move")
    store.tag(as_ref(checkpoint), name, holder.step if holder else None)
    if holder:
        message = f"Moved the tag {name} from step {holder.step} to step {checkpoint.step}."
        fields = {"exact_tag": name, "move": 1, **seen(checkpoint.id)}
        undo = Undo(_action(request, holder, "tag"), fields)
    else:
        message = f"Tagged {checkpoint.ref} as {name}."
        undo = Undo(_action(request, checkpoint, "untag"), {"tag": name})
    return result(request, message, _page(request, checkpoint), undo)


@router.post("/runs/{run}/{at}/untag")
@needs("write")
def untag(request: Request, store: Repo, checkpoint: PinnedCheckpoint, form: Form) -> Response:
    name = form["tag"]
    if name not in checkpoint.tags:
        raise Conflict(f"{checkpoint.ref} no longer has the tag {name:.200}; reload the page")
    store.untag(checkpoint.run, name, checkpoint.step)
    undo = Undo(_action(request, checkpoint, "tag"), {"exact_tag": name})
    return result(request, f"Removed the tag {name}.", _page(request, checkpoint), undo)


@router.post("/runs/{run}/{at}/label")
@needs("save")
def label(request: Request, store: Repo, checkpoint: PinnedCheckpoint, form: Form) -> Response:
    metrics, meta = label_changes(*_labels_in(form, caller_of(request).may("write")))
    before = _labels(checkpoint, metrics, meta)
    check_seen(form, before, " or ".join([*metrics, *meta]))
    after = _labels(store.label(as_ref(checkpoint), metrics, meta), metrics, meta)
    changes = [
        f"removed {name}" if value is None else f"set {name} to {display.plain(value):.100}"
        for name, value in (*metrics.items(), *meta.items())
    ]
    undo = Undo(_action(request, checkpoint, "label"), {"json": before, **seen(after)})
    message = f"In {checkpoint.ref}, {' and '.join(changes)}."
    return result(request, message, _page(request, checkpoint), undo)


@router.post("/runs/{run}/{at}/fork")
@needs("save")
def fork(request: Request, store: Repo, checkpoint: PinnedCheckpoint, form: Form) -> Response:
    forked = store.fork(as_ref(checkpoint), form["name"].strip())
    undo = Undo(url(request, "delete", run=forked.run), {"expect": digest_of([forked.id])})
    message = f"Started the run {forked.run} from {checkpoint.ref}."
    return result(request, message, _page(request, forked), undo)


@router.post("/rename")
@needs("write")
def rename(request: Request, store: Repo, found: PinnedRun, form: Form) -> Response:
    name = form["exact_name"] or form["name"].strip()
    store.rename(found.name, name, id=found.id)
    undo = Undo(url(request, "rename", run=name, id=found.id), {"exact_name": found.name})
    return result(request, f"Renamed {found.name} to {name}.", url(request, "runs", name), undo)


def _labels(checkpoint: Checkpoint, names: Iterable[str], keys: Iterable[str]) -> str:
    """Spell the checkpoint's present values of these metrics and meta, as an undo sends them."""
    labels = {
        "metrics": {name: checkpoint.metrics.get(name) for name in names},
        "meta": {key: checkpoint.meta.get(key) for key in keys},
    }
    return dumps(encode_meta(labels)).decode()


def _labels_in(form: Form, may_remove: bool) -> tuple[Any, Any]:
    """Read the metrics and the meta to set, where None removes a name. An undo sends JSON."""
    if form["json"]:
        match decode_meta(parse_json(form["json"], "the labels")):
            case {"metrics": dict(metrics), "meta": dict(meta)}:
                return metrics, meta
        raise InvalidInput("the labels are an object with metrics and meta")
    metric, key = form["metric"].strip(), form["key"].strip()
    if (form["value"] and not metric) or (form["text"] and not key) or not (metric or key):
        raise InvalidInput("name the metric, or the key of the metadata")
    metrics = {metric: number_in(form, "value", float)} if metric else {}
    meta = {key: form["text"] or None} if key else {}
    for name, value in (*metrics.items(), *meta.items()):
        if value is None and not form["remove"]:
            other = ", or tick “Remove”" if may_remove else ""
            raise InvalidInput(f"What should {name:.200} be? Fill that in{other}.")
    return metrics, meta


def _page(request: Request, checkpoint: Checkpoint) -> str:
    return url(request, "runs", checkpoint.run, checkpoint.step)


def _action(request: Request, checkpoint: Checkpoint, name: str) -> str:
    return url(request, "runs", checkpoint.run, checkpoint.step, name, id=checkpoint.id)
