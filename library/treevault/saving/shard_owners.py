"""Deciding which rank stores which shard, from the boxes that each rank holds of each array."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from treevault_schemas.errors import InvalidInput, TreeMismatch
from treevault_schemas.manifest.parts import Box, Layout
from treevault_schemas.tree.arrays import Shape
from treevault_schemas.tree.scalars import Json
from treevault_schemas.tree.shards import check_cover


class Held(NamedTuple):
    """The boxes that one rank holds. A list of boxes that many arrays have is sent only once."""

    choices: Sequence[Sequence[Json]]
    """The distinct lists of boxes, each sorted."""
    chosen: Sequence[int]
    """For each of the rank's arrays, the index of its list in `choices`."""

    @classmethod
    def of(cls, boxes: Iterable[Iterable[Box]]) -> "Held":
        choices: dict[tuple[Box, ...], int] = {}
        chosen = [choices.setdefault(tuple(own), len(choices)) for own in boxes]
        return cls(list(choices), chosen)


Twins = dict[int, list[tuple[int, bool]]]
"""For each array of which several ranks hold the same box, and for each of one rank's boxes: the
box's place in the layout, and whether this rank stores it."""


def lay_out(
    arrays: Sequence[tuple[str, Shape]], ranks: Sequence[tuple[tuple[int, ...], Held]]
) -> tuple[list[Layout], list[Twins]]:
    """Return each array's layout and each rank's twins. The lowest rank with a box stores it.

    Each rank gives the indexes in `arrays` of the arrays that it has, and its boxes of those.
    """
    # Ranks with the same arrays, and then arrays with the same boxes, are worked out only once.
    alike: dict[tuple[int, ...], list[int]] = {}
    for rank, (numbers, _) in enumerate(ranks):
        alike.setdefault(numbers, []).append(rank)
    holders: list[list[tuple[int, tuple[int, ...]]]] = [[] for _ in arrays]
    for numbers, members in alike.items():
        columns = zip(*(ranks[rank][1].chosen for rank in members), strict=True)
        for number, column in zip(numbers, columns, strict=True):
            holders[number].append((members[0], column))
    peers = {members[0]: members for members in alike.values()}

    known: dict[object, _LaidOut] = {}
    layouts, gaps = [], []
    twins: list[Twins] = [{} for _ in ranks]
    for number, (path, shape) in enumerate(arrays):
        if (key := (shape, *holders[number])) not in known:
            boxes = {
                rank: ranks[rank][1].choices[choice]
                for first, column in holders[number]
                for rank, choice in zip(peers[first], column, strict=True)
            }
            known[key] = _lay_out(shape, boxes)
        layout, places, gap = known[key]
        layouts.append(layout)
        gaps += [(path, gap)] if gap else []
        for rank, found in places.items():
            twins[rank][number] = found
    if gaps:
        raise TreeMismatch.at_each("nothing was saved: the ranks' shards do not add up", gaps)
    return layouts, twins


class _LaidOut(NamedTuple):
    layout: Layout
    twins: dict[int, list[tuple[int, bool]]]
    """Each rank's twins of this array. It is empty if no box is held twice."""
    gap: str


def _lay_out(shape: Shape, ranks: dict[int, Sequence[Json]]) -> _LaidOut:
    held = {rank: [(tuple(start), tuple(size)) for start, size in ranks[rank]] for rank in ranks}
    owners = {box: rank for rank in sorted(held, reverse=True) for box in held[rank]}
    places = {box: place for place, box in enumerate(sorted(owners))}
    layout = Layout(list(places), [owners[box] for box in places])
    try:
        check_cover(shape, layout.boxes)
    except InvalidInput as error:
        return _LaidOut(layout, {}, str(error))
    if sum(map(len, held.values())) == len(places):
        return _LaidOut(layout, {}, "")
    twins = {rank: [(places[box], owners[box] == rank) for box in held[rank]] for rank in held}
    return _LaidOut(layout, twins, "")
