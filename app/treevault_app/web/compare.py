"""Two checkpoints compared."""

from collections import Counter
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from fastapi.responses import HTMLResponse

from treevault import analysis
from treevault.analysis import Diff
from treevault_app.server.routing import Repo
from treevault_app.web.layers import layer_charts, rank
from treevault_app.web.recent import Recent
from treevault_app.web.render import PageRoute, long_job, render
from treevault_app.web.search import matching
from treevault_schemas.refs import Ref, parse_ref

_ROWS = 100

_diffs: Recent[Diff] = Recent(capacity=200_000, weigh=lambda diff: 1 + len(diff.changes))

router = APIRouter(route_class=PageRoute)


@router.get("/compare")
@long_job
def compare(
    request: Request,
    store: Repo,
    a: str = "",
    b: str = "",
    q: str = "",
    sort: Literal["tree", "change"] = "tree",
    start: Annotated[int, Query(ge=0, le=2**31)] = 0,
) -> HTMLResponse:
    if not (a and b):
        return render("compare.html", a=a, b=b, diff=None)
    old, new = (store.checkpoint(parse_ref(ref)) for ref in (a, b))
    diff = _diffs.get((old.id, new.id)) or _diffs.keep(
        (old.id, new.id), analysis.diff(store, Ref(old.run, old.step), Ref(new.run, new.step))
    )
    changes = matching(diff.changes, q)
    charts = layer_charts(changes)
    if sort == "change":
        changes.sort(key=lambda change: rank(change.relative))
    return render(
        "compare.html",
        a=old.ref,
        b=new.ref,
        old=old,
        new=new,
        diff=diff,
        kinds=Counter(change.kind for change in diff.changes),
        charts=charts,
        q=q,
        sort=sort,
        start=start,
        per_page=_ROWS,
        total=len(changes),
        rows=changes[start : start + _ROWS],
    )
