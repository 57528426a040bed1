"""Paths: printing them, walking a tree with them, and finding the subtree that one names.

A path is printed as Python would index the tree: `['opt'][0].mu`. It may also be typed with dots
or slashes, as `opt.0.mu`, or given as a tuple of keys, if that names only one place.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from blake3 import blake3

from treevault_schemas.errors import InvalidInput, PathNotFound, TooLarge, did_you_mean, shorten
from treevault_schemas.limits import DEFAULT_LIMITS, Limits
from treevault_schemas.tree.nodes import Node, Tree
from treevault_schemas.tree.scalars import Scalar, show

TreePath: TypeAlias = str | tuple[Any, ...]
"""A path as text, or as a tuple of plain keys or of JAX's or torch's key entries."""

# A string in single quotes stays as it is. Two other spellings are rewritten: a string in double
# quotes, as shells make people type it, and an enum member as `repr` prints it.
_SPELLINGS = re.compile(
    r"""'(?:[^'\\]|\\.)*'|"([^"'\\]*)"|"(?:[^"\\]|\\.)*"|<(\w+\.\w+): [^<>]*>"""
)
_INDEX = re.compile(r"\[([0-9]{1,19})\]")
_PLAIN_KEY = re.compile(r"\['([^'\\]*)'\]")
_LOOSE_INDEX = re.compile(r"[./]?([0-9]{1,19})|\[(?:<flat index )?([0-9]{1,19})>?\]")
_LONGEST_KEY = DEFAULT_LIMITS.key_length


def entry(node: Node, index: int) -> str:
    """Print the last part of the path of one child.

    A key past the limit on keys, which only stored data can have, is cut short and ends in its
    hash, so that it is not copied for every leaf below it.

    >>> entry(Node("builtins.dict", [0], keys=["w"]), 0)
    "['w']"
    """
    if node.keys and type(key := node.keys[index]) is str and len(key) <= _LONGEST_KEY:
        return f".{key}" if node.named else f"[{key!r}]"  # By far the most common case.
    text = _whole_entry(node, index)
    if len(text) > _LONGEST_KEY and node.keys and _length(node.keys[index]) > _LONGEST_KEY:
        digest = blake3(text.encode(errors="surrogatepass")).hexdigest(8)
        return f"{text[:100]}…{digest}{text[-2:]}"
    return text


def check_key_lengths(keys: Sequence[Scalar] | None, limits: Limits) -> None:
    for key in keys or ():
        if (len(key) if type(key) is str else _length(key)) > limits.key_length:
            raise TooLarge(
                f"the key {shorten(show(key), 80)} has {_length(key)} characters; the limit is "
                f"{limits.key_length}, so keep long text in a leaf"
            )


def path_below(parents: Iterable[Node]) -> str:
    """Print the path of the next child of the last parent, in a tree that is being built."""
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


def path_text(path: TreePath | None) -> str:
    """Turn a tuple of keys into text, which `locate` and a server take.

    >>> path_text(("params", 0))
    "['params'][0]"
    """
    if path is None or isinstance(path, str):
        return path or ""
    if not isinstance(path, tuple | list):
        raise InvalidInput(f"a path is text or a tuple of keys, not {path!r:.80}")
    # The key entries of JAX, torch and treevault print as a part of a path.
    return "".join(str(key) if type(key).__name__.endswith("Key") else f"[{key!r}]" for key in path)


def select(tree: Tree, path: TreePath) -> Tree:
    return locate(tree, path)[1]


def locate(
    tree: Tree, path: TreePath, as_node: Callable[[Any], Tree] = lambda item: item
) -> tuple[str, Tree]:
    """Find the subtree that a path names, and that path as it is printed. No text is evaluated.

    `as_node` gives the Node of a container, for a tree that is not made of Nodes.

    >>> locate(Node("builtins.dict", [Node("builtins.list", [5, 6])], keys=["a"]), "a.1")
    ("['a'][1]", 6)
    """
    text = path_text(path)
    place, item, rest = "", tree, (respelled := _SPELLINGS.sub(_respell, text.strip()))
    while rest and (fitting := _fitting(node := as_node(item), rest)):
        length, index = max(fitting)
        place, item, rest = place + rest[:length], node.children[index], rest[length:]
    if not rest:  # A path as it is printed never needs to be the only reading.
        return place, item
    reached = list(_loosely_reached(tree, "", respelled, as_node))
    found = {place: item for place, item, rest in reached if rest in ("", "/")}
    if len(found) > 1:
        raise InvalidInput(
            f"{text!r:.200} names {len(found)} places; use one of {_listing(list(found))}"
        )
    if found:
        return found.popitem()
    place, item, rest = min(reached, key=lambda end: len(end[2]))
    raise PathNotFound(_absent(as_node(item), place, rest), path=text)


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
    elif match := _PLAIN_KEY.match(rest):
        with suppress(ValueError):  # A shortcut, since printing every key of a wide dict is slow.
            indexes = indexes[tree.keys.index(match[1]) :][:1]
    return [
        (len(text), index)
        for index in indexes
        if rest.startswith(text := _whole_entry(tree, index))
        or (len(text) > _LONGEST_KEY and rest.startswith(text := entry(tree, index)))
        if rest[len(text) : len(text) + 1] in ("", ".", "[")
    ]


def _loosely_reached(
    item: Any, place: str, rest: str, as_node: Callable[[Any], Tree]
) -> Iterator[tuple[str, Any, str]]:
    """Yield (path, subtree, rest of the text) for each place that the text's start can mean."""
    yield place, item, rest
    if not rest or type(node := as_node(item)) is not Node:
        return
    for length, index in sorted({*_fitting(node, rest), *_loosely_fitting(node, rest)}):
        below = place + entry(node, index)
        yield from _loosely_reached(node.children[index], below, rest[length:], as_node)


def _loosely_fitting(node: Node, rest: str) -> Iterator[tuple[int, int]]:
    """Like `_fitting`, but a key may also follow a dot or a slash, and a field may be quoted."""

    def ends_at(length: int) -> bool:
        return rest[length : length + 1] in ("", ".", "/", "[")

    if (number := _LOOSE_INDEX.match(rest)) and ends_at(number.end()):
        digits = number[1] or number[2]
        by_position = node.keys is None or "flat" in number[0]
        if by_position and str(int(digits)) == digits and int(digits) < len(node.children):
            yield number.end(), int(digits)
    start = int(rest[0] in "./")
    dotted = rest[start : start + _LONGEST_KEY].replace("/", ".")
    for index, key in enumerate(node.keys or ()):
        name = key if type(key) is str else show(key)
        if name and dotted.startswith(name.replace("/", ".")) and ends_at(start + len(name)):
            yield start + len(name), index
        if rest[0] == "[":
            # flax and nnx spell the key 0 as '0' in some of their forms.
            spellings = [f"[{show(key)}]", *([f"[{name}]"] if name.isdigit() else [])]
            yield from (
                (len(s), index) for s in spellings if rest.startswith(s) and ends_at(len(s))
            )


def _listing(paths: Sequence[str]) -> str:
    return ", ".join(shorten(text, 100) for text in paths[:8]) + ", …" * (len(paths) > 8)


def _absent(tree: Tree, place: str, rest: str) -> str:
    message = f"{shorten(place) or 'the root'} has no {rest:.200}"
    if type(tree) is not Node or not tree.children:
        return f"{message}; it has no children"
    # A state dict is flat, so `layers.0` names no subtree of it but the start of several keys.
    prefix = rest.strip("./").replace("/", ".") + "."
    keys = enumerate(tree.keys or ())
    if below := [
        place + entry(tree, i) for i, k in keys if type(k) is str and k.startswith(prefix)
    ]:
        return f"{message}, which is only the start of the keys {_listing(below)}"
    entries = [entry(tree, index) for index in range(min(len(tree.children), 2000))]
    return message + (did_you_mean(rest, entries) or f"; it has {_listing(entries)}")
