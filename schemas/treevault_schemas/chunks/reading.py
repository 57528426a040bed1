"""Making chunks from the ranges of packs that hold them, and checking each against its hash."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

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
    small: list[tuple[Chunk, memoryview]] = []  # These are only copied, and may be very many.
    for read in reads:
        chunk, into = read
        if chunk.stored == chunk.size < SMALL_LEAF:
            small.append(read)
            continue
        links: Sequence[Chunk] = list(chunk.links())[::-1] if chunk.base else (chunk,)
        if links[0].stored >= chunk.size >= SMALL_LEAF:
            direct.append((Span(links[0].pack, links[0].offset, chunk.size), into))
            links = links[1:]
        gathered += links
        plans.append((chunk, into, links))
    spans, places = _gather([chunk for chunk, _ in small] + gathered)
    if direct or spans:
        fetch(direct + spans)
    bad, place = [], iter(places)
    for (chunk, into), (buffer, at) in zip(small, place, strict=False):
        into[:] = buffer[at : at + chunk.size]
        if chunk_hash(into) != chunk.hash:
            bad.append(chunk)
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
    groups: list[list[Any]] = []  # Each is a pack, a start, an end and the numbers of its links.
    last: list[Any] = [None]
    order = list(map(itemgetter(2, 3), links))
    for index in sorted(range(len(links)), key=order.__getitem__):
        pack, offset = order[index]
        end = offset + links[index].stored
        if last[0] != pack or offset > last[2] + _GAP or end - last[1] > CHUNK_SIZE:
            groups.append(last := [pack, offset, end, []])
        elif end > last[2]:
            last[2] = end
        last[3].append(index)
    spans, places = [], [(memoryview(b""), 0)] * len(links)
    for pack, start, end, members in groups:
        spans.append((Span(pack, start, end - start), buffer := scratch(end - start)))
        for index in members:
            places[index] = buffer, links[index].offset - start
    return spans, places
