"""The list of runs, and the curves of several runs on one chart."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from treevault_app.display import saving
from treevault_app.server.auth.authorize import project_of, service_of
from treevault_app.server.auth.roles import needs
from treevault_app.server.http.routing import Repo
from treevault_app.web.charts import chart
from treevault_app.web.errors import PageRoute
from treevault_app.web.metrics import better_end, values_by_metric
from treevault_app.web.render import render
from treevault_app.web.snippets import first_save_snippets
from treevault_app.web.tables import Paged, TableView, matching
from treevault_app.web.trash import Undoable
from treevault_schemas.runs.listing import Run
from treevault_schemas.runs.refs import check_run
from treevault_schemas.store import every_item

_ROWS, _COLUMNS, _CHARTS, _CURVES = 50, 3, 6, 10
_KEYS: dict[str, Callable[[Run], Any]] = {
    **{key: attrgetter(key) for key in ("name", "checkpoints", "latest_step", "updated")},
    "stored": attrgetter("stored_bytes"),
    "saved": lambda run: saving(run.nbytes, run.stored_bytes),
}

router = APIRouter(route_class=PageRoute)


class RunsView(TableView):
    sort: str = Field("updated", pattern=f"^({'|'.join(_KEYS)}|metric:.+)$")
    q: str = ""
    value: Literal["best", "latest", "lowest", "highest"] = "best"

    def which(self, metric: str) -> str:
        """Say which of a run's values the metric's column shows."""
        return better_end(metric) or "latest" if self.value == "best" else self.value


class CurvesView(TableView):
    sort: str = ""
    run: list[str] = Field([], max_length=1000)
    log: list[str] = Field([], max_length=1000)


@router.get("/")
@router.get("/runs")
@needs("read")
def runs_page(
    request: Request, store: Repo, undo: Undoable, view: Annotated[RunsView, Query()]
) -> Response:
    every = every_item(partial(store.runs, limit=10_000))
    use = service_of(request).project(project_of(request))
    if not every:
        return render(request, "empty.html", undo=undo, snippets=first_save_snippets(request))
    found = list(matching(every, view.q, attrgetter("name")))
    uses = Counter(name for run in found for name in {**run.metrics, **run.ranges})
    names = [name for name, _ in uses.most_common()]
    metric = view.sorted_metric
    key = partial(_value, metric=metric, which=view.which(metric)) if metric else _KEYS[view.sort]
    page = Paged(view.ordered(found, key), view.start, _ROWS)
    columns = {
        name: [_value(run, name, view.which(name)) for run in page.rows]
        for name in view.columns(names, _COLUMNS)
    }
    return render(
        request,
        "runs.html",
        view=view,
        undo=undo,
        use=use,
        every=every,
        page=page,
        names=names,
        columns=columns,
    )


@router.get("/curves")
@needs("read")
def curves_page(request: Request, store: Repo, view: Annotated[CurvesView, Query()]) -> Response:
    asked = list(dict.fromkeys(filter(None, view.run)))
    saved = {
        run: every_item(partial(store.checkpoints, check_run(run), limit=10_000))
        for run in asked[:_CURVES]
    }
    runs = {run: values_by_metric(checkpoints) for run, checkpoints in saved.items()}
    policies = [store.retention(run) for run in runs]
    uses = Counter(name for metrics in runs.values() for name in metrics)
    names = [name for name, _ in uses.most_common()]
    charts = [
        chart(
            name,
            {run: metrics.get(name, []) for run, metrics in runs.items()},
            better_end(name, policies),
            name in view.log,
        )
        for name in view.columns(names, _CHARTS)
    ]
    return render(
        request, "curves.html", view=view, runs=saved, asked=asked, names=names, charts=charts
    )


def _value(run: Run, metric: str, which: str) -> float | None:
    if which == "latest":
        return run.metrics.get(metric)
    ends = run.ranges.get(metric)
    return ends[which == "highest"] if ends else run.metrics.get(metric)
