"""Making chunks from the ranges of packs that hold them, and checking each against its hash."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from treevault_schemas.chunks.chunk import CHUNK_SIZE, SMALL_LEAF, Chunk, Span, chunk_hash, scratch
from treevault_schemas.limits import KiB

Fetch: TypeAlias = Callable[[Sequence[tuple[Span, memoryview]]], None]

UNREAD = b"\xa5"
"""Stands in for bytes that a pack lacks. Zeros would pass for a chunk of zeros."""
_GAP = 4 * KiB
"""Two ranges this close are fetched as one."""


def read_chunks(fetch: Fetch, reads: Sequence[tuple[Chunk, memoryview]]) -> list[Chunk]:
    """Fill each buffer with its chunk. Returns the chunks that are gone or fail their hash."""
    direct: list[tuple[Span, memoryview]] = []
    gathered: list[Chunk] = []
    plans: list[tuple[Chunk, memoryview, Sequence[Chunk]]] = []
    for chunk, into in reads:
        links: Sequence[Chunk] = list(chunk.links())[::-1] if chunk.base else (chunk,)
        if links[0].stored >= chunk.size >= SMALL_LEAF:
            direct.append((Span(links[0].pack, links[0].offset, chunk.size), into))
            links = links[1:]
        gathered += links
        plans.append((chunk, into, links))
    spans, places = _gather(gathered)
    if direct or spans:
        fetch(direct + spans)
    bad, place = [], iter(places)
    for chunk, into, links in plans:
        stored = [
            buffer[at : at + link.stored] for link, (buffer, at) in zip(links, place, strict=False)
        ]
        if stored and links[0].stored >= chunk.size:
            into[:] = stored[0][: chunk.size]
            links, stored = links[1:], stored[1:]
        if stored:
            _decode(links[0].base is None, stored, into)
        if chunk_hash(into) != chunk.hash:
            bad.append(chunk)
    return bad


def fetch_ranges(fetch: Fetch, links: Sequence[Chunk]) -> list[memoryview]:
    """Give the stored range of each link, unverified."""
    spans, places = _gather(links)
    if spans:
        fetch(spans)
    return [buffer[at : at + link.stored] for link, (buffer, at) in zip(links, places, strict=True)]


def _decode(compressed: bool, stored: list[memoryview], into: memoryview) -> None:
    """Apply the patches, after the whole copy if the first range is a `compressed` one.

    Malformed bytes leave `into` with a wrong hash, which is how they are noticed.
    """
    from treevault_schemas.chunks.encodings import apply_patches, decompress

    based = not compressed or decompress(stored[0], into)
    if not (based and apply_patches(stored[compressed:], into)):
        into[:] = UNREAD * len(into)


def _gather(
    links: Sequence[Chunk],
) -> tuple[list[tuple[Span, memoryview]], list[tuple[memoryview, int]]]:
    """Few spans that cover the links, and for each link its buffer and its offset in that."""
    groups: list[tuple[str, int, int, list[int]]] = []
    for index in sorted(range(len(links)), key=lambda index: links[index][2:4]):
        _, _, pack, offset, stored, _ = links[index]
        if groups:
            last, start, end, members = groups[-1]
            if last == pack and offset <= end + _GAP and offset + stored - start <= CHUNK_SIZE:
                groups[-1] = pack, start, max(end, offset + stored), members
                members.append(index)
                continue
        groups.append((pack, offset, offset + stored, [index]))
    spans, places = [], [(memoryview(b""), 0)] * len(links)
    for pack, start, end, members in groups:
        spans.append((Span(pack, start, end - start), buffer := scratch(end - start)))
        for index in members:
            places[index] = buffer, links[index].offset - start
    return spans, places
