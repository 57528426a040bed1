"""Taking a checkpoint away: the formats that fit a subtree, the model's folder, and its files."""

from fastapi import APIRouter, Request, Response

from treevault.exchange.folder import folder_of
from treevault.exchange.models.file_names import ADAPTER_CONFIG, CONFIG, parse_config
from treevault.formats.safetensors import can_hold
from treevault_app.server.auth.roles import needs
from treevault_app.server.http.routing import Repo
from treevault_app.web.error_pages import PageRoute
from treevault_app.web.pinning import PinnedManifest, reader_of
from treevault_app.web.render import render
from treevault_app.web.snippets import export_snippet, from_pretrained_snippet
from treevault_schemas.errors import InvalidInput, PathNotFound
from treevault_schemas.limits import KiB
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.nodes import Tree, descendants

_LONGEST_TEXT = 256 * KiB

router = APIRouter(route_class=PageRoute, prefix="/runs/{run}/{at}")


def formats_for(tree: Tree) -> list[str]:
    """List the download formats that can hold this subtree or leaf."""
    forms = {item.form for item in descendants(tree) if type(item) is Array}
    fits = {
        "npy": type(tree) is Array,
        "safetensors": bool(forms) and all(map(can_hold, forms)),
        "npz": bool(forms),
    }
    return [*filter(fits.get, fits), "msgpack", "json"]


@router.get("/folder")
@needs("read")
def folder_fragment(
    request: Request, store: Repo, manifest: PinnedManifest, path: str = ""
) -> Response:
    """Offer the model's folder, with the weights at `path`, or say why there is none."""
    checkpoint = manifest.checkpoint
    with reader_of(store, manifest) as reader:
        try:
            files = folder_of(reader, path)
        except InvalidInput as error:
            return render(request, "folder.html", fault=str(error), path=path)
        file = files.get(ADAPTER_CONFIG) or files.get(CONFIG)
        config = parse_config(b"".join(file)) if file and file.size <= 16 * _LONGEST_TEXT else {}
    return render(
        request,
        "folder.html",
        fault=None,
        checkpoint=checkpoint,
        path=path,
        sizes=[file.size for file in files.values()],
        export=export_snippet(request, checkpoint, path),
        from_pretrained=from_pretrained_snippet(request, checkpoint, path, files, config),
    )


@router.get("/file")
@needs("read")
def file_fragment(request: Request, store: Repo, manifest: PinnedManifest, name: str) -> Response:
    if (file := manifest.content.files.get(name)) is None:
        raise PathNotFound(f"{manifest.checkpoint.ref} has no file {name!r:.200}")
    size, text = file.form.nbytes, None
    if size <= _LONGEST_TEXT:
        with reader_of(store, manifest) as reader:
            data = b"".join(reader.stream(file))
        text = None if b"\0" in data else data.decode("utf-8-sig", "replace")
    return render(
        request, "file.html", checkpoint=manifest.checkpoint, name=name, size=size, text=text
    )
