"""Sets of byte ranges, as the sorted list of their starts and ends: [start, end, start, end, …]."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import TypeAlias

from treevault_schemas.chunks.chunk import Chunk

Ranges: TypeAlias = list[int]
Uses: TypeAlias = dict[str, Ranges]
"""For each pack, the ranges of it that something needs."""


def pairs(ranges: Ranges) -> Iterator[tuple[int, int]]:
    return zip(ranges[::2], ranges[1::2], strict=True)


def merged(given: Iterable[tuple[int, int]]) -> Ranges:
    """The union of (start, end) pairs.

    >>> merged([(4, 6), (0, 2), (2, 3)])
    [0, 3, 4, 6]
    """
    ranges: Ranges = []
    for start, end in sorted(given):
        if ranges and start <= ranges[-1]:
            ranges[-1] = max(ranges[-1], end)
        else:
            ranges += start, end
    return ranges


def length(ranges: Ranges) -> int:
    return sum(ranges[1::2]) - sum(ranges[::2])


def contains(ranges: Ranges, start: int, end: int) -> bool:
    at = bisect_right(ranges, start)
    return at % 2 == 1 and end <= ranges[at]


def covers(outer: Ranges, inner: Ranges) -> bool:
    return all(contains(outer, start, end) for start, end in pairs(inner))


def uses_of(chunks: Iterable[Chunk]) -> Uses:
    """What these chunks, and their bases, need."""
    found: dict[str, list[tuple[int, int]]] = {}
    for chunk in chunks:
        for link in chunk.links() if chunk.base else (chunk,):
            found.setdefault(link.pack, []).append((link.offset, link.offset + link.stored))
    return {pack: merged(given) for pack, given in found.items()}


def union(several: Iterable[Mapping[str, Ranges]]) -> Uses:
    found: dict[str, set[tuple[int, int]]] = {}
    for uses in several:
        for pack, ranges in uses.items():
            found.setdefault(pack, set()).update(pairs(ranges))
    return {pack: merged(given) for pack, given in found.items()}


def difference(ranges: Ranges, taken: Ranges) -> Ranges:
    """Return what is left of the ranges without those that are taken.

    >>> difference([0, 9], [0, 2, 4, 5, 8, 12])
    [2, 4, 5, 8]
    """
    edges = sorted({*ranges, *taken})
    return merged(
        (start, end)
        for start, end in pairwise(edges)
        if contains(ranges, start, end) and not contains(taken, start, end)
    )
