"""Checkpoints from one store to another, blob by blob. Only missing blobs travel."""

import uuid
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from treevault.transfer.progress import progress
from treevault.transfer.reader import Reader
from treevault.transfer.threads import renewing, settle, workers
from treevault.transfer.writer import planes_for
from treevault_schemas.checkpoints import Checkpoint, Commit
from treevault_schemas.chunks import Blob, Chunk, Extent, scratch
from treevault_schemas.errors import NotFound, TreevaultError
from treevault_schemas.refs import Ref
from treevault_schemas.store import Store, every_item

_ASKED_AT_ONCE = 4096
_SENT_AT_ONCE = 2


def copy(source: Store, ref: Ref, destination: Store, compress: bool) -> Checkpoint:
    upload = uuid.uuid4().hex
    with Reader(source, ref) as reader, renewing(destination, upload):
        try:
            _send_missing(reader, destination, upload, compress)
            old = reader.checkpoint
            commit = Commit(old.run, old.step, old.metrics, old.meta, old.tags)
            return destination.commit(upload, commit, reader.content)
        except BaseException:
            with suppress(TreevaultError):
                destination.release(upload)
            raise


def copy_run(source: Store, run: str, send: Callable[[Ref], Checkpoint]) -> list[Checkpoint]:
    """`send` each checkpoint of a run that may be in use, oldest first.

    The latest is resolved at the end, so that it is the latest of the copy too, and so that a run
    whose retention outpaces the copy still arrives.
    """
    listed = every_item(partial(source.checkpoints, run))
    copied: dict[int, Checkpoint] = {}
    with suppress(NotFound):
        latest = source.checkpoint(Ref(run))
        older = sorted((c for c in listed if c.step != latest.step), key=lambda c: c.created)
        for ref in [*(Ref(run, c.step) for c in (*older, latest)), Ref(run)]:
            with suppress(NotFound):  # It was removed after it was listed.
                checkpoint = send(ref)
                copied[checkpoint.step] = checkpoint
    return list(copied.values())


def _send_missing(reader: Reader, destination: Store, upload: str, compress: bool) -> None:
    blobs = reader.content.blobs
    missing = [
        blob
        for at in range(0, len(blobs), _ASKED_AT_ONCE)
        for blob in destination.missing(upload, blobs[at : at + _ASKED_AT_ONCE])
    ]
    planes = {
        extent.blob: planes_for(array.form)
        for array in reader.content.arrays
        if compress
        for extent in array.extents()
    }

    def send(batch: list[Blob], advance: Callable[[int], None]) -> None:
        reads = [(Extent.of(blob), scratch(blob.size)) for blob in batch]
        if bad := {extent.blob for extent in reader.store.read(reads)}:
            raise reader.damage(
                [a for a in reader.content.arrays if any(e.blob in bad for e in a.extents())]
            )
        destination.put(
            upload, [Chunk(extent.blob, data, planes.get(extent.blob, 0)) for extent, data in reads]
        )
        advance(sum(blob.size for blob in batch))

    with progress(
        f"copying {reader.checkpoint.ref}", sum(blob.size for blob in missing)
    ) as advance:
        futures: list[Future[None]] = [
            workers().submit(send, missing[at : at + _SENT_AT_ONCE], advance)
            for at in range(0, len(missing), _SENT_AT_ONCE)
        ]
        try:
            for future in futures:
                future.result()
        finally:
            settle(futures)
