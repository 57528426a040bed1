"""Two checkpoints compared."""

import math
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Annotated, Literal, NamedTuple

from cachetools import LRUCache, cached
from fastapi import APIRouter, Header, Query, Request, Response
from pydantic import BaseModel, Field

from treevault.analysis import Diff, Layer, LocalAnalyses
from treevault.analysis.batches import grouped
from treevault.analysis.layers import is_in_layer
from treevault.analysis.places import matching_subtrees
from treevault_app.display import largest_first
from treevault_app.server.auth.roles import needs
from treevault_app.server.http.routing import Repo
from treevault_app.web.error_pages import PageRoute
from treevault_app.web.render import long_job, render
from treevault_app.web.tables import Paged, matching
from treevault_schemas.errors import InvalidInput, NotFound, PathNotFound
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.refs import Ref, parse_ref
from treevault_schemas.store import Store
from treevault_schemas.tree.paths import locate

_ROWS, _CHARTS = 100, 4

_KEPT_CHANGES = 200_000
_diffs: LRUCache["_Pair", Diff] = LRUCache(
    _KEPT_CHANGES, lambda diff: min(1 + len(diff.changes), _KEPT_CHANGES)
)
"""The diffs of open pages, kept for those pages' filters, later pages and charts."""
_diffs_lock = threading.Lock()

router = APIRouter(route_class=PageRoute)


class CompareView(BaseModel):
    a: str = ""
    b: str = ""
    path_a: str = ""
    path_b: str = ""
    q: str = ""
    layer: str = ""
    sort: Literal["tree", "change"] = "tree"
    start: int = Field(0, ge=0, le=2**63)


class _Pair(NamedTuple):
    """The two sides. The refs are pinned, so a later save changes neither of them."""

    a: str
    b: str
    path_a: str
    path_b: str

    @property
    def refs(self) -> tuple[Ref, Ref]:
        return parse_ref(self.a), parse_ref(self.b)


class LayerChart(NamedTuple):
    part: str
    optimizer: bool
    layers: Sequence[Layer]
    """All the layers, in the order of the tree."""
    ranked: Sequence[Layer]
    """The layers that moved, the largest change first."""
    full: float
    """The relative change that fills a bar."""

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
    """The header `Treevault-Refine` comes from an open page that filters or sorts its diff."""
    form = partial(render, request, "compare.html", view=view, diff=None)
    if not (view.a.strip() and view.b.strip()):
        return form(fault=None)
    try:
        old, new = _typed(store, view.a), _typed(store, view.b)
        pair = _Pair(old.pinned, new.pinned, view.path_a.strip(), view.path_b.strip())
        if not treevault_refine:  # Bytes can be damaged at any time, so a new page reads anew.
            with _diffs_lock:
                _diffs.pop(pair, None)
        diff = _diff(store, pair)
    except (InvalidInput, NotFound, PathNotFound) as error:
        return form(error.status, fault=str(error))
    kinds = Counter[str](change.kind for change in diff.changes)
    changes = list(matching(diff.changes, view.q, attrgetter("path")))
    if view.layer:
        changes = [change for change in changes if is_in_layer(change.path, view.layer)]
    if view.sort == "change":
        changes.sort(key=lambda change: largest_first(change.relative))
    return form(
        fault=None,
        pinned=pair._asdict(),
        old=old,
        new=new,
        diff=diff,
        kinds=kinds,
        places=_places(store, pair),
        lined_up=_lined_up(store, pair) if _share_little(diff, kinds) else None,
        page=Paged(changes, view.start, _ROWS),
    )


@router.get("/compare/layers")
@needs("read")
@long_job
def layers_fragment(
    request: Request, store: Repo, a: str, b: str, path_a: str = "", path_b: str = ""
) -> Response:
    """The charts load after their page, since they also read the arrays that did not change."""
    old, new = _typed(store, a), _typed(store, b)
    pair = _Pair(old.pinned, new.pinned, path_a, path_b)
    changes = _diff(store, pair).changes
    charts = layer_charts(LocalAnalyses(store).layers(*pair.refs, changes, path_a, path_b))
    return render(request, "layers.html", pair=pair._asdict(), charts=charts)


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


@cached(_diffs, key=lambda store, pair: pair, lock=_diffs_lock)
def _diff(store: Store, pair: _Pair) -> Diff:
    return LocalAnalyses(store).diff(*pair.refs, pair.path_a, path_b=pair.path_b)


def _places(store: Store, pair: _Pair) -> list[str]:
    """Spell both paths as the changes do, so that a removed leaf can be linked to on its side."""
    sides = zip(pair.refs, (pair.path_a, pair.path_b), strict=True)
    return [path and locate(store.manifest(ref).content.tree, path)[0] for ref, path in sides]


def _share_little(diff: Diff, kinds: Counter[str]) -> bool:
    return min(kinds["added"], kinds["removed"]) > diff.unchanged + kinds["changed"]


def _lined_up(store: Store, pair: _Pair) -> tuple[str, str] | None:
    """Suggest the subtrees that hold the same weights, if the page does not show those already."""
    paths = matching_subtrees(*(store.manifest(ref).content.tree for ref in pair.refs))
    return paths if any(paths) and list(paths) != _places(store, pair) else None
