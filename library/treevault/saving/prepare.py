"""What a save does in the caller's thread, before anything is copied or stored."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from treevault.objects.flatten import Flat, Live, flatten
from treevault.objects.job import current_group
from treevault.ranks.group import ALONE, Group
from treevault.saving.capture import Captured, capture_all, is_spread
from treevault.transfer.files import GivenFiles, Listed, list_files, read_now
from treevault_schemas.errors import InvalidInput
from treevault_schemas.tree.paths import leaves_with_paths


@dataclass
class Prepared:
    flat: Flat
    group: Group
    captured: Mapping[Live, Captured] = field(default_factory=dict)
    files: Listed = field(default_factory=dict)
    spread: dict[Live, str] = field(default_factory=dict)
    """The arrays that span processes with their paths, in the same order on all ranks."""
    refusal: Exception | None = None
    """Why this rank cannot save, which the other ranks have to hear too."""


def prepare(
    tree: Any,
    files: GivenFiles | None,
    bad_labels: InvalidInput | None,
    rank_timeout: float,
    *,
    read_files: bool = False,
) -> Prepared:
    """Flatten and check the tree. Rank 0 also lists the `files`, and may read them at once."""
    flat, group = flatten(tree), current_group(rank_timeout)
    spread = _spread_arrays(flat) if group.size > 1 else {}
    if not (spread or flat.per_rank):
        group = ALONE
    flat.per_rank.sort()  # The ranks may have their keys in different orders.
    captured = capture_all(flat)
    try:
        if bad_labels:  # A rank that left now would have its next save joined with this one.
            raise bad_labels
        flat.refuse_faults()
        listed = list_files(None if group.rank else files)
        return Prepared(flat, group, captured, read_now(listed) if read_files else listed, spread)
    except InvalidInput as refusal:
        if group.size == 1:
            raise
        return Prepared(flat, group, refusal=refusal)


def _spread_arrays(flat: Flat) -> dict[Live, str]:
    spread = set(filter(is_spread, flat.arrays))
    leaves = leaves_with_paths(flat.tree) if spread else ()
    places = {path: leaf for path, leaf in leaves if type(leaf) is Live and leaf in spread}
    return {places[path]: path for path in sorted(places)}
