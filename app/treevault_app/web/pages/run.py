"""One run: its curves and checkpoints, and the search for its first NaN."""

from functools import partial
from operator import attrgetter
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from treevault.analysis import LocalAnalyses
from treevault_app.display import digits_for
from treevault_app.server.auth.roles import needs
from treevault_app.server.http.routing import Repo
from treevault_app.web.drawing.best_values import by_importance, values_by_metric
from treevault_app.web.drawing.charts import chart
from treevault_app.web.error_pages import PageRoute
from treevault_app.web.pinning import ancestor
from treevault_app.web.render import long_job, render
from treevault_app.web.tables import Count, Paged, TableView
from treevault_schemas.runs.refs import Ref, check_run
from treevault_schemas.runs.retention import best_mode
from treevault_schemas.store import every_item

_ROWS, _METRICS, _LEAVES = 50, 6, 200

router = APIRouter(route_class=PageRoute)


class RunView(TableView):
    sort: str = Field("step", pattern="^(step|nbytes|new_bytes|created|metric:.+)$")
    log: list[str] = Field([], max_length=1000)


@router.get("/runs/{run}")
@needs("read")
def run_page(
    request: Request, store: Repo, run: str, view: Annotated[RunView, Query()]
) -> Response:
    # Read the event id first, so that live updates cover what happens while the page is made.
    last_event = store.summary().last_event
    latest, summary = store.checkpoint(Ref(check_run(run))), store.run(run)
    checkpoints = every_item(partial(store.checkpoints, run, limit=10_000))
    policies, metrics = [summary.retention], values_by_metric(checkpoints)
    names = by_importance([metrics, latest.metrics.keys() & metrics], policies)
    metric = view.sorted_metric
    key = (lambda each: each.metrics.get(metric)) if metric else attrgetter(view.sort)
    steps = [checkpoint.step for checkpoint in checkpoints]
    ends = {name: best_mode(name, policies) for name in view.columns("metric", names, _METRICS)}
    page = Paged(view.ordered(checkpoints, key), view.start, _ROWS)
    return render(
        request,
        "run.html",
        run=run,
        view=view,
        last_event=last_event,
        latest=latest,
        summary=summary,
        parent=ancestor(store, latest.descent[0]) if latest.descent else None,
        tags={tag: each.step for each in reversed(checkpoints) for tag in each.tags},
        names=names,
        ends=ends,
        charts=[chart(n, {run: metrics[n]}, end, n in view.log) for n, end in ends.items()],
        page=page,
        digits={name: digits_for(row.metrics.get(name) for row in page.rows) for name in ends},
        previous=dict(zip(steps[1:], steps, strict=False)),
    )


@router.get("/nonfinite")
@needs("read")
@long_job
def nonfinite_page(
    request: Request, store: Repo, run: str, after: int | None = None, start: Count = 0
) -> Response:
    found = LocalAnalyses(store).first_nonfinite(check_run(run), after=after)
    page = Paged(found.leaves if found else (), start, _LEAVES)
    return render(request, "nonfinite.html", run=run, after=after, found=found, page=page)
