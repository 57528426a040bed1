"""The list of runs, and one run's checkpoints with its metric curves."""

from collections import deque
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.responses import HTMLResponse

from treevault import analysis
from treevault_app.server.routing import Repo
from treevault_app.web import charts
from treevault_app.web.render import PageRoute, long_job, render
from treevault_app.web.snippets import first_save_snippets
from treevault_schemas.checkpoints import Checkpoint
from treevault_schemas.refs import Ref, check_run
from treevault_schemas.store import every_item

_RUNS, _CHECKPOINTS, _CURVES, _COLUMNS = 100, 50, 12, 4

router = APIRouter(route_class=PageRoute)


@router.get("/")
def runs(request: Request, store: Repo, after: str | None = None) -> HTMLResponse:
    page = store.runs(after and check_run(after), _RUNS)
    if not page.items and after is None:
        return render("empty.html", snippets=first_save_snippets(request))
    return render("runs.html", page=page, after=after)


@router.get("/runs/{run}")
def run_page(
    store: Repo, run: str, before: Annotated[int | None, Query(ge=0)] = None
) -> HTMLResponse:
    latest = store.checkpoint(Ref(check_run(run)))
    # The table has the highest steps below `before`, and one more to compare its last row with.
    rows: deque[Checkpoint] = deque(maxlen=_CHECKPOINTS + 1)
    metrics: dict[str, list[tuple[int, float]]] = {name: [] for name in latest.metrics}
    tags: dict[str, int] = {}
    count = nbytes = 0
    for checkpoint in every_item(partial(store.checkpoints, run)):
        count, nbytes = count + 1, nbytes + checkpoint.nbytes
        tags.update(dict.fromkeys(checkpoint.tags, checkpoint.step))
        for name, value in checkpoint.metrics.items():
            metrics.setdefault(name, []).append((checkpoint.step, value))
        if before is None or checkpoint.step < before:
            rows.append(checkpoint)
    names = [name for name, values in metrics.items() if values]
    return render(
        "run.html",
        run=run,
        latest=latest,
        count=count,
        nbytes=nbytes,
        tags=tags,
        retention=store.retention(run),
        curves=[charts.curve(name, metrics[name]) for name in names[:_CURVES]],
        uncharted=names[_CURVES:],
        columns=names[:_COLUMNS],
        rows=list(reversed(rows)),
        shown=_CHECKPOINTS,
        before=before,
        area=charts,
    )


@router.get("/nonfinite")
@long_job
def nonfinite(request: Request, store: Repo, run: str) -> HTMLResponse:
    return render("nonfinite.html", run=run, found=analysis.first_nonfinite(store, run))
