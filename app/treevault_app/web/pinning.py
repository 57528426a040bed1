"""Tying requests to the checkpoint or run that a page showed, by its id.

A name is not enough: a step can be overwritten, and a run's name can pass to another run.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Annotated, NamedTuple

from fastapi import Depends

from treevault.transfer.reader import Reader
from treevault_app.server.http.routing import Repo
from treevault_schemas.errors import Conflict, Damaged, NotFound
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.listing import Run
from treevault_schemas.runs.refs import Ref, check_run, make_ref, parse_ref
from treevault_schemas.runs.trash import digest_of
from treevault_schemas.store import Manifest, Store


def unchanged(checkpoint: Checkpoint, id: str) -> Checkpoint:
    if checkpoint.id != id:
        raise Conflict(f"{checkpoint.ref} has changed since this page was opened; reload the page")
    return checkpoint


def seen(state: object) -> dict[str, str]:
    """Make the field that ties a form to what has no id, such as labels, tags or rules."""
    return {"seen": digest_of([ascii(state)])}


def check_seen(form: Mapping[str, str], state: object, what: str) -> None:
    """Refuse a form that would overwrite a change made after the form was drawn."""
    if form.get("seen") not in (None, "", seen(state)["seen"]):
        raise Conflict(f"{what} changed in the meantime, so nothing was done")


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


def _checkpoint(store: Repo, run: str, at: str, id: str) -> Checkpoint:
    return unchanged(store.checkpoint(make_ref(run, at)), id)


def _run(store: Repo, run: str, id: str | None = None) -> Run:
    found = store.run(check_run(run))
    if found.name != run:
        raise NotFound(f"{run} has been renamed to {found.name}")
    if id not in (None, found.id):
        raise Conflict(f"another run has taken the name {run} since this page was opened")
    return found


class Ancestor(NamedTuple):
    run: str
    step: int | str
    is_kept: bool


def ancestor(store: Store, text: str) -> Ancestor:
    """Look up a parent's ref, which is pinned if another checkpoint has taken its place."""
    ref = parse_ref(text)
    with suppress(NotFound):
        found = store.checkpoint(ref)
        return Ancestor(found.run, found.step, True)
    return Ancestor(*ref.unpinned()[0], False)


PinnedRun = Annotated[Run, Depends(_run)]
PinnedCheckpoint = Annotated[Checkpoint, Depends(_checkpoint)]
PinnedManifest = Annotated[Manifest, Depends(_manifest)]
