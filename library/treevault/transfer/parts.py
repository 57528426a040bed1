"""Writing a manifest in parts: a rank lists its own chunks, and rank 0 stores the lists unread."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, chain

from treevault.transfer.sources import Source
from treevault.transfer.writer import Writer
from treevault_schemas.chunks.chunk import CHUNK_SIZE, Buffer, Chunk
from treevault_schemas.manifest.content import Content
from treevault_schemas.manifest.parts import Layout, Part, Parts, encode_part
from treevault_schemas.tree.arrays import Array, Sharded
from treevault_schemas.tree.dtypes import numpy_dtype

_PROBES = 8


def store_parts(
    writer: Writer,
    parts: Sequence[tuple[str, str]],
    arrays: Sequence[Array],
    layouts: Sequence[Layout],
) -> None:
    """Store each part's (text, digest), and make the arrays, which are sharded, read from them."""
    if not arrays:
        return
    texts = [writer.text(text.encode()) for text, _ in parts]
    writer.flush()
    stored = Parts([Part(t.chunks(), digest) for t, (_, digest) in zip(texts, parts, strict=True)])
    stored.fetch = writer.store.fetch
    for number, (array, layout) in enumerate(zip(arrays, layouts, strict=True)):
        assert isinstance(array.data, Sharded)
        shards = stored.shards(number, layout, numpy_dtype(array.form.dtype).itemsize)
        array.data = replace(array.data, shards=shards)


def keep_parts(writer: Writer, original: Content, copies: Mapping[Array, Array]) -> None:
    """Give the written copies of a content's arrays the parts that it has, if it has any."""
    if original.parts is None:
        return
    ordered = sorted(original.parted.items(), key=lambda item: item[1].number)
    chunks: list[list[Chunk]] = [[] for _ in original.parts.parts]
    for array, shards in ordered:
        for part, shard in zip(shards.layout.parts, copies[array].shards, strict=True):
            chunks[part] += shard.data
    arrays, layouts = [copies[a] for a, _ in ordered], [shards.layout for _, shards in ordered]
    store_parts(writer, list(map(encode_part, chunks)), arrays, layouts)


def probes(sources: list[Source], sizes: Sequence[int]) -> Iterator[Buffer]:
    """Yield the first chunks of a few sources, by which a store finds a similar checkpoint.

    A source that can be read only once is replaced in the list by one that starts over.
    """
    step = sum(sizes) / _PROBES
    for index, end in enumerate(accumulate(sizes)):
        if sizes[index] and (end - sizes[index] + step / 2) // step < (end + step / 2) // step:
            rest, taken = iter(sources[index].buffers), list[Buffer]()
            while sum(map(len, taken)) < CHUNK_SIZE and (buffer := next(rest, None)):
                taken.append(buffer)
            sources[index] = sources[index]._replace(buffers=chain(taken, rest))
            yield memoryview(taken[0] if len(taken) == 1 else b"".join(taken))[:CHUNK_SIZE]
