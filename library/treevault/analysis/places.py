"""Describing the item at a path, and lining up the same path in several trees."""

from collections.abc import Container, Iterator, Sequence
from itertools import product
from typing import Final

from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.nodes import ZERO, Node, Tree, form_of
from treevault_schemas.tree.paths import entry, walk
from treevault_schemas.tree.scalars import Member, Value, show

ABSENT: Final = object()
"""Stands for a path that a tree lacks. None cannot, because None is a valid leaf."""

_SHOWN = 120
_SUBTREE_DEPTH, _SUBTREES_AT_A_DEPTH = 4, 16


def is_container(item: Tree) -> bool:
    """Whether the item has children. A Zero is stored as a node, but counts as an array."""
    return type(item) is Node and item.type != ZERO


def values_with_paths(tree: Tree, path: str = "") -> list[tuple[str, Tree]]:
    """List the leaves and the Zeros, each with its path."""
    return [(place, item) for place, item in walk(tree, path) if not is_container(item)]


def type_of(item: Tree) -> str:
    """Name the dtype of an array or a Zero, and the type of anything else."""
    if form := form_of(item):
        return "bytes" if form.framework == "bytes" else form.dtype
    return item.type if type(item) in (Node, Member, Value) else type(item).__name__


def label(item: Tree) -> str:
    """Describe a node or a leaf in a few words.

    >>> from treevault_schemas.tree.arrays import Form
    >>> label(Array(Form("float32", (0, 3)), ())), label(0.1), label(Node("builtins.list", []))
    ('float32[0, 3]', '0.1', 'builtins.list')
    """
    if form := form_of(item):
        text = f"bytes[{form.nbytes}]" if form.framework == "bytes" else str(form)
        return text if type(item) is Array else f"Zero {text}"
    text = item.type if type(item) is Node else show(item)
    return text if len(text) <= _SHOWN else text[: _SHOWN - 1] + "…"


def align(
    trees: Sequence[Tree], path: str = "", whole: Container[str] = ()
) -> Iterator[tuple[str, Sequence[Tree]]]:
    """Yield every path with what each tree has there, parents first, in the last tree's order.

    Nodes of the types in `whole` are not looked into.

    >>> a, b = Node("builtins.list", [1]), Node("builtins.tuple", [2, 3])
    >>> [(path, items[0] is ABSENT) for path, items in align([a, b])]
    [('', False), ('[0]', False), ('[1]', True)]
    """
    yield path, trees
    if _have_equal_entries(trees) and trees[-1].type not in whole and trees[0].type not in whole:
        for index, pair in enumerate(zip(trees[0].children, trees[1].children, strict=True)):
            if type(pair[0]) is Node or type(pair[1]) is Node:
                yield from align(pair, path + entry(trees[1], index), whole)
            else:
                yield path + entry(trees[1], index), pair
        return
    children: dict[str, list[Tree]] = {}
    for side, node in reversed(list(enumerate(trees))):
        if type(node) is Node and node.type not in whole:
            for index, child in enumerate(node.children):
                children.setdefault(entry(node, index), [ABSENT] * len(trees))[side] = child
    for text, items in children.items():
        if Node in map(type, items):
            yield from align(items, path + text, whole)
        else:
            yield path + text, items


def _have_equal_entries(trees: Sequence[Tree]) -> bool:
    """Whether these are two nodes with the same keys in the same order, which is the usual case."""
    match trees:
        case [Node() as a, Node() as b] if a.named == b.named and a.keys == b.keys:
            # The keys 1, 1.0 and True are equal, but their paths differ.
            return len(a.children) == len(b.children) and set(map(type, a.keys or ())) <= {str}
    return False


def matching_subtrees(a: Tree, b: Tree) -> tuple[str, str]:
    """Find a path in each tree such that the two subtrees share the most arrays, by path and shape.

    This lines a base model up with its fine-tune. The shallowest pair wins a tie, so trees that
    share nothing give their roots.

    >>> from treevault_schemas.tree.arrays import Form
    >>> base = Node("builtins.dict", [Array(Form("float32", (2,)), ())], ["w"])
    >>> matching_subtrees(base, Node("builtins.dict", [7, base], ["step", "model"]))
    ('', "['model']")
    """
    first, second = _arrays_of_upper_subtrees(a), _arrays_of_upper_subtrees(b)
    return max(product(first, second), key=lambda pair: len(first[pair[0]] & second[pair[1]]))


def _arrays_of_upper_subtrees(tree: Tree) -> dict[str, set[tuple[str, tuple[int, ...]]]]:
    found, level = {}, [("", tree)]
    for _ in range(_SUBTREE_DEPTH):
        for path, node in level:
            found[path] = {(at, form.shape) for at, item in walk(node) if (form := form_of(item))}
        level = [
            (path + entry(node, index), child)
            for path, node in level
            for index, child in enumerate(node.children if is_container(node) else ())
            if is_container(child)
        ][:_SUBTREES_AT_A_DEPTH]
    return found
