"""Writing a manifest in parts: each rank stores the list of its own shards' chunks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from treevault.transfer.writer import Writer
from treevault_schemas.chunks.chunk import decode_sized, encode_sized
from treevault_schemas.chunks.reading import Fetch
from treevault_schemas.manifest.content import Content
from treevault_schemas.manifest.parts import Layout, ManifestParts, Part, encode_part
from treevault_schemas.tree.arrays import Array, Sharded
from treevault_schemas.tree.dtypes import numpy_dtype
from treevault_schemas.tree.scalars import Json


def write_part(writer: Writer, shards: Sequence[Array]) -> Json:
    """Store the part that lists these shards' chunks, and return its record for `attach_parts`."""
    writer.drain()
    text, digest = encode_part([chunk for shard in shards for chunk in shard.chunks()])
    stored = writer.text(text.encode())
    writer.drain()
    return [list(map(encode_sized, stored.chunks())), digest]


def attach_parts(
    records: Sequence[Json], fetch: Fetch, arrays: Sequence[Array], layouts: Sequence[Layout]
) -> None:
    """Make the sharded arrays take their chunks from the stored parts."""
    parts = ManifestParts(
        [Part(tuple(map(decode_sized, text)), digest) for text, digest in records]
    )
    parts.fetch = fetch
    for number, (array, layout) in enumerate(zip(arrays, layouts, strict=True)):
        assert isinstance(array.data, Sharded)
        shards = parts.shards(number, layout, numpy_dtype(array.form.dtype).itemsize)
        array.data = replace(array.data, shards=shards)


def keep_parts(writer: Writer, original: Content, copies: Mapping[Array, Array]) -> None:
    """Give the written copies of a content's arrays the parts that it has, if it has any."""
    if original.parts is None:
        return
    ordered = sorted(original.parted.items(), key=lambda item: item[1].number)
    held: list[list[Array]] = [[] for _ in original.parts.parts]
    for array, shards in ordered:
        for part, shard in zip(shards.layout.parts, copies[array].shards, strict=True):
            held[part].append(Array(array.form, shard.data))
    records = [write_part(writer, shards) for shards in held]
    writer.flush()
    arrays, layouts = [copies[a] for a, _ in ordered], [shards.layout for _, shards in ordered]
    attach_parts(records, writer.store.fetch, arrays, layouts)
