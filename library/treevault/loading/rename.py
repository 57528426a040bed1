"""`rename=`: giving a stored tree other names, before anything is matched or read."""

import ast
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from treevault.loading.optimizer_ids import with_new_names
from treevault.loading.options import Rename
from treevault.objects.state_dicts import (
    WRAPPERS,
    is_saved_optimizer,
    is_saved_state_dict,
    renamed_context,
)
from treevault_schemas.errors import InvalidInput
from treevault_schemas.tree.nodes import DICT, Node, Tree, descendants
from treevault_schemas.tree.paths import entry
from treevault_schemas.tree.scalars import show
from treevault_schemas.tree.types import Types, describe

_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ENTRY = re.compile(rf"\[({_STRING})\]|\[(-?\d+)\]|\.([^.\[]+)|\[(?:{_STRING}|[^\]'\"])+\]")

_Trail = tuple[tuple[Node, Any], ...]
"""The nodes above a leaf, each with the key that leads on from it."""


@dataclass
class _Branch:
    """A node of the renamed tree that is still being filled."""

    source: Node | None
    """The stored node whose type the branch takes, if there is one."""
    children: dict[Any, Any] = field(default_factory=dict)
    new_keys: dict[str, str] = field(default_factory=dict)


def renamed(saved: Tree, path: str, rename: Rename, types: Types) -> Tree:
    """Move each leaf of the subtree at `path` to its new place, or drop it."""
    if type(saved) is not Node or not saved.children:
        return saved
    new_keys = _by_function(rename, path) if callable(rename) else _by_prefixes(rename)
    if not callable(rename):
        _check_drops(saved, rename)
    root = _Branch(saved)
    new_names: dict[str, set[str]] = {}
    for place, trail, leaf in _leaves(saved, path, ()):
        if (keys := new_keys(place, trail)) is not None:
            _insert(root, keys, trail, leaf, place)
            if len(keys) == len(trail) and type(keys[-1]) is type(trail[-1][1]) is str:
                new_names.setdefault(trail[-1][1], set()).add(keys[-1])
    # An optimizer follows the weights, unless two weights of one name were renamed differently.
    return _node(root, types, {old: new.pop() for old, new in new_names.items() if len(new) == 1})


def _check_drops(saved: Node, prefixes: Mapping[str, str | None]) -> None:
    """Refuse to drop what is not there. After a typo, weights meant to stay fresh would load."""
    for prefix in (old for old, new in prefixes.items() if new is None):
        keys = (key for node in descendants(saved) if type(node) is Node for key in node.keys or ())
        if not any(type(key) is str and key.startswith(prefix) for key in keys):
            raise InvalidInput(f"rename drops {prefix!r:.200}, but no saved key starts with that")


def _leaves(tree: Tree, path: str, trail: _Trail) -> Iterator[tuple[str, _Trail, Tree]]:
    if type(tree) is not Node or not tree.children:
        yield path, trail, tree
        return
    for index, child in enumerate(tree.children):
        key = index if tree.keys is None else tree.keys[index]
        yield from _leaves(child, path + entry(tree, index), (*trail, (tree, key)))


def _by_prefixes(prefixes: Mapping[str, str | None]) -> Callable[[str, _Trail], list[Any] | None]:
    longest_first = sorted(prefixes.items(), key=lambda pair: -len(pair[0]))
    wrappers = [(old, new) for old, new in longest_first if old in WRAPPERS and new is not None]
    state_dicts: dict[int, bool] = {}

    def names_weights(node: Node) -> bool:
        if id(node) not in state_dicts:
            state_dicts[id(node)] = is_saved_state_dict(node)
        return state_dicts[id(node)]

    def new_keys(path: str, trail: _Trail) -> list[Any] | None:
        keys = [key for _, key in trail]
        for depth, (node, key) in enumerate(trail):
            for old, new in longest_first if type(key) is str else ():
                # Every key starts with "", which is meant for the names of a model's weights.
                if key.startswith(old) and (old or names_weights(node)):
                    if new is None:
                        return None
                    keys[depth] = new + key.removeprefix(old)
                    break
            # Blocks that were compiled or wrapped one by one have the wrapper inside their keys.
            for old, new in wrappers if type(key) is str else ():
                keys[depth] = keys[depth].replace(f".{old}", f".{new}")
        return keys

    return new_keys


