"""A tree as a numbered table, with the size of each subtree, for showing and searching it."""

from collections.abc import Iterator
from dataclasses import dataclass

from treevault_schemas.arrays import Array
from treevault_schemas.errors import PathNotFound
from treevault_schemas.nodes import Node, Tree
from treevault_schemas.paths import entry
from treevault_schemas.weights import reserve_for


@dataclass(slots=True)
class Row:
    number: int
    """The root is row 0, and a node's descendants follow it."""
    path: str
    entry: str
    """The entry is the last part of the path."""
    depth: int
    item: Tree
    tied_to: "Row | None" = None
    """A tied array points at the first row that has it."""
    end: int = 0
    """The row's descendants have the numbers below this one."""
    leaves: int = 0
    nbytes: int = 0
    """A tied array counts at its first row only."""


def outline(tree: Tree, path: str = "") -> list[Row]:
    """List every node and leaf, parents first.

    >>> [(row.path, row.leaves) for row in outline(Node("builtins.list", [1, 2]))]
    [('', 2), ('[0]', 1), ('[1]', 1)]
    """
    reserve_for(tree, path, node=330, leaf=330, array=100, text=1, paths=1)
    rows: list[Row] = []
    first: dict[Array, Row] = {}

    def add(item: Tree, above: str, text: str, depth: int) -> Row:
        row = Row(len(rows), above + text, text, depth, item, leaves=int(type(item) is not Node))
        rows.append(row)
        if type(item) is Node:
            for index, child in enumerate(item.children):
                below = add(child, row.path, entry(item, index), depth + 1)
                row.leaves += below.leaves
                row.nbytes += below.nbytes
        elif type(item) is Array:
            if first.setdefault(item, row) is row:
                row.nbytes = item.form.nbytes
            else:
                row.tied_to = first[item]
        row.end = len(rows)
        return row

    add(tree, "", path, 0)
    return rows


def numbered(rows: list[Row], number: int) -> Row:
    if number >= len(rows):
        raise PathNotFound(f"the tree has no row {number}")
    return rows[number]


def children(rows: list[Row], parent: Row) -> Iterator[Row]:
    number = parent.number + 1
    while number < parent.end:
        yield rows[number]
        number = rows[number].end
