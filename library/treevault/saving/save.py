"""One save: by a process on its own, or by the ranks of a group together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial

from treevault.ranks.claims import Claim
from treevault.ranks.meeting import Ranks
from treevault.saving.capture import content_of, write_array
from treevault.saving.casting import cast
from treevault.saving.collective import save_together
from treevault.saving.prepare import Prepared
from treevault.transfer.files import write_files
from treevault.transfer.progress import progress
from treevault.transfer.writer import Writer
from treevault_schemas.chunks.chunk import hash_of
from treevault_schemas.json.dataclasses import decode, encode
from treevault_schemas.manifest.content import Content
from treevault_schemas.runs.checkpoints import Checkpoint, Commit
from treevault_schemas.runs.refs import Ref
from treevault_schemas.store import Store
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.nodes import map_leaves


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
        size=size,
        spare_a_core=in_background,
    )
    if prepared.ranks and prepared.listing:
        return save_together(prepared.ranks, prepared, commit, new_writer)
    if prepared.ranks:
        return _save_in_job(store, prepared.ranks, prepared, commit, new_writer)
    with _written(prepared, commit, new_writer) as (writer, content):
        return writer.commit(commit, content)


@contextmanager
def _written(
    prepared: Prepared, commit: Commit, new_writer: Callable[..., Writer]
) -> Iterator[tuple[Writer, Content]]:
    total = sum(live.form.nbytes for live in prepared.flat.arrays)
    with progress(f"saving {commit.run}", total) as advance, new_writer(progress=advance) as writer:
        yield writer, _write(writer, prepared)


def _write(writer: Writer, prepared: Prepared) -> Content:
    arrays = {live: write_array(writer, live, held) for live, held in prepared.captured.items()}
    return replace(content_of(prepared.flat, arrays), files=write_files(writer, prepared.files))


def _save_in_job(
    store: Store,
    ranks: Ranks,
    prepared: Prepared,
    commit: Commit,
    new_writer: Callable[..., Writer],
) -> Checkpoint:
    """Save a whole tree from one rank. If other ranks save there too, their trees must be equal."""

    @cache
    def hash_only() -> str:
        with Writer.hasher(store) as hasher:
            return _digest(hasher, _write(hasher, prepared))

    name = commit.run if commit.step is None else f"{commit.run}@{commit.step}"
    series = hash_of(f"{store.create()} {name}".encode())[:32]
    claim = Claim(ranks.job, series, name, ranks.timeout)
    if (equal := claim.take(hash_only)) is not None:
        checkpoint = decode(Checkpoint, equal)
        return checkpoint if ranks.rank else _labelled(store, checkpoint, commit)
    try:
        with _written(prepared, commit, new_writer) as (writer, content):
            digest = cache(partial(_digest, writer, content))
            claim.compare(digest)
            checkpoint = writer.commit(commit, content)
            claim.end(encode(checkpoint), digest())
            return checkpoint
    except BaseException as error:
        claim.end(error)
        raise


def _digest(writer: Writer, content: Content) -> str:
    """Hash the content without the devices of its arrays, since each rank has its own GPU."""
    writer.drain()
    bare = {a: Array(a.form._replace(device=None), a.data) for a in content.arrays if a.form.device}
    if bare:
        tree = map_leaves(
            lambda leaf: bare.get(leaf, leaf) if type(leaf) is Array else leaf, content.tree
        )
        content = replace(content, tree=tree)
    return content.digest


def _labelled(store: Store, checkpoint: Checkpoint, commit: Commit) -> Checkpoint:
    """Give rank 0's labels to the equal checkpoint that a faster rank has saved."""
    ref = Ref(checkpoint.run, checkpoint.step)
    for tag in set(commit.tags) - set(checkpoint.tags):
        checkpoint = store.tag(ref, tag)
    if any(commit.metrics.items() - checkpoint.metrics.items()) or commit.meta != checkpoint.meta:
        checkpoint = store.label(ref, commit.metrics, commit.meta)
    return checkpoint
