"""A tree as numbered rows, each with the size of its subtree, for showing and searching it."""

from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass

from treevault_schemas.errors import PathNotFound
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.nodes import Node, Tree
from treevault_schemas.tree.paths import entry


@dataclass(slots=True)
class Row:
    number: int
    """The root is row 0, and a node's descendants follow it."""
    above: "Row | str"
    """The row's parent or, for the root, its path."""
    index: int
    """The row's place among its parent's children."""
    depth: int
    item: Tree
    end: int
    """The first number after those of the row's descendants."""
    leaves: int
    nbytes: int
    """A tied array counts at its first row only."""
    tied_to: "Row | None"
    """For a later place of a tied array, the first row that has the array."""

    @property
    def entry(self) -> str:
        """The last part of the path."""
        return self.above if isinstance(self.above, str) else entry(self.above.item, self.index)

    @property
    def path(self) -> str:
        return self.above if isinstance(self.above, str) else self.above.path + self.entry


class Outline:
    """Numbers every node and leaf, parents first. A `Row` is made only when it is asked for.

    >>> outline = Outline(Node("builtins.list", [1, Node("builtins.list", [2, 3])]))
    >>> [(row.path, row.leaves) for row in outline.children(outline.root)], outline.row(4).path
    ([('[0]', 1), ('[1]', 2)], '[1][1]')
    """

    def __init__(self, tree: Tree, path: str = "") -> None:
        self._first: dict[Array, int] = {}
        self._totals: dict[int, tuple[int, int, int]] = {}
        """The end, the leaves and the bytes of each node, by its number."""
        self._children: dict[int, list[int]] = {}
        """The numbers of the children of each row that has been opened."""
        self._measure([tree], 0)
        self.root = self._row(0, path, 0, tree)

    def children(self, parent: Row, start: int = 0) -> Iterator[Row]:
        """Give the children of a row, from the one at index `start`."""
        numbers = self._numbers(parent)
        for index in range(start, len(numbers)):
            yield self._row(numbers[index], parent, index, parent.item.children[index])

    def row(self, number: int) -> Row:
        if number >= self.root.end:
            raise PathNotFound(f"the tree has no row {number}")
        row = self.root
        while row.number != number:
            row = next(self.children(row, bisect(self._numbers(row), number) - 1))
        return row

    def rows(self, depth: int | None = None, top: Row | None = None) -> Iterator[Row]:
        """Give the rows down to this depth, parents first."""
        yield (top := top or self.root)
        for child in self.children(top) if top.depth != depth and top.end > top.number + 1 else ():
            yield from self.rows(depth, child)

    def _numbers(self, parent: Row) -> list[int]:
        if parent.number not in self._children:
            self._children[parent.number], number = [], parent.number + 1
            while number < parent.end:
                self._children[parent.number].append(number)
                number = self._totals[number][0] if number in self._totals else number + 1
        return self._children[parent.number]

    def _row(self, number: int, above: Row | str, index: int, item: Tree) -> Row:
        depth = 0 if isinstance(above, str) else above.depth + 1
        if type(item) is Node:
            return Row(number, above, index, depth, item, *self._totals[number], None)
        first = self._first[item] if type(item) is Array else number
        nbytes = item.form.nbytes if type(item) is Array and first == number else 0
        tied_to = None if first == number else self.row(first)
        return Row(number, above, index, depth, item, number + 1, 1, nbytes, tied_to)

    def _measure(self, items: list[Tree], number: int) -> tuple[int, int, int]:
        """Total these siblings, the first of which has this number: end, leaves and bytes."""
        leaves = nbytes = size = 0
        form = None
        for item in items:
            if type(item) is Node:
                self._totals[number] = totals = self._measure(item.children, number + 1)
                number, leaves, nbytes = totals[0], leaves + totals[1], nbytes + totals[2]
                continue
            if type(item) is Array and self._first.setdefault(item, number) == number:
                if item.form is not form:  # Neighbours often share a form, and its size is slow.
                    form, size = item.form, item.form.nbytes
                nbytes += size
            number, leaves = number + 1, leaves + 1
        return number, leaves, nbytes
