"""Hints: records that lead from the start of a chunk's hash to a pack that may have the chunk.

Large chunks each have a hint. Of small chunks only a sample has, since one hit leads to a pack
whose index has the others. A hint that is lost or wrong costs only a second copy of the data.
"""

from collections.abc import Iterable, Sequence

from treevault_schemas.chunks.chunk import SMALL_LEAF, Chunk
from treevault_schemas.limits import KiB
from treevault_storage.log.records import Records

_DIGITS = 12
_ALL_LARGE = 16_384
"""A save has hints for this many large chunks, and after that for the ends of each pack."""
_ALL_SMALL, _ALL_TINY = 32, 4
"""A save has hints for this many small chunks, or ones below 1 KiB, and then for one in sixteen."""
_ALL_ASKED = 256


class Sample:
    """Chooses which of one process's new chunks get a hint, pack by pack."""

    def __init__(self, ranks: int = 1) -> None:
        self._small, self._large_left = 0, _ALL_LARGE // ranks

    def of(self, chunks: Sequence[Chunk]) -> list[str]:
        chosen = [*chunks[:1], *chunks[-1:]]
        for chunk in chunks:
            if chunk.size >= SMALL_LEAF:
                self._large_left -= 1
                is_chosen = self._large_left >= 0
            else:
                self._small += 1
                first = _ALL_TINY if chunk.size < KiB else _ALL_SMALL
                is_chosen = self._small <= first or _is_sampled(chunk.hash)
            if is_chosen:
                chosen.append(chunk)
        return sorted({chunk.hash[:_DIGITS] for chunk in chosen})


def hinted_packs(records: Records, wanted: Iterable[tuple[str, int]]) -> set[str]:
    """Return the packs that hints name for these hashes and sizes."""
    asked = (
        hash
        for number, (hash, size) in enumerate(wanted)
        if size >= SMALL_LEAF or number < _ALL_ASKED or _is_sampled(hash)
    )
    return {pack for hash in asked if (pack := records.get(f"hint/{hash[:_DIGITS]}"))}


def add(records: Records, pack: str, hints: str) -> None:
    for hint in hints.split():
        records.put(f"hint/{hint}", pack)


def remove(records: Records, pack: str, hints: str) -> None:
    for hint in hints.split():
        if records.get(f"hint/{hint}") == pack:
            records.put(f"hint/{hint}", None)


def _is_sampled(hash: str) -> bool:
    return hash[16] == "0"
