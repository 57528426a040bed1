"""Undoing what torch.distributed.checkpoint does to an object's state: text keys, and flat keys."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any

from treevault.objects.state_dicts import PARAM_LISTS, saved_items
from treevault_schemas.tree.nodes import DICT, LIST, Node, Tree

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")


def with_integer_keys(saved: Tree, current: Any) -> Tree:
    """Turn '2' back into 2 in each saved dict whose live counterpart has integers for keys.

    A scheduler that got text for its milestones would never reach them.
    """
    if type(saved) is not Node or not isinstance(current, dict | list | tuple) or not current:
        return saved
    if saved.type == DICT and isinstance(current, dict):
        keys: list[Any] = list(saved.keys or ())
        integers = {key for key in current if type(key) is int}
        is_text = all(type(key) is str for key in keys)
        if integers and is_text:
            keys = [int(k) if _INTEGER.fullmatch(k) and k not in current else k for k in keys]
        kind = "collections.Counter" if type(current) is Counter and is_text else DICT
        children = list(map(with_integer_keys, saved.children, map(current.get, keys)))
        return replace(saved, type=kind, children=children, keys=keys)
    if saved.type == LIST and not isinstance(current, dict) and len(current) == len(saved.children):
        return replace(saved, children=list(map(with_integer_keys, saved.children, current)))
    return saved


def nested_optimizer(saved: Tree) -> Tree | None:
    """Undo `flatten_optimizer_state_dict=True`, or return None if the state is not of that form.

    Its keys are "state.<parameter>.<entry>" and "param_groups.<parameter>.<setting>".
    """
    items = saved_items(saved)
    if not all(type(key) is str and key.startswith(("state.", "param_groups.")) for key in items):
        return None
    groups: dict[str, dict[str, Tree]] = {}
    for key in [key for key in items if key.startswith("param_groups.")]:
        name, _, setting = key.removeprefix("param_groups.").rpartition(".")
        group = groups.setdefault(name, {"params": Node(LIST, [name])})
        group |= {} if setting in PARAM_LISTS else {setting: items[key]}
    state: dict[str, Any] = {}
    for key in [key for key in items if key.startswith("state.")]:
        words = key.split(".")[1:]
        cut = next((n for n in range(len(words) - 1, 0, -1) if ".".join(words[:n]) in groups), 0)
        level = state
        for word in [".".join(words[:cut]), *words[cut:-1]]:
            level = level.setdefault(word, {}) if type(level) is dict else level
        if not cut or type(level) is not dict:
            return None
        level[words[-1]] = items[key]
    listed = Node(LIST, list(map(_node, groups.values())))
    return _node({"state": state, "param_groups": listed}) if groups else None


def _node(level: Any) -> Tree:
    return (
        Node(DICT, list(map(_node, level.values())), list(level)) if type(level) is dict else level
    )
