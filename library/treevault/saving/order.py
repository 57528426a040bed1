"""The order that names have in a whole model, worked out from each rank's order of its own."""

import re
from collections.abc import Iterable, Sequence
from graphlib import CycleError, TopologicalSorter
from heapq import heappop, heappush
from itertools import chain, groupby, pairwise
from typing import NamedTuple

_LAST_NUMBER = re.compile(r"[0-9]{1,18}(?=[^0-9]*$)")


class Order(NamedTuple):
    names: list[str]
    is_certain: bool
    """False if the ranks' orders also allow another order, or contradict each other."""


def merged(orders: Iterable[Sequence[str]], depth: int = 0) -> Order:
    """Merge lists of dotted names, so that each keeps its order and each module stays together.

    Numbered modules go by their numbers, which is certain if a rank has several in that order.

    >>> merged([["gate", "e0.w", "e2.w", "norm"], ["gate", "e1.w", "e3.w", "norm"]])
    Order(names=['gate', 'e0.w', 'e1.w', 'e2.w', 'e3.w', 'norm'], is_certain=True)
    >>> merged([["encoder.w"], ["decoder.w"]])
    Order(names=['encoder.w', 'decoder.w'], is_certain=False)
    """
    lists = list(dict.fromkeys(tuple(dict.fromkeys(order)) for order in orders if order))
    if len(lists) < 2:
        return Order(list(chain(*lists)), True)
    outlines, members = [], dict[str, list[list[str]]]()
    for names in lists:
        outline = []
        for module, own in groupby(names, lambda name: ".".join(name.split(".")[: depth + 1])):
            outline.append(module)
            members.setdefault(module, []).append(list(own))
        if len(set(outline)) < len(outline):  # This rank's list does not go module by module.
            return _sorted(lists)
        outlines.append(outline)
    modules = _with_numbers(outlines)
    inner = [merged(members[module], depth + 1) for module in modules.names]
    whole = [name for order in inner for name in order.names]
    # Lists that were sorted as text would have "10" before "2".
    may_be_text = whole != sorted(whole) and all(list(own) == sorted(own) for own in lists)
    return Order(whole, all(order.is_certain for order in (modules, *inner)) and not may_be_text)


def _with_numbers(orders: Sequence[Sequence[str]]) -> Order:
    """Merge the lists, and let the numbers in the names settle what the lists leave open."""
    if (plain := _sorted(orders)).is_certain:
        return plain
    numbers = {name: int(found[0]) for name in plain.names if (found := _LAST_NUMBER.search(name))}
    family_of = {name: _LAST_NUMBER.sub("0", name) for name in numbers}
    families: dict[str, list[str]] = {}
    for name in sorted(numbers, key=numbers.__getitem__):
        families.setdefault(family_of[name], []).append(name)
    order = _sorted([*orders, *families.values()], otherwise=plain.names)
    held = ([family_of[name] for name in own if name in numbers] for own in orders)
    shown = {first for own in held for first, second in pairwise(sorted(own)) if first == second}
    is_shown = all(family in shown or len(names) == 1 for family, names in families.items())
    return Order(order.names, order.is_certain and is_shown)


def _sorted(orders: Sequence[Sequence[str]], otherwise: Sequence[str] = ()) -> Order:
    """Sort the names topologically. Where several could be next, take the one that came first."""
    places = {name: place for place, name in enumerate(dict.fromkeys(chain(*orders)))}
    graph: TopologicalSorter[str] = TopologicalSorter(dict.fromkeys(places, ()))
    pairs = {pair for order in orders for pair in pairwise(order)}
    for earlier, later in pairs:
        graph.add(later, earlier)
    try:
        graph.prepare()
    except CycleError:
        return Order(list(otherwise or places), False)
    names: list[str] = []
    ready: list[tuple[int, str]] = []
    while graph.is_active():
        for name in graph.get_ready():
            heappush(ready, (places[name], name))
        names.append(heappop(ready)[1])
        graph.done(names[-1])
    return Order(names, pairs.issuperset(pairwise(names)))
