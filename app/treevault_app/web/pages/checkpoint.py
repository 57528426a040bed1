"""One checkpoint: its page, and the rows that the page fetches as people look into the tree."""

from collections import deque
from dataclasses import dataclass, field
from itertools import islice
from operator import itemgetter

from fastapi import APIRouter, Request, Response

from treevault.analysis.outline import Outline, Row
from treevault_app.server.auth.roles import needs
from treevault_app.server.http.routing import Repo
from treevault_app.web.error_pages import PageRoute
from treevault_app.web.pages.model_files import formats_for
from treevault_app.web.pinning import PinnedManifest, ancestor
from treevault_app.web.render import render
from treevault_app.web.snippets import load_snippet
from treevault_app.web.tables import Count, Paged, matching
from treevault_schemas.errors import InvalidInput, PathNotFound
from treevault_schemas.runs.refs import make_ref
from treevault_schemas.tree.nodes import Node
from treevault_schemas.tree.paths import locate, walk

_ROWS = 200
"""The most children, matches or files in one reply."""
_PARENTS = 20
_OPEN = 120
"""Nodes start out open while that shows no more rows than this."""

router = APIRouter(route_class=PageRoute, prefix="/runs/{run}/{at}")


@dataclass(frozen=True)
class _Listing:
    """The rows of a tree for the templates, one page of a node's children at a time."""

    outline: Outline
    opened: dict[int, int] = field(default_factory=dict)
    """Maps the number of each open row to the index of the first child that it shows."""
    size: int = _ROWS

    def page(self, parent: Row, start: int) -> list[Row]:
        return list(islice(self.outline.children(parent, start), self.size))


@router.get("")
@needs("read")
def checkpoint_page(
    request: Request, store: Repo, run: str, at: str, path: str | None = None, file: str = ""
) -> Response:
    manifest = store.manifest(make_ref(run, at))
    outline = Outline(manifest.content.tree)
    chosen = fault = None
    try:
        chosen = None if path is None else _row_at(outline, path)
    except (PathNotFound, InvalidInput) as error:  # A link made for another step still leads here.
        fault = str(error)
    return render(
        request,
        "checkpoint.html",
        checkpoint=manifest.checkpoint,
        top=outline.root,
        chosen=chosen,
        file=file,
        fault=fault,
        listing=_Listing(outline, _upper_levels(outline) | _way_to(chosen)),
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
    outline = Outline(manifest.content.tree)
    return render(
        request,
        "children.html",
        checkpoint=manifest.checkpoint,
        parent=outline.row(row),
        start=min(start, outline.root.end),
        earlier=earlier,
        listing=_Listing(outline),
    )


@router.get("/search")
@needs("read")
def search_fragment(
    request: Request, manifest: PinnedManifest, q: str, start: Count = 0
) -> Response:
    outline, places = Outline(manifest.content.tree), enumerate(walk(manifest.content.tree))
    leaves = ((n, path) for n, (path, item) in places if not (type(item) is Node and item.children))
    page = Paged([number for number, _ in matching(leaves, q, itemgetter(1))], start, _ROWS)
    rows = map(outline.row, page.rows)
    return render(
        request, "matches.html", checkpoint=manifest.checkpoint, q=q, page=page, rows=rows
    )


@router.get("/files")
@needs("read")
def files_fragment(request: Request, manifest: PinnedManifest, start: Count) -> Response:
    files = Paged(list(manifest.content.files.items()), start, _ROWS)
    return render(request, "files.html", checkpoint=manifest.checkpoint, files=files)


def _row_at(outline: Outline, path: str) -> Row:
    """Find a path as we print it, or else as `locate` understands it."""
    numbers = {place: number for number, (place, _) in enumerate(walk(outline.root.item))}
    return outline.row(numbers[path if path in numbers else locate(outline.root.item, path)[0]])


def _upper_levels(outline: Outline) -> dict[int, int]:
    opened, shown, pending = {}, 0, deque([outline.root])
    while pending:
        row = pending.popleft()
        if type(row.item) is Node and row.depth < 3 and shown + len(row.item.children) <= _OPEN:
            opened[row.number] = 0
            shown += len(row.item.children)
            pending.extend(outline.children(row))
    return opened


def _way_to(row: Row | None) -> dict[int, int]:
    """Open each node above the row, at the page of its children that leads to the row."""
    opened = {}
    while row and isinstance(row.above, Row):
        opened[row.above.number], row = row.index // _ROWS * _ROWS, row.above
    return opened
