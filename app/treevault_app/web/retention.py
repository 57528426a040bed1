"""A run's retention: its rules, a preview of what other rules would remove, and setting them."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from treevault_app.server.auth.authorize import caller_of
from treevault_app.server.auth.roles import needs
from treevault_app.server.http.routing import Repo
from treevault_app.web.errors import PageRoute
from treevault_app.web.forms import Form, number_in
from treevault_app.web.links import redirect
from treevault_app.web.render import render
from treevault_app.web.tables import Count, Paged
from treevault_schemas.errors import InvalidInput
from treevault_schemas.runs.refs import Ref
from treevault_schemas.runs.retention import Retention, Rules

_ROWS = 20

router = APIRouter(route_class=PageRoute)


@router.get("/retention")
@needs("read")
def retention_page(
    request: Request, store: Repo, run: str, preview: bool = False, start: Count = 0
) -> Response:
    latest, policy = store.checkpoint(Ref(run)), store.retention(run)
    page = partial(render, request, "retention.html", run=run, policy=policy, latest=latest)
    if not (preview and caller_of(request).may("write")):
        return page(typed=asdict(policy), proposed=None, fault=None)
    typed = request.query_params
    try:
        rules = _rules(typed)
        removed = Paged(store.set_retention(run, rules, dry_run=True), start, _ROWS)
    except InvalidInput as error:
        return page(error.status, typed=typed, proposed=None, fault=str(error))
    return page(typed=typed, proposed=Retention().changed(rules), page=removed, fault=None)


@router.post("/retention")
@needs("write")
def set_retention(request: Request, store: Repo, run: str, form: Form) -> Response:
    store.set_retention(run, _rules(form))
    return redirect(request, "runs", run)


def _rules(fields: Mapping[str, str]) -> Rules:
    """The form has every rule, so one that was left empty is dropped."""
    mode: Any = fields.get("mode") or None
    return Rules(
        keep_last=number_in(fields, "keep_last", int),
        keep_every=number_in(fields, "keep_every", int),
        keep_best=number_in(fields, "keep_best", int),
        metric=fields.get("metric") or None,
        mode=mode,
    )
