"""An open page's requests carry its checkpoint's id, since the step may have been overwritten."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from fastapi import Depends

from treevault.transfer.reader import Reader
from treevault_app.server.http.routing import Repo
from treevault_schemas.errors import Conflict, Damaged
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.refs import Ref, make_ref
from treevault_schemas.store import Manifest, Store


def unchanged(checkpoint: Checkpoint, id: str) -> Checkpoint:
    if checkpoint.id != id:
        raise Conflict(f"{checkpoint.ref} has changed since this page was opened; reload the page")
    return checkpoint


@contextmanager
def reader_of(store: Store, manifest: Manifest) -> Iterator[Reader]:
    """Read a pinned checkpoint's bytes without a lease, so that looking writes nothing."""
    try:
        with Reader(store, manifest) as reader:
            yield reader
    except Damaged:
        # The bytes of a checkpoint that was deleted or overwritten meanwhile are not damaged.
        checkpoint = manifest.checkpoint
        unchanged(store.checkpoint(Ref(checkpoint.run, checkpoint.step)), checkpoint.id)
        raise


def _manifest(store: Repo, run: str, at: str, id: str) -> Manifest:
    manifest = store.manifest(make_ref(run, at))
    unchanged(manifest.checkpoint, id)
    return manifest


def _ref(store: Repo, run: str, at: str, id: str) -> Ref:
    checkpoint = unchanged(store.checkpoint(make_ref(run, at)), id)
    return Ref(checkpoint.run, checkpoint.step)


PinnedRef = Annotated[Ref, Depends(_ref)]
PinnedManifest = Annotated[Manifest, Depends(_manifest)]
