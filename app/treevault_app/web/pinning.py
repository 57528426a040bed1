"""An open page's requests carry its checkpoint's id, since the step may have been overwritten."""

from typing import Annotated

from fastapi import Depends

from treevault_app.server.http.routing import Repo
from treevault_schemas.errors import Conflict
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.refs import Ref, make_ref
from treevault_schemas.store import Manifest


def unchanged(checkpoint: Checkpoint, id: str) -> Checkpoint:
    if checkpoint.id != id:
        raise Conflict(f"{checkpoint.ref} has changed since this page was opened; reload the page")
    return checkpoint


def _manifest(store: Repo, run: str, at: str, id: str) -> Manifest:
    manifest = store.manifest(make_ref(run, at))
    unchanged(manifest.checkpoint, id)
    return manifest


def _ref(store: Repo, run: str, at: str, id: str) -> Ref:
    checkpoint = unchanged(store.checkpoint(make_ref(run, at)), id)
    return Ref(checkpoint.run, checkpoint.step)


PinnedRef = Annotated[Ref, Depends(_ref)]
PinnedManifest = Annotated[Manifest, Depends(_manifest)]
