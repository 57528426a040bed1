"""One checkpoint: its page, and the fragments that the page fetches as people look into the tree.

Fragments name a row of the outline by its number. They carry the checkpoint's id as well, since
the numbers mean something else once the step is overwritten.
"""

from collections import deque
from itertools import islice
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from fastapi.responses import HTMLResponse

from treevault.analysis import LeafStats
from treevault.analysis.outline import Row, children
from treevault.analysis.places import is_container
from treevault.analysis.statistics import leaf_stats
from treevault_app.server.routing import Repo
from treevault_app.web import charts
from treevault_app.web.outlines import outline_of, reader_of
from treevault_app.web.recent import Recent
from treevault_app.web.render import PageRoute, long_job, render
from treevault_app.web.search import matching
from treevault_app.web.snippets import load_snippet
from treevault_app.web.values import window
from treevault_schemas.arrays import Array
from treevault_schemas.errors import InvalidInput, PathNotFound
from treevault_schemas.nodes import Node, form_of
from treevault_schemas.refs import make_ref
from treevault_schemas.scalars import show

_ROWS = 200
"""Children or matches in one reply."""
_OPEN = 120
"""Nodes start out open while that shows no more rows than this."""

Count = Annotated[int, Query(ge=0, le=2**31)]

_stats: Recent[LeafStats] = Recent(capacity=256, weigh=lambda _: 1)

router = APIRouter(route_class=PageRoute, prefix="/runs/{run}/{at}")


@router.get("")
def checkpoint_page(
    request: Request, store: Repo, run: str, at: str, path: str | None = None
) -> HTMLResponse:
    checkpoint, rows = outline_of(store, make_ref(run, at))
    chosen = None
    if path is not None:
        chosen = next((row for row in rows if row.path == path), None)
        if chosen is None:
            raise PathNotFound(f"{checkpoint.ref} has no {path:.200}")
    return render(
        "checkpoint.html",
        checkpoint=checkpoint,
        root=rows[0],
        chosen=chosen,
        listing=_Listing(rows, _opened(rows, chosen)),
        snippet=load_snippet(request, checkpoint),
    )


@router.get("/children")
def children_fragment(
    store: Repo, run: str, at: str, id: str, row: Count, start: Count = 0
) -> HTMLResponse:
    checkpoint, rows = outline_of(store, make_ref(run, at), id)
    return render(
        "children.html",
        checkpoint=checkpoint,
        parent=_row(rows, row),
        start=start,
        listing=_Listing(rows, set()),
    )


@router.get("/search")
def search_fragment(
    store: Repo, run: str, at: str, id: str, q: str, start: Count = 0
) -> HTMLResponse:
    checkpoint, rows = outline_of(store, make_ref(run, at), id)
    matches = [row for row in matching(rows, q) if row.end == row.number + 1]
    return render(
        "matches.html",
        checkpoint=checkpoint,
        q=q,
        start=start,
        total=len(matches),
        rows=matches[start : start + _ROWS],
    )


@router.get("/leaf")
@long_job
def leaf_fragment(
    request: Request, store: Repo, run: str, at: str, id: str, row: Count, slice: str = ""
) -> HTMLResponse:
    checkpoint, rows = outline_of(store, make_ref(run, at), id)
    chosen = _row(rows, row)
    values: dict[str, Any] = {"stats": None, "window": None, "fault": None, "text": None}
    if form_of(chosen.item):
        with reader_of(store, checkpoint, rows) as reader:
            leaf = chosen.item
            values["stats"] = _stats.get((id, row)) or _stats.keep(
                (id, row), leaf_stats(reader, [(chosen.path, leaf)])[0]
            )
            try:
                values["window"] = window(reader, leaf, slice) if type(leaf) is Array else None
            except InvalidInput as error:
                values["fault"] = str(error)
    elif not is_container(chosen.item):
        values["text"] = show(chosen.item)
    return render(
        "leaf.html",
        checkpoint=checkpoint,
        row=chosen,
        form=form_of(chosen.item),
        shards=len(chosen.item.shards) if type(chosen.item) is Array else 0,
        bars=charts.histogram(values["stats"]) if values["stats"] else [],
        slice=slice,
        snippet=load_snippet(request, checkpoint, chosen.path).splitlines()[-1],
        **values,
    )


class _Listing:
    """Gives the templates the children of a row, a page at a time."""

    def __init__(self, rows: list[Row], opened: set[int]) -> None:
        self._rows, self.opened = rows, opened

    def page(self, parent: Row, start: int) -> list[Row]:
        return list(islice(children(self._rows, parent), start, start + _ROWS))


def _row(rows: list[Row], number: int) -> Row:
    if number >= len(rows):
        raise PathNotFound(f"the tree has no row {number}")
    return rows[number]


def _opened(rows: list[Row], chosen: Row | None) -> set[int]:
    """The upper levels, as far as they are short, and the way down to the chosen row."""
    opened, shown, pending = set(), 0, deque(rows[:1])
    while pending:
        row = pending.popleft()
        if type(row.item) is Node and row.depth < 3 and shown + len(row.item.children) <= _OPEN:
            opened.add(row.number)
            shown += len(row.item.children)
            pending.extend(children(rows, row))
    if chosen:
        opened |= {row.number for row in rows[: chosen.number] if row.end > chosen.number}
    return opened
