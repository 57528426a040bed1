"""Paths: printing them, walking a tree with them, and finding the subtree that one names."""

import re
from collections.abc import Iterable, Iterator, Sequence

from blake3 import blake3

from treevault_schemas.errors import PathNotFound, TooLarge, did_you_mean, shorten
from treevault_schemas.limits import DEFAULT_LIMITS, Limits
from treevault_schemas.tree.nodes import Node, Tree
from treevault_schemas.tree.scalars import Scalar, show

# A string in single quotes stays as it is. Two other spellings are rewritten: a string in double
# quotes, as shells make people type it, and an enum member as `repr` prints it.
_SPELLINGS = re.compile(
    r"""'(?:[^'\\]|\\.)*'|"([^"'\\]*)"|"(?:[^"\\]|\\.)*"|<(\w+\.\w+): [^<>]*>"""
)
_INDEX = re.compile(r"\[([0-9]{1,19})\]")
_LONGEST_KEY = DEFAULT_LIMITS.key_length


def entry(node: Node, index: int) -> str:
    """Print the last part of the path of one child.

    A key past the limit on keys, which only stored data can have, is cut short and ends in its
    hash, so that it is not copied for every leaf below it.

    >>> entry(Node("builtins.dict", [0], keys=["w"]), 0)
    "['w']"
    """
    text = _whole_entry(node, index)
    if len(text) > _LONGEST_KEY and node.keys and _length(node.keys[index]) > _LONGEST_KEY:
        digest = blake3(text.encode(errors="surrogatepass")).hexdigest(8)
        return f"{text[:100]}…{digest}{text[-2:]}"
    return text


def check_key_lengths(keys: Sequence[Scalar] | None, limits: Limits) -> None:
    for key in keys or ():
        if _length(key) > limits.key_length:
            raise TooLarge(
                f"the key {shorten(show(key), 80)} has {_length(key)} characters; the limit is "
                f"{limits.key_length}, so keep long text in a leaf"
            )


def path_below(parents: Iterable[Node]) -> str:
    """While a tree is being built: the path of the child that comes next in the last parent."""
    return "".join(entry(parent, len(parent.children)) for parent in parents)


def walk(tree: Tree, path: str = "") -> Iterator[tuple[str, Tree]]:
    """Give every node and leaf with its path, parents first."""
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
    """Find the path as we print it, and the subtree there. The text is compared, not evaluated.

    >>> locate(Node("builtins.dict", [Node("builtins.list", [5, 6])], keys=["a"]), '["a"][1]')
    ("['a'][1]", 6)
    """
    rest = _SPELLINGS.sub(_respell, path.strip())
    place = ""
    while rest:
        if not (fitting := _fitting(tree, rest)):
            raise PathNotFound(_absent(tree, place, rest), path=path)
        length, index = max(fitting)
        tree, place, rest = tree.children[index], place + rest[:length], rest[length:]
    return place, tree


def _respell(match: re.Match[str]) -> str:
    return repr(match[1]) if match[1] is not None else match[2] or match[0]


def _whole_entry(node: Node, index: int) -> str:
    if node.keys is None:
        return f"[{index}]"
    key = node.keys[index]
    return f".{key!s}" if node.named else f"[{show(key)}]"


def _length(key: Scalar) -> int:
    return len(key if type(key) is str else show(key))


def _fitting(tree: Tree, rest: str) -> list[tuple[int, int]]:
    """List the length of the entry, and the index, of each child that `rest` may begin with."""
    if type(tree) is not Node:
        return []
    indexes = range(len(tree.children))
    if tree.keys is None:
        match = _INDEX.match(rest)
        indexes = indexes[int(match[1]) :][:1] if match else range(0)
    return [
        (len(text), index)
        for index in indexes
        if rest.startswith(text := _whole_entry(tree, index))
        or (len(text) > _LONGEST_KEY and rest.startswith(text := entry(tree, index)))
        if rest[len(text) : len(text) + 1] in ("", ".", "[")
    ]


def _absent(tree: Tree, place: str, rest: str) -> str:
    message = f"{shorten(place) or 'the root'} has no {rest:.200}"
    if type(tree) is not Node or not tree.children:
        return f"{message}; it has no children"
    entries = [entry(tree, index) for index in range(min(len(tree.children), 2000))]
    listing = ", ".join(shorten(text, 100) for text in entries[:8]) + ", …" * (len(entries) > 8)
    return message + (did_you_mean(rest, entries) or f"; it has {listing}")
