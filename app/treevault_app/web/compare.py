"""Two checkpoints compared."""

import math
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from operator import attrgetter
from typing import Annotated, Literal, NamedTuple

from cachetools import LRUCache, cached
from fastapi import APIRouter, Header, Query, Request, Response
from pydantic import BaseModel, Field

from treevault.analysis import Diff, Layer, LocalAnalyses
from treevault.analysis.batches import grouped
from treevault.analysis.layers import is_in_layer
from treevault_app.display import largest_first
from treevault_app.server.auth.roles import needs
from treevault_app.server.http.routing import Repo
from treevault_app.web.errors import PageRoute
from treevault_app.web.pinning import unchanged
from treevault_app.web.render import long_job, render
from treevault_app.web.tables import Paged, matching
from treevault_schemas.errors import InvalidInput, NotFound
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.refs import Ref, parse_ref
from treevault_schemas.store import Store

_ROWS, _CHARTS = 100, 4

_KEPT_CHANGES = 200_000
_diffs: LRUCache[tuple[str, str], Diff] = LRUCache(
    _KEPT_CHANGES, lambda diff: min(1 + len(diff.changes), _KEPT_CHANGES)
)
"""The diffs of open pages by the ids of their checkpoints, for those pages' further requests."""
_diffs_lock = threading.Lock()

router = APIRouter(route_class=PageRoute)


class CompareView(BaseModel):
    a: str = ""
    b: str = ""
    q: str = ""
    layer: str = ""
    sort: Literal["tree", "change"] = "tree"
    start: int = Field(0, ge=0, le=2**63)


class LayerChart(NamedTuple):
    part: str
    optimizer: bool
    layers: Sequence[Layer]
    """The layers are in the order of the tree."""
    ranked: Sequence[Layer]
    """These are the layers that moved, the largest mover first."""
    full: float
    """This change fills a bar."""

    def length(self, layer: Layer) -> float:
        return round(100 * layer.relative / self.full, 1) if layer.relative <= self.full else 100


@router.get("/compare")
@needs("read")
@long_job
def compare_page(
    request: Request,
    store: Repo,
    view: Annotated[CompareView, Query()],
    treevault_refine: Annotated[bool, Header()] = False,
) -> Response:
    """The header comes from a page that is open already, and only filters or sorts its diff."""
    form = partial(render, request, "compare.html", view=view, diff=None)
    if not (view.a.strip() and view.b.strip()):
        return form(fault=None)
    try:
        old, new = _typed(store, view.a), _typed(store, view.b)
    except (InvalidInput, NotFound) as error:
        return form(error.status, fault=str(error))
    if not treevault_refine:  # Stored bytes can be damaged at any time, so a new page reads anew.
        with _diffs_lock:
            _diffs.pop((old.id, new.id), None)
    diff = _diff(store, old, new)
    changes = list(matching(diff.changes, view.q, attrgetter("path")))
    if view.layer:
        changes = [change for change in changes if is_in_layer(change.path, view.layer)]
    if view.sort == "change":
        changes.sort(key=lambda change: largest_first(change.relative))
    return form(
        fault=None,
        old=old,
        new=new,
        diff=diff,
        kinds=Counter(change.kind for change in diff.changes),
        page=Paged(changes, view.start, _ROWS),
    )


@router.get("/compare/layers")
@needs("read")
@long_job
def layers_fragment(
    request: Request, store: Repo, a: str, b: str, a_id: str, b_id: str
) -> Response:
    """The charts follow their page, since they also read the arrays that did not change."""
    old, new = unchanged(_typed(store, a), a_id), unchanged(_typed(store, b), b_id)
    diff = _diff(store, old, new)
    with _refs(store, old, new) as refs:
        charts = layer_charts(LocalAnalyses(store).layers(*refs, diff.changes))
    return render(request, "layers.html", old=old, new=new, charts=charts)


def layer_charts(layers: Sequence[Layer]) -> list[LayerChart]:
    """Give each model a chart, and then each optimizer, since their changes differ in scale."""
    charts = []
    for optimizer in (False, True):
        chosen = [layer for layer in layers if layer.optimizer == optimizer]
        parts = grouped(chosen, lambda layer: layer.part)
        moved = {part: each for part, each in parts.items() if any(x.changed for x in each)}
        # Many or tiny parts are the top-level modules of one model, which belong on one chart.
        if len(moved) > _CHARTS or (len(parts) > 1 and 1 in map(len, moved.values())):
            moved = {"": chosen}
        for part, members in moved.items():
            ranked = [layer for layer in members if layer.changed]
            ranked.sort(key=lambda layer: largest_first(layer.relative))
            full = next((layer.relative for layer in ranked if math.isfinite(layer.relative)), 0)
            charts.append(LayerChart(part, optimizer, members, ranked, full or 1))
    return charts


def _typed(store: Store, text: str) -> Checkpoint:
    """Names may hold spaces, so a ref is trimmed only if it names nothing as it is."""
    if text != text.strip():
        with suppress(InvalidInput, NotFound):
            return store.checkpoint(parse_ref(text))
    return store.checkpoint(parse_ref(text.strip()))


@cached(_diffs, key=lambda store, old, new: (old.id, new.id), lock=_diffs_lock)
def _diff(store: Store, old: Checkpoint, new: Checkpoint) -> Diff:
    with _refs(store, old, new) as refs:
        return LocalAnalyses(store).diff(*refs)


@contextmanager
def _refs(store: Store, old: Checkpoint, new: Checkpoint) -> Iterator[tuple[Ref, Ref]]:
    """Give the two refs, and raise afterwards if either step has been overwritten meanwhile."""
    a, b = (Ref(side.run, side.step) for side in (old, new))
    yield a, b
    unchanged(store.checkpoint(a), old.id)
    unchanged(store.checkpoint(b), new.id)