def _by_function(
    function: Callable[[str], str | None], root: str
) -> Callable[[str, _Trail], list[Any] | None]:
    def new_keys(path: str, trail: _Trail) -> list[Any] | None:
        new = function(path)
        if new is None:
            return None
        if new == path:
            return [key for _, key in trail]
        fits = isinstance(new, str) and new.startswith(root)
        keys = _parse(new.removeprefix(root), trail) if fits else []
        if not keys:
            wanted = f"a path below {root}" if root else "a path, such as ['model']['weight']"
            raise InvalidInput.at(path, f"rename gave {new!r:.200}, and must give None or {wanted}")
        return keys

    return new_keys


def _parse(path: str, trail: _Trail) -> list[Any]:
    """Return the keys of a path, or [] for other text. A new key is a string or an integer."""
    known = {f"[{show(key)}]": key for _, key in trail}
    entries = list(_ENTRY.finditer(path))
    if "".join(found[0] for found in entries) != path:
        return []
    try:
        return [
            known[found[0]]
            if found[0] in known
            else found[3] or ast.literal_eval(found[1] or found[2])
            for found in entries
        ]
    except (ValueError, SyntaxError):
        return []


def _insert(branch: _Branch, keys: list[Any], trail: _Trail, leaf: Tree, path: str) -> None:
    for depth, key in enumerate(keys):
        from_end = depth - len(keys)
        if -from_end <= len(trail) and trail[from_end][0] is branch.source:
            old = trail[from_end][1]
            if type(old) is type(key) is str and old != key:
                branch.new_keys[old] = key
        if from_end == -1 and key not in branch.children:
            branch.children[key] = leaf
            return
        if key not in branch.children:
            branch.children[key] = _Branch(_source(keys, trail, depth + 1))
        branch = branch.children[key]
        if from_end == -1 or type(branch) is not _Branch:
            place = "".join(f"[{show(key)}]" for key in keys[: depth + 1])
            raise InvalidInput.at(path, f"rename gives it the place {place}, which another has")


def _source(keys: list[Any], trail: _Trail, depth: int) -> Node | None:
    """Find the stored node that a level of the new path stands for.

    That is the node with the same path, or else the node at the same distance from the leaf.
    """
    if depth < len(trail) and keys[:depth] == [key for _, key in trail[:depth]]:
        return trail[depth][0]
    from_end = depth - len(keys)
    return trail[from_end][0] if -from_end <= len(trail) else None


def _node(branch: _Branch, types: Types, weights: Mapping[str, str]) -> Node:
    """Build a branch's node. `weights` has the new name of each weight that was renamed."""
    items = {
        key: _node(child, types, weights) if type(child) is _Branch else child
        for key, child in branch.children.items()
    }
    if is_saved_optimizer(branch.source):
        done = {key: getattr(child, "new_keys", {}) for key, child in branch.children.items()}
        items = with_new_names(items, {**weights, **done.get("state", {})}, done)
    if source := branch.source:
        old_keys = range(len(source.children)) if source.keys is None else source.keys
        if items.keys() == set(old_keys) and not branch.new_keys:
            return replace(source, children=[items[key] for key in old_keys])
        if describe(source.type, types).kind == "mapping":
            context = renamed_context(source, branch.new_keys)
            return Node(source.type, list(items.values()), list(items), context=context)
    # A class cannot be built from other fields than its own, but a template can match a dict.
    return Node(DICT, list(items.values()), list(items))
