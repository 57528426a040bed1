"""One save: by a process on its own, or by the ranks of a group together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from treevault.saving.alone import save_alone
from treevault.saving.capture import content_of, write_array
from treevault.saving.casting import cast
from treevault.saving.collective import save_together
from treevault.saving.prepare import Prepared
from treevault.transfer.files import size_of, write_files
from treevault.transfer.progress import progress
from treevault.transfer.writer import Writer
from treevault_schemas.manifest.content import Content
from treevault_schemas.runs.checkpoints import Checkpoint, Commit, Plan
from treevault_schemas.store import Store


def save(
    store: Store, prepared: Prepared, commit: Commit, compress: bool, in_background: bool = False
) -> Checkpoint:
    """Store a prepared tree and commit it."""
    if prepared.dtype:
        prepared = cast(prepared, prepared.dtype)
    size = sum(live.form.nbytes for live in prepared.flat.arrays)
    new_writer = partial(
        Writer,
        store,
        run=commit.run,
        repeats=True,
        compress=compress,
        plan=Plan(size + size_of(prepared.files), commit),
        spare_a_core=in_background,
    )
    if prepared.ranks and prepared.listing:
        return save_together(prepared.ranks, prepared, commit, new_writer)
    writing = _written(prepared, commit, size, new_writer)
    if prepared.ranks:
        return save_alone(store, prepared.ranks, commit, writing, _hashed(store, prepared))
    with writing as (writer, content):
        return writer.commit(commit, content)


@contextmanager
def _written(
    prepared: Prepared, commit: Commit, size: int, new_writer: Callable[..., Writer]
) -> Iterator[tuple[Writer, Content]]:
    with progress(f"saving {commit.run}", size) as advance, new_writer(progress=advance) as writer:
        yield writer, _write(writer, prepared)


def _write(writer: Writer, prepared: Prepared) -> Content:
    arrays = {live: write_array(writer, live, held) for live, held in prepared.captured.items()}
    return replace(content_of(prepared.flat, arrays), files=write_files(writer, prepared.files))


@contextmanager
def _hashed(store: Store, prepared: Prepared) -> Iterator[tuple[Writer, Content]]:
    with Writer.hasher(store) as hasher:
        yield hasher, _write(hasher, prepared)
