"""Checkpoints from one store to another. Only the chunks that the destination lacks are stored."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from treevault.transfer.boxes import box
from treevault.transfer.progress import progress
from treevault.transfer.reader import Reader
from treevault.transfer.sources import Source
from treevault.transfer.writer import Writer
from treevault_schemas.arrays import Array, Sharded
from treevault_schemas.checkpoints import Checkpoint, Commit
from treevault_schemas.content import Content
from treevault_schemas.errors import NotFound
from treevault_schemas.limits import UNLIMITED
from treevault_schemas.nodes import map_leaves
from treevault_schemas.refs import Ref
from treevault_schemas.store import Store, every_item


def copy(source: Store, ref: Ref, destination: Store, compress: bool) -> Checkpoint:
    with (
        Reader(source, ref) as reader,
        progress(f"copying {reader.checkpoint.ref}", reader.content.nbytes) as advance,
        Writer(
            destination, run=ref.run, compress=compress, limits=UNLIMITED, progress=advance
        ) as writer,
    ):

        def send(array: Array) -> Array:
            if not isinstance(array.data, Sharded):
                return writer.array(array.form, Source(reader.stream(array)))
            shards = (
                (start, shape, Source(reader.stream(array, box(start, shape))))
                for start, shape, _ in array.shards
            )
            return writer.sharded(array.form, array.data, shards)

        old, content = reader.checkpoint, reader.content
        sent = {array: send(array) for array in content.stored}
        tree = map_leaves(lambda leaf: sent[leaf] if type(leaf) is Array else leaf, content.tree)
        files = {name: sent[array] for name, array in content.files.items()}
        commit = Commit(old.run, old.step, old.metrics, old.meta, old.tags)
        return writer.commit(commit, Content(tree, content.types, files))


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
