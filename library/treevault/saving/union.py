"""The union of several trees by path, such as the trees of a job's ranks.

Mappings get the keys of all trees, and an optimizer's groups get all parameters. Everything else
has to be equal in the trees that have it, and is taken from the first.
"""

from collections.abc import Container, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeAlias

from treevault.objects.freezing import freeze
from treevault.objects.state_dicts import (
    PARAM_LISTS,
    is_saved_optimizer,
    saved_attributes,
    saved_items,
    unordered_group,
)
from treevault.saving.order import merged
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.nodes import LIST, ORDERED_DICT, Node, Tree
from treevault_schemas.tree.paths import entry
from treevault_schemas.tree.scalars import Json, encode_scalar, show
from treevault_schemas.tree.types import Types, describe

DISAGREE = "nothing was saved: the ranks disagree"
_HINT = "; wrap state that is meant to differ in treevault.PerRank"

Sides: TypeAlias = Sequence[tuple[int, Tree]]
"""What several ranks have at one path, each with its rank, lowest first."""


class Union:
    """Joins trees, and collects in `faults` a cause for each path at which they disagree."""

    def __init__(self, types: Types, unchecked: Container[str] = ()) -> None:
        self._types, self._unchecked = types, unchecked
        self.faults: dict[str, str] = {}

    def join(self, sides: Sides, path: str = "", hint: str = _HINT) -> Tree:
        rank, first = sides[0]
        if len(sides) == 1 or path in self._unchecked:
            return first
        for other_rank, other in sides[1:]:
            if not self._are_alike(first, other):
                ours, theirs = _shown(first), _shown(other)
                cause = f"rank {rank} has {ours}, rank {other_rank} has {theirs}"
                if ours == theirs:
                    cause = f"its values differ between rank {rank} and rank {other_rank}"
                self.faults.setdefault(path, cause + hint)
                return first
        return self._join_nodes(sides, path, hint) if type(first) is Node else first

    def _are_alike(self, ours: Tree, theirs: Tree) -> bool:
        """Tell whether two leaves are equal, or two nodes can be joined."""
        if type(ours) is Array and type(theirs) is Array:
            return bool(ours.same_bytes(theirs))
        if not (type(ours) is Node and type(theirs) is Node):
            if {type(ours), type(theirs)} & {Node, Array}:
                return False
            return repr(encode_scalar(ours)) == repr(encode_scalar(theirs))
        if ours.type != theirs.type:
            return False
        if ours.context != theirs.context and _attributes(ours) != _attributes(theirs):
            return False
        is_mapping = describe(ours.type, self._types).kind == "mapping"
        return is_mapping or set(_entries(ours)) == set(_entries(theirs))

    def _join_nodes(self, sides: Sides, path: str, hint: str) -> Tree:
        first = sides[0][1]
        below: dict[str, list[tuple[int, Tree]]] = {}
        keys: dict[str, Tree] = {}
        orders = []
        for rank, node in sides:
            orders.append(_entries(node))
            keys |= dict(zip(orders[-1], node.keys or (), strict=False))
            for text, child in zip(orders[-1], node.children, strict=True):
                below.setdefault(text, []).append((rank, child))
        joined = {}
        if all(is_saved_optimizer(node) for _, node in sides):
            if all(map(_has_names, (node for _, node in sides))):
                groups = "['param_groups']"
                joined[groups] = self._join_groups(below[groups], path + groups)
            else:
                hint = (
                    "; if the ranks optimize different parameters, name those by tracking the "
                    "model in the same tree, or with track(optimizer, model=model)"
                )
        order = merged(orders).names
        children = [joined.get(text) or self.join(below[text], path + text, hint) for text in order]
        new_keys = None if first.keys is None else [keys[text] for text in order]
        return replace(first, children=children, keys=new_keys, context=_joined_context(sides))

    def _join_groups(self, sides: Sides, path: str) -> Node:
        """Join optimizer groups that share a parameter or, failing that, have equal settings."""
        joined: list[list[tuple[int, Tree]]] = []
        places: dict[str, int] = {}
        orders: list[list[int]] = []
        for rank, groups in sides:
            orders.append([])
            for index, group in enumerate(groups.children):
                names = saved_items(group)["params"].children
                place = next((places[name] for name in names if name in places), None)
                free = [at for at, members in enumerate(joined) if members[-1][0] != rank]
                for at in sorted(free, key=lambda at: at != index) if place is None else ():
                    trial = Union(self._types, [f"[{key!r}]" for key in PARAM_LISTS])
                    trial.join([joined[at][0], (rank, group)])
                    if not trial.faults:
                        place = at
                        break
                if place is None:
                    place = len(joined)
                    joined.append([])
                joined[place].append((rank, group))
                orders[-1].append(place)
                if any(places.setdefault(name, place) != place for name in names):
                    self.faults.setdefault(path, f"rank {rank} groups its parameters differently")
        lists = [merged(saved_items(g)["params"].children for _, g in own) for own in joined]
        whole = [
            self._join_group(own, lists[at].names, f"{path}[{at}]") for at, own in enumerate(joined)
        ]
        neighbours = {pair for order in orders for pair in pairwise(order)}
        groups_are_in_order = neighbours.issuperset(pairwise(range(len(joined)))) and all(
            earlier <= later for earlier, later in neighbours
        )
        if not (groups_are_in_order and all(order.is_certain for order in lists)):
            whole.append(unordered_group(whole[-1]))
        return Node(LIST, whole)

    def _join_group(self, sides: Sides, order: Sequence[str], path: str) -> Tree:
        members = [saved_items(group) for _, group in sides]
        settings = Union(self._types, [f"{path}[{key!r}]" for key in PARAM_LISTS])
        group = settings.join(sides, path)
        self.faults |= settings.faults
        items = saved_items(group)
        for key in items.keys() & PARAM_LISTS:
            values = {
                name: value
                for own in members
                for name, value in zip(
                    own["params"].children,
                    own[key if key in own else "params"].children,
                    strict=True,
                )
            }
            items[key] = Node(LIST, [values[name] for name in order])
        return replace(group, children=list(items.values()))


def _entries(node: Node) -> list[str]:
    return [entry(node, index) for index in range(len(node.children))]


def _has_names(optimizer: Node) -> bool:
    groups = map(saved_items, saved_items(optimizer)["param_groups"].children)
    return all(type(name) is str for group in groups for name in group["params"].children)


def _attributes(node: Node) -> Json:
    """Return the node's context, without the versions that a state dict has for each submodule."""
    if node.type != ORDERED_DICT:
        return node.context
    return encode_scalar(freeze(saved_attributes(node) | {"_metadata": None}))


def _joined_context(sides: Sides) -> Json:
    first = sides[0][1]
    if all(node.context == first.context for _, node in sides):
        return first.context
    attributes = [saved_attributes(node) for _, node in sides]
    versions = [own["_metadata"] for own in attributes if "_metadata" in own]
    for later in versions[1:]:
        versions[0] |= {name: held for name, held in later.items() if name not in versions[0]}
    return encode_scalar(freeze(attributes[0] | {"_metadata": versions[0]}))


def _shown(tree: Tree) -> str:
    if type(tree) is Node:
        context = f" {tree.context!s:.80}" if tree.context else ""
        return f"a {tree.type}{context} of {len(tree.children)} items"
    return str(tree.form) if type(tree) is Array else f"{show(tree):.80}"
