"""The trees that people look at, kept decoded: 100,000 leaves are too many for each click."""

from collections.abc import Iterator
from contextlib import contextmanager

from treevault.analysis.outline import Row, outline
from treevault.transfer.reader import Reader
from treevault_app.web.recent import Recent
from treevault_schemas.checkpoints import Checkpoint
from treevault_schemas.content import Content
from treevault_schemas.errors import Conflict, Damaged
from treevault_schemas.refs import Ref
from treevault_schemas.store import Manifest, Store

_outlines: Recent[list[Row]] = Recent(capacity=250_000, weigh=len)


def outline_of(store: Store, ref: Ref, id: str | None = None) -> tuple[Checkpoint, list[Row]]:
    """With an `id`, only of the checkpoint that has it."""
    checkpoint = store.checkpoint(ref)
    rows = _outlines.get(checkpoint.id)
    if rows is None:
        manifest = store.manifest(ref)
        checkpoint = manifest.checkpoint
        rows = _outlines.keep(checkpoint.id, outline(manifest.content.tree))
    if id not in (None, checkpoint.id):
        raise Conflict(f"{checkpoint.ref} was overwritten; reload the page")
    return checkpoint, rows


@contextmanager
def reader_of(store: Store, checkpoint: Checkpoint, rows: list[Row]) -> Iterator[Reader]:
    """A reader of the arrays in `rows`."""
    ref = Ref(checkpoint.run, checkpoint.step)
    try:
        with Reader(store, Manifest(checkpoint, Content(rows[0].item))) as reader:
            yield reader
    except Damaged:
        outline_of(store, ref, checkpoint.id)  # The blobs of a deleted checkpoint are not damaged.
        raise
