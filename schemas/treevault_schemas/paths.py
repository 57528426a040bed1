"""Paths: printing them, walking a tree with them, and finding the subtree that one names."""

import re
from collections.abc import Iterable, Iterator

from treevault_schemas.errors import PathNotFound, did_you_mean
from treevault_schemas.nodes import Node, Tree
from treevault_schemas.scalars import show

# A string in single quotes stays as it is. Two other spellings are rewritten: a string in double
# quotes, as shells make people type it, and an enum member as `repr` prints it.
_SPELLINGS = re.compile(
    r"""'(?:[^'\\]|\\.)*'|"([^"'\\]*)"|"(?:[^"\\]|\\.)*"|<(\w+\.\w+): [^<>]*>"""
)


def entry(node: Node, index: int) -> str:
    """The last part of the path of one child.

    >>> entry(Node("builtins.dict", [0], keys=["w"]), 0)
    "['w']"
    """
    if node.keys is None:
        return f"[{index}]"
    key = node.keys[index]
    return f".{key!s}" if node.named else f"[{show(key)}]"


def path_below(parents: Iterable[Node]) -> str:
    """While a tree is being built: the path of the child that comes next in the last parent."""
    return "".join(entry(parent, len(parent.children)) for parent in parents)


def walk(tree: Tree, path: str = "") -> Iterator[tuple[str, Tree]]:
    """Every node and leaf with its path, parents first."""
    yield path, tree
    if type(tree) is Node:
        for index, child in enumerate(tree.children):
            if type(child) is Node:
                yield from walk(child, path + entry(tree, index))
            else:
                yield path + entry(tree, index), child


def leaves_with_paths(tree: Tree, path: str = "") -> Iterator[tuple[str, Tree]]:
    return ((place, item) for place, item in walk(tree, path) if type(item) is not Node)


def select(tree: Tree, path: str) -> Tree:
    return locate(tree, path)[1]


def locate(tree: Tree, path: str) -> tuple[str, Tree]:
    """The path as we print it, and the subtree there. The text is compared, never evaluated.

    >>> locate(Node("builtins.dict", [Node("builtins.list", [5, 6])], keys=["a"]), '["a"][1]')
    ("['a'][1]", 6)
    """
    rest = _SPELLINGS.sub(_respell, path.strip())
    place = ""
    while rest:
        entries = [entry(tree, i) for i in range(len(tree.children))] if type(tree) is Node else []
        fitting = [
            (len(text), index)
            for index, text in enumerate(entries)
            if rest.startswith(text) and rest[len(text) : len(text) + 1] in ("", ".", "[")
        ]
        if not fitting:
            raise PathNotFound(_absent(place, rest, entries), path=path)
        length, index = max(fitting)
        tree, place, rest = tree.children[index], place + rest[:length], rest[length:]
    return place, tree


def _respell(match: re.Match[str]) -> str:
    return repr(match[1]) if match[1] is not None else match[2] or match[0]


def _absent(place: str, rest: str, entries: list[str]) -> str:
    message = f"{place or 'the root'} has no {rest:.200}"
    if not entries:
        return f"{message}; it has no children"
    listing = f"; it has {', '.join(entries[:8])}{', …' * (len(entries) > 8)}"
    return message + (did_you_mean(rest[:200], entries[:2000]) or listing)
