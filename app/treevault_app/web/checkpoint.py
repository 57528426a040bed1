"""One checkpoint: its page, and the rows that the page fetches as people look into the tree."""

from collections import deque
from dataclasses import dataclass, field
from itertools import islice
from operator import itemgetter

from fastapi import APIRouter, Request, Response

from treevault.analysis.outline import Row, children, numbered, outline, with_paths
from treevault_app.server.auth.roles import needs
from treevault_app.server.http.routing import Repo
from treevault_app.web.errors import PageRoute
from treevault_app.web.pinning import PinnedManifest, ancestor
from treevault_app.web.render import render
from treevault_app.web.snippets import load_snippet
from treevault_app.web.tables import Count, Paged, matching
from treevault_app.web.takeaway import formats_for
from treevault_schemas.errors import InvalidInput, PathNotFound
from treevault_schemas.runs.refs import make_ref
from treevault_schemas.tree.nodes import Node
from treevault_schemas.tree.paths import locate

_ROWS = 200
"""The most children, matches or files in one reply."""
_PARENTS = 20
_OPEN = 120
"""Nodes start out open while that shows no more rows than this."""

router = APIRouter(route_class=PageRoute, prefix="/runs/{run}/{at}")


@dataclass(frozen=True)
class _Listing:
    """The rows of a tree for the templates, one page of a node's children at a time."""

    rows: list[Row]
    opened: dict[int, int] = field(default_factory=dict)
    """Maps the number of each open row to the index of the first child that it shows."""
    size: int = _ROWS

    def page(self, parent: Row, start: int) -> list[Row]:
        return list(islice(children(self.rows, parent), start, start + self.size))


@router.get("")
@needs("read")
def checkpoint_page(
    request: Request, store: Repo, run: str, at: str, path: str | None = None, file: str = ""
) -> Response:
    manifest = store.manifest(make_ref(run, at))
    rows = outline(manifest.content.tree)
    chosen = fault = None
    try:
        chosen = None if path is None else _row_at(rows, path)
    except (PathNotFound, InvalidInput) as error:  # A link made for another step still leads here.
        fault = str(error)
    return render(
        request,
        "checkpoint.html",
        checkpoint=manifest.checkpoint,
        top=rows[0],
        chosen=chosen,
        file=file,
        fault=fault,
        listing=_Listing(rows, _upper_levels(rows) | _way_to(rows, chosen)),
        files=Paged(list(manifest.content.files.items()), 0, _ROWS),
        parents=[ancestor(store, ref) for ref in manifest.checkpoint.parents[:_PARENTS]],
        descent=[ancestor(store, ref) for ref in manifest.checkpoint.descent],
        snippet=load_snippet(request, manifest, manifest.content.tree),
        formats=formats_for(manifest.content.tree),
    )


@router.get("/children")
@needs("read")
def children_fragment(
    request: Request,
    manifest: PinnedManifest,
    row: Count,
    start: Count = 0,
    earlier: bool = False,
) -> Response:
    rows = outline(manifest.content.tree)
    return render(
        request,
        "children.html",
        checkpoint=manifest.checkpoint,
        parent=numbered(rows, row),
        start=min(start, len(rows)),
        earlier=earlier,
        listing=_Listing(rows),
    )


@router.get("/search")
@needs("read")
def search_fragment(
    request: Request, manifest: PinnedManifest, q: str, start: Count = 0
) -> Response:
    rows = with_paths(outline(manifest.content.tree))
    leaves = (pair for pair in rows if pair[1].end == pair[1].number + 1)
    page = Paged([row for _, row in matching(leaves, q, itemgetter(0))], start, _ROWS)
    return render(request, "matches.html", checkpoint=manifest.checkpoint, q=q, page=page)


@router.get("/files")
@needs("read")
def files_fragment(request: Request, manifest: PinnedManifest, start: Count) -> Response:
    files = Paged(list(manifest.content.files.items()), start, _ROWS)
    return render(request, "files.html", checkpoint=manifest.checkpoint, files=files)


def _row_at(rows: list[Row], path: str) -> Row:
    found = next((row for place, row in with_paths(rows) if place == path), None)
    return found or _row_at(rows, locate(rows[0].item, path)[0])


def _upper_levels(rows: list[Row]) -> dict[int, int]:
    opened, shown, pending = {}, 0, deque(rows[:1])
    while pending:
        row = pending.popleft()
        if type(row.item) is Node and row.depth < 3 and shown + len(row.item.children) <= _OPEN:
            opened[row.number] = 0
            shown += len(row.item.children)
            pending.extend(children(rows, row))
    return opened


def _way_to(rows: list[Row], chosen: Row | None) -> dict[int, int]:
    """Open each node above the chosen row, at the page of its children that leads there."""
    opened, parent = {}, rows[0]
    while chosen and parent is not chosen:
        index, child = next(
            pair for pair in enumerate(children(rows, parent)) if pair[1].end > chosen.number
        )
        opened[parent.number], parent = index // _ROWS * _ROWS, child
    return opened
