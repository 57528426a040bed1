"""What the `state_dict()` of a torch module or optimizer looks like, live and stored.

A module's is an OrderedDict whose `_metadata` has each submodule's version. A program without
torch loads and renames state dicts too, so this file is no part of the torch adapter.
"""

import re
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from treevault.objects.freezing import freeze, thaw
from treevault_schemas.tree.nodes import LIST, ORDERED_DICT, Node, Tree, form_of
from treevault_schemas.tree.scalars import Json, decode_scalar, encode_scalar

WRAPPERS = ("_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module.")
"""What `torch.compile`, activation checkpointing and FSDP put into names, at any depth."""
PARAM_LISTS = ("params", "param_names")
"""The keys of an optimizer's group that list its parameters. All others are settings."""
PARAM_DTYPES = "param_dtypes"
"""The key under which a tracked optimizer notes the dtypes that its parameters had."""
UNORDERED = "unordered"
"""The key that marks the group which `unordered_group` makes."""
_WRAPPER = re.compile(rf"(?<![^.])(?:{'|'.join(map(re.escape, WRAPPERS))})")


def without_wrappers(name: str) -> str:
    """Remove the wrappers' levels from a weight's name.

    >>> without_wrappers("_orig_mod.layers.0._checkpoint_wrapped_module.weight")
    'layers.0.weight'
    """
    return _WRAPPER.sub("", name) if "_mod" in name else name


def is_saved_optimizer(saved: Tree) -> bool:
    keys = saved.keys if type(saved) is Node and saved.keys else ()
    return len(keys) < 8 and "state" in keys and "param_groups" in keys


def unordered_group(last: Node) -> Node:
    """Make an empty group to follow the `last` of an optimizer whose order is not known.

    torch's `load_state_dict` pairs parameters by position. With this group it fails, because the
    number of groups differs, while a load by name finds nothing in the group to load.
    """
    items = {
        key: Node(LIST, []) if key in PARAM_LISTS else value
        for key, value in saved_items(last).items()
    }
    items[UNORDERED] = "joined from several ranks in an unknown order; load into track(optimizer)"
    return replace(last, children=list(items.values()), keys=list(items))


def is_state_dict(value: Any) -> bool:
    """Whether it is a module's `state_dict()`, or a copy of one, whose keys still have dots."""
    if type(value) not in (dict, OrderedDict):
        return False
    return hasattr(value, "_metadata") or _have_dots(value)


def is_saved_state_dict(saved: Node) -> bool:
    if "_metadata" in saved_attributes(saved):
        return True
    return _have_dots(key for key, child in saved_items(saved).items() if form_of(child))


def _have_dots(keys: Iterable[Any]) -> bool:
    return any(type(key) is str and "." in key for key in keys)


def saved_items(saved: Tree) -> dict[Any, Tree]:
    """Return the children of a stored mapping by key, and none for anything else."""
    return (
        dict(zip(saved.keys, saved.children, strict=True))
        if type(saved) is Node and saved.keys
        else {}
    )


def saved_attributes(saved: Tree) -> dict[str, Any]:
    """Return the attributes that a stored state dict had, `_metadata` among them."""
    if type(saved) is not Node or saved.type != ORDERED_DICT:
        return {}
    return thaw(decode_scalar(saved.context)) or {}


def renamed_context(saved: Node, new_keys: Mapping[str, str]) -> Json:
    """Return the context of a stored mapping whose keys change, with the versions moved along.

    A module that did not find its version would take its weights for an old version's.
    """
    attributes = saved_attributes(saved)
    versions = attributes.get("_metadata")
    if not isinstance(versions, dict):
        return saved.context
    moves: dict[str, str] = {}
    for old, new in new_keys.items():
        old_parts, new_parts = old.split(".")[:-1], new.split(".")[:-1]
        while old_parts != new_parts:
            moves.setdefault(".".join(old_parts), ".".join(new_parts))
            if not old_parts or old_parts[-1:] != new_parts[-1:]:
                break
            old_parts, new_parts = old_parts[:-1], new_parts[:-1]
    moved = {_moved(name, moves): held for name, held in versions.items()}
    moved |= {new: versions[old] for old, new in moves.items() if old in versions}
    return encode_scalar(freeze(attributes | {"_metadata": OrderedDict(moved)}))


def _moved(module: str, moves: Mapping[str, str]) -> str:
    """Return a module's new name. One without weights moves with the nearest one around it."""
    parts = module.split(".")
    for depth in range(len(parts), -1, -1):
        if (outer := ".".join(parts[:depth])) in moves:
            return ".".join(filter(None, [moves[outer], *parts[depth:]]))
    return module
