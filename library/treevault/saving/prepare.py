"""What a save does in the caller's thread, before anything is copied or stored."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from treevault.adapters.casts import cast_name
from treevault.objects import adapters
from treevault.objects.companions import companions, together
from treevault.objects.flatten import Flat, Live, flatten
from treevault.objects.job import within
from treevault.ranks.meeting import Ranks
from treevault.saving.assignment import Listing
from treevault.saving.capture import Captured, capture_all, is_spread
from treevault.transfer.files import GivenFiles, Listed, list_files, read_now
from treevault_schemas.errors import InvalidInput


@dataclass
class Prepared:
    """A tree that is ready to be stored."""

    flat: Flat = field(default_factory=Flat)
    captured: Mapping[Live, Captured] = field(default_factory=dict)
    files: Listed = field(default_factory=dict)
    ranks: Ranks | None = None
    """The group that this process belongs to, if it has other processes."""
    listing: Listing | None = None
    """Set if the ranks save together."""
    refusal: Exception | None = None
    """Why this rank cannot save, which the other ranks have to hear too."""
    dtype: str | None = None
    """The dtype to cast floating-point arrays to."""
    has_files: bool = False
    """Whether this rank was given files. In a group, only rank 0 lists them."""


def prepare(
    tree: Any,
    files: GivenFiles | None,
    dtype: Any,
    bad_labels: InvalidInput | None,
    process_group: Any,
    rank_timeout: float,
    *,
    read_files: bool = False,
) -> Prepared:
    """Flatten and check the tree. Rank 0 also lists the `files`, and may read them at once."""
    with within(process_group) as job, together(tree):
        ranks = Ranks(job, rank_timeout) if job else None
        is_collective = ranks is not None and process_group is not None
        try:
            flat = flatten(tree)
            tracked = [companion.obj for companion in companions()] if ranks else []
            is_collective |= ranks is not None and _needs_all_ranks(flat, tracked)
            captured = capture_all(flat, alone=not is_collective)
            if bad_labels:
                raise bad_labels
            flat.refuse_faults()
            listed = list_files(None if ranks and is_collective and ranks.rank else files)
            listing = Listing.of(flat, _buffers(flat, tracked)) if is_collective else None
            listed = read_now(listed) if read_files else listed
            name = None if dtype is None else cast_name(dtype)
            return Prepared(
                flat, captured, listed, ranks, listing, dtype=name, has_files=bool(files)
            )
        except Exception as refusal:
            if not is_collective:
                raise
            # A rank that left now would have its next save joined with the others' present one.
            return Prepared(ranks=ranks, listing=Listing(), refusal=refusal)


def _needs_all_ranks(flat: Flat, tracked: list[Any]) -> bool:
    is_split = any(adapter.is_split(obj) for adapter in adapters.in_use() for obj in tracked)
    return is_split or bool(flat.per_rank) or any(map(is_spread, flat.arrays))


def _buffers(flat: Flat, tracked: list[Any]) -> set[Live]:
    """Find the arrays that are buffers of tracked objects."""
    identities = {
        adapter.framework.identity(buffer)
        for adapter in adapters.in_use()
        if adapter.framework
        for obj in tracked
        for buffer in adapter.buffers_of(obj)
    } - {None}
    arrays = flat.arrays if identities else ()
    return {a for a in arrays if a.framework and a.framework.identity(a.value) in identities}
