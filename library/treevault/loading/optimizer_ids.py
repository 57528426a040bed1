"""A stored optimizer state under other ids, for `rename=` and for a plain dict as the template.

Such state names each parameter twice: as a key of "state", and in a group's "params". Changing
one without the other would make `load_state_dict` drop that parameter's state without an error.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from treevault.objects.companions import reordered_models
from treevault.objects.state_dicts import PARAM_DTYPES, PARAM_LISTS, UNORDERED, saved_items
from treevault_schemas.errors import TreeMismatch
from treevault_schemas.tree.nodes import Node, Tree, leaves, map_leaves
from treevault_schemas.tree.types import check_keys


def with_new_names(
    items: Mapping[Any, Tree], names: Mapping[Any, Any], done: Mapping[Any, Mapping[str, str]]
) -> dict[Any, Tree]:
    """Rename the parameters in an optimizer's `items`. `done` has the keys renamed already."""
    result = dict(items)
    for part in ("state", PARAM_DTYPES):
        if by_id := saved_items(items.get(part)):
            renamed = set(done.get(part, {}).values())
            keys = [key if key in renamed else names.get(key, key) for key in by_id]
            check_keys(keys)
            result[part] = replace(items[part], keys=keys)
    if type(groups := items.get("param_groups")) is Node:
        children = [_renamed_group(group, names) for group in groups.children]
        result["param_groups"] = replace(groups, children=children)
    return result


def for_plain_template(saved: Node, template: Any) -> Node:
    """Fit a stored optimizer state to a template that is some optimizer's `state_dict()`."""
    groups = template.get("param_groups") if type(template) is dict else None
    if not (type(groups) is list and all(type(group) is dict for group in groups)):
        return saved
    items = saved_items(saved)
    if PARAM_DTYPES not in template:
        items.pop(PARAM_DTYPES, None)
    stored = [saved_items(group) for group in getattr(items["param_groups"], "children", ())]
    ids, names = ([key for g in stored for key in leaves(g.get(part))] for part in PARAM_LISTS)
    numbers, wanted = ([key for g in groups for key in g.get(part, ())] for part in PARAM_LISTS)
    by_position = numbers == list(range(len(ids)))
    if stored and UNORDERED in stored[-1] and not (groups and UNORDERED in groups[-1]):
        if by_position and not (wanted and wanted in (ids, names)):
            raise TreeMismatch(
                "this state dict goes by position, and the parameters were joined from several "
                "ranks in an unknown order; load into track(optimizer)"
            )
        ordinary = items["param_groups"].children[:-1]
        items["param_groups"] = replace(items["param_groups"], children=ordinary)
    if by_position:
        places = {name: place for place, name in enumerate(wanted)}
        known = [(place, name) for each in (ids, names) for place, name in enumerate(each)]
        if len(places) == len(wanted) and any(name in places for _, name in known):
            has_moved = any(places.get(name, place) != place for place, name in known)
        else:  # A dict does not show whose parameters it has, so any model's new order counts.
            has_moved = any(reordered_models())
        if has_moved:
            raise TreeMismatch(
                "this state dict goes by position, and the parameters are now in another order; "
                "load into track(optimizer)"
            )
        items = with_new_names(items, dict(zip(ids, numbers, strict=True)), {})
    return replace(saved, children=list(items.values()), keys=list(items))


def _renamed_group(group: Tree, names: Mapping[Any, Any]) -> Tree:
    def new_id(old: Any) -> Any:
        return names.get(old, old)

    def new_name(old: Any) -> Any:  # An id may become a number, but a name stays a name.
        return new if type(new := new_id(old)) is str else old

    renames = {"params": new_id, "param_names": new_name}
    children = [
        map_leaves(renames[key], child) if key in renames else child
        for key, child in saved_items(group).items()
    ]
    return replace(group, children=children) if children else group
