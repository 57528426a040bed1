"""Ties in a document, which name their array by its path or by its number as a leaf."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from treevault_schemas.errors import InvalidInput
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.nodes import Node, Tree, leaves, map_leaves
from treevault_schemas.tree.paths import entry
from treevault_schemas.tree.scalars import is_text

PATH_LIMIT = 1000
"""Paths are cut off here, so that a long key above many leaves is not copied for each."""


@dataclass(frozen=True, slots=True)
class Tie:
    to: str | int


def name_ties(tree: Tree) -> dict[Array, str | int]:
    """Name each tied array by its first path or, if that is long or ambiguous, by its number."""
    uses = Counter(leaf for leaf in leaves(tree) if type(leaf) is Array)
    if len(uses) == uses.total():
        return {}
    first: dict[Array, tuple[str, int]] = {}
    for number, (path, leaf) in enumerate(_leaves_with_paths(tree)):
        if type(leaf) is Array and uses[leaf] > 1:
            first.setdefault(leaf, (path, number))
    wanted = {path for path, _ in first.values() if len(path) < PATH_LIMIT and is_text(path)}
    # An attribute named "a.b" has the path of the attribute b of a.
    found = Counter(path for path, _ in _leaves_with_paths(tree) if path in wanted)
    return {array: path if found[path] == 1 else number for array, (path, number) in first.items()}


def resolve_ties(tree: Tree, wanted: set[str | int]) -> Tree:
    """Put an array in the place of each Tie. `wanted` holds all that the ties name."""
    found: dict[str | int, Tree] = {}
    ties: dict[str | int, str] = {}
    for number, (path, leaf) in enumerate(_leaves_with_paths(tree)):
        if number in wanted:
            found[number] = leaf
        if path in wanted and len(path) < PATH_LIMIT:
            found[path] = None if path in found else leaf
        if type(leaf) is Tie:
            ties.setdefault(leaf.to, path)
    for to, path in ties.items():
        if type(found.get(to)) is not Array:
            raise InvalidInput.at(path, f"the $tie to {to!r:.200} does not name one array")
    return map_leaves(lambda leaf: found[leaf.to] if type(leaf) is Tie else leaf, tree)


def _leaves_with_paths(tree: Tree, path: str = "") -> Iterator[tuple[str, Tree]]:
    if type(tree) is not Node:
        yield path, tree
        return
    for index, child in enumerate(tree.children):
        yield from _leaves_with_paths(child, (path + entry(tree, index))[:PATH_LIMIT])
