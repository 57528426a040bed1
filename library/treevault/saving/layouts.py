"""Deciding which rank stores which shard, from the boxes that each rank holds of each array."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from treevault_schemas.errors import InvalidInput, TreeMismatch
from treevault_schemas.manifest.parts import Box, Layout
from treevault_schemas.tree.arrays import Shape
from treevault_schemas.tree.scalars import Json
from treevault_schemas.tree.shards import check_cover


class Held(NamedTuple):
    """The boxes that one rank holds. A list that many arrays have is sent only once."""

    choices: Sequence[Sequence[Json]]
    """The distinct lists of boxes, each sorted."""
    chosen: Sequence[int]
    """For each array, the index of its list in `choices`."""

    @classmethod
    def of(cls, boxes: Iterable[Iterable[Box]]) -> "Held":
        choices: dict[tuple[Box, ...], int] = {}
        chosen = [choices.setdefault(tuple(own), len(choices)) for own in boxes]
        return cls(list(choices), chosen)


Twins = dict[int, list[tuple[int, bool]]]
"""By array, for each box of a rank: its place in the layout, and whether this rank stores it. Only
arrays with a box that several ranks hold are listed."""


def lay_out(
    arrays: Sequence[tuple[str, Shape]], ranks: Sequence[Held]
) -> tuple[list[Layout], list[Twins]]:
    """Return each array's layout and each rank's twins. The lowest rank with a box stores it."""
    known: dict[tuple[Shape, tuple[int, ...]], _LaidOut] = {}
    layouts, gaps = [], []
    twins: list[Twins] = [{} for _ in ranks]
    columns = zip(*(held.chosen for held in ranks), strict=True)
    for number, ((path, shape), column) in enumerate(zip(arrays, columns, strict=True)):
        if (shape, column) not in known:
            boxes = [held.choices[choice] for held, choice in zip(ranks, column, strict=True)]
            known[shape, column] = _lay_out(shape, boxes)
        layout, places, gap = known[shape, column]
        layouts.append(layout)
        gaps += [(path, gap)] if gap else []
        for own, found in zip(twins, places, strict=False):
            own[number] = found
    if gaps:
        raise TreeMismatch.at_each("nothing was saved: the ranks' shards do not add up", gaps)
    return layouts, twins


class _LaidOut(NamedTuple):
    layout: Layout
    twins: list[list[tuple[int, bool]]]
    """Each rank's twins of this array. It is empty if no box is held twice."""
    gap: str


def _lay_out(shape: Shape, ranks: Sequence[Sequence[Json]]) -> _LaidOut:
    held = [[(tuple(start), tuple(size)) for start, size in boxes] for boxes in ranks]
    owners = {box: rank for rank in reversed(range(len(held))) for box in held[rank]}
    places = {box: place for place, box in enumerate(sorted(owners))}
    layout = Layout(list(places), [owners[box] for box in places])
    try:
        check_cover(shape, layout.boxes)
    except InvalidInput as error:
        return _LaidOut(layout, [], str(error))
    if sum(map(len, held)) == len(places):
        return _LaidOut(layout, [], "")
    twins = [[(places[box], owners[box] == rank) for box in own] for rank, own in enumerate(held)]
    return _LaidOut(layout, twins, "")
