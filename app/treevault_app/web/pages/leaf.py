"""The panel of the chosen leaf or subtree. Its figures are read from the stored bytes each time."""

from fastapi import APIRouter, Request, Response

from treevault.analysis.outline import Outline
from treevault.analysis.places import is_container
from treevault.analysis.statistics import leaf_stats
from treevault_app.server.auth.roles import needs
from treevault_app.server.http.routing import Repo
from treevault_app.web.drawing.array_window import window
from treevault_app.web.drawing.charts import histogram
from treevault_app.web.error_pages import PageRoute
from treevault_app.web.pages.model_files import formats_for
from treevault_app.web.pinning import PinnedManifest, reader_of
from treevault_app.web.render import long_job, render
from treevault_app.web.snippets import load_snippet
from treevault_app.web.tables import Count
from treevault_schemas.errors import InvalidInput
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.nodes import form_of
from treevault_schemas.tree.scalars import show

router = APIRouter(route_class=PageRoute, prefix="/runs/{run}/{at}")


@router.get("/leaf")
@needs("read")
@long_job
def leaf_fragment(request: Request, store: Repo, manifest: PinnedManifest, row: Count) -> Response:
    chosen = Outline(manifest.content.tree).row(row)
    leaf, form = chosen.item, form_of(chosen.item)
    with reader_of(store, manifest) as reader:
        stats = leaf_stats(reader, [(chosen.path, leaf)])[0] if form else None
        values = window(reader, leaf, "") if type(leaf) is Array else None
    return render(
        request,
        "leaf.html",
        checkpoint=manifest.checkpoint,
        row=chosen,
        form=form,
        text=None if form or is_container(leaf) else show(leaf),
        shards=len(leaf.shards) if type(leaf) is Array else 0,
        stats=stats,
        bars=histogram(stats) if stats else [],
        window=values,
        snippet=load_snippet(request, manifest, leaf, chosen.path),
        formats=formats_for(leaf),
        may_be_model=bool(manifest.content.files and is_container(leaf) and chosen.path),
    )


@router.get("/values")
@needs("read")
def values_fragment(
    request: Request, store: Repo, manifest: PinnedManifest, row: Count, slice: str = ""
) -> Response:
    leaf = Outline(manifest.content.tree).row(row).item
    if type(leaf) is not Array:
        raise InvalidInput("only an array can be sliced")
    with reader_of(store, manifest) as reader:
        return render(request, "values.html", window=window(reader, leaf, slice))
