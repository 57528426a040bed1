"""The list of runs as one table of a sweep, and the curves of several runs on one chart."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from treevault_app.display import saving
from treevault_app.server.auth.authorize import project_of, service_of
from treevault_app.server.auth.roles import needs
from treevault_app.server.http.routing import Repo
from treevault_app.web.drawing.best_values import EXTREMES, by_importance, values_by_metric
from treevault_app.web.drawing.charts import Plot, chart, plot
from treevault_app.web.drawing.conditions import narrowed, parse_search
from treevault_app.web.drawing.sweeps import Setting, by_variety, setting_order, settings_of
from treevault_app.web.error_pages import PageRoute
from treevault_app.web.render import render
from treevault_app.web.snippets import first_save_snippets
from treevault_app.web.tables import Paged, TableView, matching, natural
from treevault_schemas.errors import InvalidInput
from treevault_schemas.runs.listing import Run
from treevault_schemas.runs.refs import check_run
from treevault_schemas.runs.retention import best_mode
from treevault_schemas.store import every_item

_ROWS, _METRICS, _SETTINGS, _DOTS = 50, 3, 4, 2000
_CHARTS, _CURVES = 6, 10
_KEYS: dict[str, Callable[[Run], Any]] = {
    **{key: attrgetter(key) for key in ("checkpoints", "latest_step", "updated")},
    "name": lambda run: natural(run.name),
    "stored": attrgetter("stored_bytes"),
    "saved": lambda run: saving(run.nbytes, run.stored_bytes),
}

router = APIRouter(route_class=PageRoute)


class RunsView(TableView):
    sort: str = Field("updated", pattern=f"^({'|'.join(_KEYS)}|(metric|setting):.*)$")
    q: str = Field("", max_length=2000)
    value: Literal["best", "latest", "lowest", "highest"] = "best"
    setting: list[str] = Field([], max_length=100)
    x: str = ""
    """The setting on the plot."""
    y: str = ""
    """The metric on the plot."""
    log: list[str] = Field([], max_length=1000)


class CurvesView(TableView):
    sort: str = ""
    run: list[str] = Field([], max_length=1000)
    log: list[str] = Field([], max_length=1000)


class _Sweep:
    """The runs that a search found, with the value that each has in each possible column."""

    def __init__(self, every: Sequence[Run], view: RunsView) -> None:
        self.settings = {run.name: settings_of(run.meta) for run in every}
        known = {name for run in every for name in (*self.settings[run.name], *_metrics(run))}
        words, conditions = parse_search(view.q, sorted(known), list(self.settings))
        # The name's words choose the sweep. Conditions leave its columns as they are.
        named = list(matching(every, words, attrgetter("name")))
        policies = list({repr(run.retention): run.retention for run in named}.values())
        self.setting_names, self.varied = by_variety([self.settings[run.name] for run in named])
        self.metric_names = by_importance(map(_metrics, named), policies)
        self.which: dict[str, str] = dict.fromkeys(self.metric_names, view.value)
        for name in self.metric_names if view.value == "best" else ():
            mode = best_mode(name, policies)
            self.which[name] = EXTREMES[mode] if mode else "latest"
        self.runs = named
        for each in conditions:
            each.check([self._value(run, each.name) for run in named])
            self.runs = [run for run in self.runs if each.holds(self._value(run, each.name))]

    def _value(self, run: Run, name: str) -> Setting | None:
        return self.settings[run.name].get(name, self.metric(run, name))

    def metric(self, run: Run, name: str) -> float | None:
        which, ends = self.which.get(name), run.ranges.get(name)
        return ends[which == "highest"] if ends and which != "latest" else run.metrics.get(name)

    def sort_key(self, sort: str) -> Callable[[Run], Any]:
        kind, _, name = sort.partition(":")

        def by_setting(run: Run) -> Any:
            value = self.settings[run.name].get(name)
            return None if value is None else setting_order(value)

        if kind == "metric":
            return lambda run: self.metric(run, name)
        return by_setting if kind == "setting" else _KEYS[kind]

    def plot(self, runs: Sequence[Run], setting: str, metric: str, log: bool) -> Plot:
        pairs: dict[str, tuple[Setting, float]] = {}
        for run in runs:
            value, figure = self.settings[run.name].get(setting), self.metric(run, metric)
            if value is not None and figure is not None and len(pairs) < _DOTS:
                pairs[run.name] = value, figure
        return plot(setting, metric, pairs, log)


@router.get("/")
@router.get("/runs")
@needs("read")
def runs_page(request: Request, store: Repo, view: Annotated[RunsView, Query()]) -> Response:
    if not (every := every_item(partial(store.runs, limit=10_000))):
        return render(request, "empty.html", snippets=first_save_snippets(request))
    try:
        sweep, fault = _Sweep(every, view), None
    except InvalidInput as error:  # The page stays, since the search may be half typed.
        sweep, fault = _Sweep(every, view.model_copy(update={"q": ""})), str(error)
        sweep.runs = []
    page = Paged(view.ordered(sweep.runs, sweep.sort_key(view.sort)), view.start, _ROWS)
    metrics = view.columns("metric", sweep.metric_names, _METRICS)
    settings = view.columns("setting", sweep.setting_names, min(sweep.varied, _SETTINGS))
    x = view.x if view.x in sweep.setting_names else next(iter(settings), None)
    y = view.y if view.y in sweep.metric_names else next(iter(metrics), None)
    return render(
        request,
        "runs.html",
        view=view,
        use=service_of(request).project(project_of(request)),
        every=every,
        sweep=sweep,
        fault=fault,
        narrowed=narrowed,
        page=page,
        settings=settings,
        metrics={name: [sweep.metric(run, name) for run in page.rows] for name in metrics},
        plot=sweep.plot(page.every, x, y, y in view.log) if x and y else None,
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
    names = by_importance(runs.values(), policies)
    charts = [
        chart(
            name,
            {run: metrics.get(name, []) for run, metrics in runs.items()},
            best_mode(name, policies),
            name in view.log,
        )
        for name in view.columns("metric", names, _CHARTS)
    ]
    return render(
        request, "curves.html", view=view, runs=saved, asked=asked, names=names, charts=charts
    )


def _metrics(run: Run) -> list[str]:
    return list({**run.metrics, **run.ranges})
