"""A run's retention: its rules, a preview of what other rules would remove, and setting them."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, cast

from fastapi import APIRouter, Request, Response

from treevault_app import display
from treevault_app.server.auth.authorize import caller_of
from treevault_app.server.auth.roles import needs
from treevault_app.server.http.routing import Repo
from treevault_app.web.error_pages import PageRoute
from treevault_app.web.forms import Form, number_in
from treevault_app.web.links import url
from treevault_app.web.notices import Undo, deletion_of, result
from treevault_app.web.pinning import PinnedRun, check_seen, seen
from treevault_app.web.render import render
from treevault_app.web.tables import Count, Paged
from treevault_schemas.errors import Conflict, InvalidInput, did_you_mean
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.listing import Run
from treevault_schemas.runs.refs import Ref
from treevault_schemas.runs.retention import Retention, Rules, best_mode
from treevault_schemas.runs.trash import digest_of

_ROWS = 20

router = APIRouter(route_class=PageRoute)


@router.get("/retention")
@needs("read")
def retention_page(
    request: Request, store: Repo, found: PinnedRun, preview: bool = False, start: Count = 0
) -> Response:
    page = partial(render, request, "retention.html", run=found.name, summary=found)
    if not (preview and caller_of(request).may("write")):
        return page(typed=asdict(found.retention) | {"mode": ""}, proposed=None, fault=None)
    typed = request.query_params
    try:
        proposed = _policy_in(typed, found)
        listed = store.set_retention(found.name, _rules(proposed), dry_run=True)
    except InvalidInput as error:
        return page(error.status, typed=typed, proposed=None, fault=str(error))
    removed = _whole(listed)
    expect = digest_of(each.id for each in listed)
    return page(
        typed=typed,
        proposed=proposed,
        fields={**_rules(proposed), **seen(found.retention), "expect": expect},
        thinned=len(listed) - len(removed),
        page=Paged(removed, start, _ROWS),
        fault=None,
    )


@router.post("/retention")
@needs("write")
def set_retention(request: Request, store: Repo, found: PinnedRun, form: Form) -> Response:
    run, policy = found.name, _policy_in(form, found)
    try:
        check_seen(form, found.retention, "the run's retention")
        listed = store.set_retention(run, _rules(policy), id=found.id, expect=form["expect"])
    except Conflict:
        message = (
            "The run has changed since that preview, so nothing was done. "
            f"It now keeps {display.rules(found.retention)}. Here is a new preview."
        )
        next = url(request, "retention", run=run, id=found.id, preview=1, **_rules(policy))
        return result(request, message, next, status=Conflict.status)
    deletion = deletion_of(store, removed := _whole(listed))
    action = url(request, "retention", "undo", run=run, id=found.id)
    fields = {**_rules(found.retention), **seen(policy), "deletion": deletion and deletion.id}
    undo = Undo(action, fields)
    gone = display.counted(len(removed), "checkpoint") if removed else "Nothing"
    message = f"The run now keeps {display.rules(policy)}. {gone} went to the trash."
    return result(request, message, url(request, "runs", run), undo)


@router.post("/retention/undo")
@needs("write")
def undo_retention(request: Request, store: Repo, found: PinnedRun, form: Form) -> Response:
    run, policy = found.name, _policy_in(form, found)
    check_seen(form, found.retention, "the run's retention")
    # The old policy comes back first, or the next save would remove the restored steps again.
    store.set_retention(run, _rules(policy), id=found.id, apply=False)
    deletion = number_in(form, "deletion", int)
    restored = store.undelete(Ref(run), deletion=deletion) if deletion else []
    back = f" {display.counted(len(restored), 'checkpoint')} came back." * bool(restored)
    message = f"The run keeps {display.rules(policy)} again.{back}"
    return result(request, message, url(request, "runs", run))


def _policy_in(fields: Mapping[str, str], run: Run) -> Retention:
    """Read the form. An empty field drops its rule. `thin` has no field, and stays."""
    counts = [number_in(fields, name, int) for name in ("keep_last", "keep_every", "keep_best")]
    if not (metric := fields.get("metric")) and counts[2]:
        raise InvalidInput("Fill in “By the metric” to say which checkpoints are the best.")
    mode: Any = fields.get("mode") or (best_mode(metric, [run.retention]) if metric else "min")
    if mode is None:
        name = str(metric)
        hint = "" if name in run.ranges else did_you_mean(name, run.ranges)
        raise InvalidInput(f"Choose in “Best is” which end of {name:.200} is the best{hint or '.'}")
    return Retention(counts[0], counts[1], counts[2], metric or None, mode, run.retention.thin)


def _rules(policy: Retention) -> Rules:
    """Name every rule that the form has a field for."""
    return cast(Rules, {name: rule for name, rule in asdict(policy).items() if name != "thin"})


def _whole(listed: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Leave out the checkpoints that are only thinned, which are listed with a warning."""
    return [checkpoint for checkpoint in listed if not checkpoint.warnings]
