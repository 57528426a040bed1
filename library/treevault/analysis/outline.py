"""A tree as a numbered table, with the size of each subtree, for showing and searching it."""

from collections.abc import Iterator
from dataclasses import dataclass

from treevault_schemas.errors import PathNotFound
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.nodes import Node, Tree
from treevault_schemas.tree.paths import entry, walk


@dataclass(slots=True)
class Row:
    number: int
    """The root is row 0, and a node's descendants follow it."""
    above: "Row | str"
    """This is the row's parent or, for the root, its path."""
    index: int
    """The row is this child of its parent."""
    depth: int
    item: Tree
    end: int
    """The row's descendants have the numbers below this one."""
    leaves: int = 1
    nbytes: int = 0
    """A tied array counts at its first row only."""
    tied_to: "Row | None" = None
    """A tied array points at the first row that has it."""

    @property
    def entry(self) -> str:
        """The entry is the last part of the path."""
        return self.above if isinstance(self.above, str) else entry(self.above.item, self.index)

    @property
    def path(self) -> str:
        """Paths are printed on demand, since a page shows few of a large tree's."""
        return self.above if isinstance(self.above, str) else self.above.path + self.entry


def outline(tree: Tree, path: str = "") -> list[Row]:
    """List every node and leaf, parents first.

    >>> [(row.path, row.leaves) for row in outline(Node("builtins.list", [1, 2]))]
    [('', 2), ('[0]', 1), ('[1]', 1)]
    """
    rows: list[Row] = []
    _add(rows, {}, [tree], path, 0)
    return rows


def _add(
    rows: list[Row], first: dict[Array, Row], items: list[Tree], above: Row | str, depth: int
) -> tuple[int, int]:
    """Append the rows of these siblings and their descendants. Returns their leaves and bytes."""
    leaves = nbytes = 0
    for index, item in enumerate(items):
        rows.append(row := Row(len(rows), above, index, depth, item, len(rows) + 1))
        if type(item) is Node:
            row.leaves, row.nbytes = _add(rows, first, item.children, row, depth + 1)
            row.end = len(rows)
        elif type(item) is Array:
            if first.setdefault(item, row) is row:
                row.nbytes = item.form.nbytes
            else:
                row.tied_to = first[item]
        leaves += row.leaves
        nbytes += row.nbytes
    return leaves, nbytes


def with_paths(rows: list[Row]) -> Iterator[tuple[str, Row]]:
    """Give each row with its path, more quickly than asking each."""
    return zip((path for path, _ in walk(rows[0].item, rows[0].path)), rows, strict=True)


def numbered(rows: list[Row], number: int) -> Row:
    if number >= len(rows):
        raise PathNotFound(f"the tree has no row {number}")
    return rows[number]


def children(rows: list[Row], parent: Row) -> Iterator[Row]:
    number = parent.number + 1
    while number < parent.end:
        yield rows[number]
        number = rows[number].end
