"""Committing content that is stored somewhere already. Only the chunks that a store lacks move."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from treevault.transfer.progress import progress
from treevault.transfer.reader import Reader
from treevault.transfer.write_parts import keep_parts
from treevault.transfer.writer import Writer
from treevault_schemas.chunks.chunk import SMALL_LEAF, Chunk, scratch
from treevault_schemas.chunks.slots import chunks_by_slot
from treevault_schemas.limits import UNLIMITED, MiB
from treevault_schemas.manifest.content import Content
from treevault_schemas.runs.checkpoints import Checkpoint, Commit
from treevault_schemas.store import Store
from treevault_schemas.tree.arrays import Array, Form, Sharded
from treevault_schemas.tree.nodes import map_leaves

_BATCH_BYTES, _BATCH_CHUNKS = 32 * MiB, 4096


class _Wanted(NamedTuple):
    size: int
    form: Form
    slot: str


def resend(
    reader: Reader, store: Store, commit: Commit, compress: bool, spares: Iterable[Reader] = ()
) -> Checkpoint:
    """Commit the reader's content. A chunk that is damaged there is looked for in the `spares`."""
    content = reader.content
    slots = {chunk.hash: slot for slot, chunk in chunks_by_slot(content.stored).items()}
    wanted = {
        chunk.hash: _Wanted(chunk.size, array.form, slots.get(chunk.hash, ""))
        for array in content.stored
        for chunk in array.chunks()
    }
    with Writer(store, run=commit.run, compress=compress, limits=UNLIMITED) as writer:
        # A small checkpoint goes with its commit, in one request, as a small save does.
        is_small = not content.parts and sum(item.size for item in wanted.values()) < SMALL_LEAF
        sent = _send(reader, writer, wanted) if is_small else []
        asked = [(hash, item.size, item.slot) for hash, item in wanted.items()]
        placed = {
            chunk.hash: chunk
            for at in range(0, len(asked), _BATCH_CHUNKS)
            for chunk in filter(None, writer.look_up(asked[at : at + _BATCH_CHUNKS]))
        }
        lacking = {hash: item for hash, item in wanted.items() if hash not in placed}
        sent += _send(reader, writer, lacking) if lacking else []
        for spare in spares if lacking else ():
            sent += _send(spare, writer, lacking)
            if not lacking:
                break
        if lacking:
            raise reader.damage(
                [a for a in content.stored if any(chunk.hash in lacking for chunk in a.chunks())]
            )
        writer.keep_for_commit()
        writer.flush()
        placed |= {chunk.hash: chunk for array in sent for chunk in array.chunks()}
        return writer.commit(commit, _with_chunks(writer, content, placed))


def _send(reader: Reader, writer: Writer, lacking: dict[str, _Wanted]) -> list[Array]:
    """Pass on the lacking chunks that the reader has, and strike off those that were sound."""
    chunks = {chunk.hash: chunk for chunk in reader.content.chunks() if chunk.hash in lacking}
    sent, size = [], sum(chunk.size for chunk in chunks.values())
    with progress(f"copying {reader.checkpoint.ref}", size) as advance:
        for batch in _batches(chunks.values()):
            reads = [(chunk, scratch(chunk.size)) for chunk in batch]
            bad = reader.read_chunks(reads)
            for chunk, data in reads:
                if chunk not in bad:
                    _, form, slot = lacking.pop(chunk.hash)
                    sent.append(writer.chunk(form, data, slot))
                advance(chunk.size)
    return sent


def _batches(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    batch, size = [], 0
    for chunk in chunks:
        batch.append(chunk)
        size += chunk.size
        if size >= _BATCH_BYTES or len(batch) == _BATCH_CHUNKS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _with_chunks(writer: Writer, content: Content, placed: Mapping[str, Chunk]) -> Content:
    def moved(chunks: Iterable[Chunk]) -> tuple[Chunk, ...]:
        return tuple([placed[chunk.hash] for chunk in chunks])

    def anew(array: Array) -> Array:
        if not isinstance(array.data, Sharded):
            return Array(array.form, moved(array.data))
        shards = tuple(shard._replace(data=moved(shard.data)) for shard in array.shards)
        return Array(array.form, replace(array.data, shards=shards))

    new = {array: anew(array) for array in content.stored}
    keep_parts(writer, content, new)
    tree = map_leaves(lambda leaf: new[leaf] if type(leaf) is Array else leaf, content.tree)
    files = {name: new[file] for name, file in content.files.items()}
    by_rank = {new[a]: [new[own] for own in each] for a, each in content.ranked.items()}
    return Content(tree, content.types, files, by_rank)
