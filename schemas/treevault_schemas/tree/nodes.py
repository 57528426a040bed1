"""A tree without its classes, which is how the server, the formats and the storage see a tree."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from treevault_schemas.tree.arrays import Array, Form, decode_form, encode_form
from treevault_schemas.tree.scalars import Json, Scalar

LIST = "builtins.list"
TUPLE = "builtins.tuple"
DICT = "builtins.dict"
ORDERED_DICT = "collections.OrderedDict"
DEFAULT_DICT = "collections.defaultdict"
DEQUE = "collections.deque"
ZERO = "treevault.Zero"


@dataclass(slots=True)
class Node:
    """One container.

    `context` is strict JSON with whatever else rebuilds it: a deque's `maxlen`, a defaultdict's
    factory (its type name, None, or an encoded function), an OrderedDict's encoded attributes, a
    Zero's form, or a custom node's context as protocol 1 has it.
    """

    type: str
    children: list["Tree"]
    keys: Sequence[Scalar] | None = None
    """A key for each child, or None where children go by position."""
    named: bool = False
    """Whether the keys are attribute names (`.mu`) and not subscripts (`['mu']`). A dataclass has
    its fields first, then any other attributes that the instance had."""
    context: Json = None


Tree: TypeAlias = Any
"""A Node or a leaf. In a checkpoint, a leaf is an Array or a Scalar other than a tuple."""


def leaves(tree: Tree) -> list[Any]:
    """List the leaves, depth first.

    >>> leaves(Node(LIST, [1, Node(TUPLE, [2, 3])]))
    [1, 2, 3]
    """
    return [item for item in descendants(tree) if type(item) is not Node]


def descendants(tree: Tree) -> Iterator[Tree]:
    """Yield every node and leaf, parents first."""
    stack = [tree]
    while stack:
        item = stack.pop()
        yield item
        if type(item) is Node:
            stack.extend(reversed(item.children))


def map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    """Copy the tree, with `function(leaf)` in place of each leaf."""
    if type(tree) is not Node:
        return function(tree)
    return replace(tree, children=[map_leaves(function, child) for child in tree.children])


def zero_node(form: Form) -> Node:
    return Node(ZERO, [], context=encode_form(form))


def zero_form(tree: Tree) -> Form | None:
    """Return the dtype and shape of a symbolic zero, or None for anything else."""
    return decode_form(tree.context) if type(tree) is Node and tree.type == ZERO else None


def form_of(tree: Tree) -> Form | None:
    """Return the form of an array or a Zero, or None for anything else."""
    return tree.form if type(tree) is Array else zero_form(tree)
