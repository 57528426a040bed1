"""The first round of a group's save: each rank lists its arrays, and rank 0 says who stores which.

An array is known by its paths. The lowest rank that holds it, or that holds one of its shards,
stores those bytes. The other ranks only hash theirs, to prove that they are equal.
"""

import json
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from treevault.objects.flatten import Flat, Live
from treevault.saving.capture import is_spread
from treevault.saving.shard_owners import Held, lay_out
from treevault.saving.union import DISAGREE
from treevault_schemas.errors import TreeMismatch
from treevault_schemas.tree.paths import leaves_with_paths
from treevault_schemas.tree.scalars import Json


@dataclass
class Listing:
    """The arrays of one rank that other ranks may hold too, by kind, each with its paths."""

    sharded: dict[Live, list[str]] = field(default_factory=dict)
    """The arrays that span processes, in the order of their paths."""
    whole: dict[Live, list[str]] = field(default_factory=dict)
    buffer: dict[Live, list[str]] = field(default_factory=dict)
    """The buffers of tracked modules, whose values may differ between the ranks."""

    @classmethod
    def of(cls, flat: Flat, buffers: Container[Live] = ()) -> "Listing":
        paths: dict[Live, list[str]] = {}
        for path, leaf in sorted(leaves_with_paths(flat.tree), key=lambda item: item[0]):
            # An optimizer's groups are not joined by path, so each rank stores their tensors.
            if type(leaf) is Live and not leaf.per_rank and "['param_groups'][" not in path:
                paths.setdefault(leaf, []).append(path)
        listing = cls()
        for live, own in paths.items():
            kind = "sharded" if is_spread(live) else "buffer" if live in buffers else "whole"
            vars(listing)[kind][live] = own
        return listing

    def text(self) -> str:
        """Encode the listing as text, which is equal on the ranks that have the same arrays."""
        return json.dumps(
            {
                kind: [[paths, live.form.dtype, live.form.shape] for live, paths in arrays.items()]
                for kind, arrays in vars(self).items()
            }
        )


class Announcement(NamedTuple):
    """What a rank tells rank 0 in the first round."""

    per_rank: list[str]
    listing: str
    held: Json
    """The boxes that it holds of its sharded arrays, as a `Held`."""
    buffers: list[str]
    """The fingerprint of each of its buffers."""
    dtype: str | None
    has_files: bool
    labels: Json
    """Its metrics, meta, tags and parents, from `labels_of`."""


class Orders(NamedTuple):
    """What rank 0 tells a rank to store. The numbers are indexes into the rank's own listing."""

    twins: list[tuple[int, Json]]
    whole: list[int]
    buffers: list[int]


class Plan:
    """Rank 0's decisions. Making it raises TreeMismatch if the ranks' arrays do not go together."""

    def __init__(self, announcements: Iterable[Json]) -> None:
        ranks = [Announcement(*fields) for fields in announcements]
        self.per_rank, self.labels = ranks[0].per_rank, [own.labels for own in ranks]
        listings: dict[str, tuple[int, Json]] = {}
        for rank, own in enumerate(ranks):
            if own.per_rank != self.per_rank:
                raise TreeMismatch(
                    f"the ranks disagree on the per-rank paths: rank 0 has {self.per_rank}, rank "
                    f"{rank} has {own.per_rank}; give a rank without such state PerRank(None)"
                )
            if own.dtype != ranks[0].dtype:
                found = f"rank 0 has {ranks[0].dtype}, rank {rank} has {own.dtype}"
                raise TreeMismatch(f"the ranks disagree on dtype=: {found}")
            if own.has_files and not ranks[0].has_files:
                raise TreeMismatch(f"rank {rank} passed files=, but only rank 0's files are saved")
            if own.listing not in listings:
                listings[own.listing] = rank, json.loads(own.listing)
        owners = _owners(listings.values())
        _check_buffers(ranks, {text: listing for text, (_, listing) in listings.items()})

        shapes = {
            paths[0]: tuple(shape)
            for _, listing in listings.values()
            for paths, _, shape in listing["sharded"]
        }
        self.sharded = sorted(shapes)
        """The first path of each sharded array. Its index here is its number in the manifest."""
        places = {path: number for number, path in enumerate(self.sharded)}
        numbers = {
            text: tuple([places[paths[0]] for paths, *_ in listing["sharded"]])
            for text, (_, listing) in listings.items()
        }
        self.layouts, self.twins = lay_out(
            [(path, shapes[path]) for path in self.sharded],
            [(numbers[own.listing], Held(*own.held)) for own in ranks],
        )

        self.buffers: dict[str, dict[int, tuple[int, int]]] = {}
        """For each buffer's first path and each rank that has it: the rank that stores those
        values, and their index among the buffers which that rank stores."""
        self._stored_buffers: dict[tuple[str, str], tuple[int, int]] = {}
        self.orders = []
        for rank, own in enumerate(ranks):
            (first, listing), twins = listings[own.listing], self.twins[rank]
            whole = enumerate(listing["whole"] if rank == first else ())
            shared = enumerate(numbers[own.listing] if twins else ())
            self.orders.append(
                Orders(
                    [(index, twins[number]) for index, number in shared if number in twins],
                    [index for index, (paths, *_) in whole if rank in map(owners.get, paths)],
                    self._place_buffers(rank, listing["buffer"], own.buffers),
                )
            )

    def _place_buffers(self, rank: int, listed: Json, fingerprints: list[str]) -> list[int]:
        """Return the buffers that the rank stores: those with values that no lower rank has."""
        own: list[int] = []
        for index, ((paths, *_), fingerprint) in enumerate(zip(listed, fingerprints, strict=True)):
            place = self._stored_buffers.setdefault((paths[0], fingerprint), (rank, len(own)))
            self.buffers.setdefault(paths[0], {})[rank] = place
            own += [index] if place[0] == rank else []
        return own


def _check_buffers(ranks: list[Announcement], listings: dict[str, Json]) -> None:
    """Refuse a buffer whose values differ between modules that are no replicas of each other.

    Such values go back by rank, so on another split each stage would get another stage's.
    """

    @cache
    def parameters(text: str, module: str) -> set[str]:
        arrays = (*listings[text]["whole"], *listings[text]["sharded"])
        return {path for paths, *_ in arrays for path in paths if path.startswith(module)}

    firsts: dict[str, tuple[int, str]] = {}
    faults: dict[str, str] = {}
    for rank, own in enumerate(ranks):
        for (paths, *_), values in zip(listings[own.listing]["buffer"], own.buffers, strict=True):
            first, first_values = firsts.setdefault(paths[0], (rank, values))
            if values != first_values and own.listing != ranks[first].listing:
                module = paths[0].rpartition("['")[0]
                ours, theirs = (parameters(ranks[r].listing, module) for r in (first, rank))
                if ours != theirs and ours.isdisjoint(theirs):
                    cause = f"ranks {first} and {rank} hold different parts of the model"
                    faults.setdefault(paths[0], f"{cause}; give each part's buffer its own name")
    if faults:
        raise TreeMismatch.at_each(DISAGREE, list(faults.items()))


def _owners(listings: Iterable[tuple[int, Json]]) -> dict[str, int]:
    """Find the lowest rank that has each path, and refuse paths that hold different arrays."""
    found: dict[str, tuple[int, str]] = {}
    faults: dict[str, str] = {}
    for rank, listing in listings:
        for kind, arrays in listing.items():
            for paths, dtype, shape in arrays:
                # Shards and buffers go by their first path, which all ranks must therefore share.
                tie = f" tied to {paths[0]}" if kind != "whole" else ""
                for index, path in enumerate(paths):
                    shown = f"a {kind} {dtype}{shape}{tie * bool(index)}"
                    first, other = found.setdefault(path, (rank, shown))
                    if other != shown:
                        faults.setdefault(
                            path, f"rank {first} has {other}, rank {rank} has {shown}"
                        )
    if faults:
        raise TreeMismatch.at_each(DISAGREE, list(faults.items()))
    return {path: rank for path, (rank, _) in found.items()}
