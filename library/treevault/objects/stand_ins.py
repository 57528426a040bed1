"""The stand-ins that a stored tree has in place of functions and unstorable static values."""

from treevault_schemas.tree.nodes import Node, Tree, descendants
from treevault_schemas.tree.scalars import FUNCTION, Json
from treevault_schemas.tree.types import type_names


def needs_functions(saved: Tree) -> bool:
    return any(
        without_functions(item.context) != item.context
        if type(item) is Node
        else FUNCTION in type_names(item)
        for item in descendants(saved)
    )


def without_functions(data: Json) -> Json:
    """Make all the stand-ins of an encoded value or context alike, so that two can be compared."""
    if isinstance(data, list):
        return [without_functions(item) for item in data]
    if not isinstance(data, dict):
        return data
    if data.get("$value") == FUNCTION:
        return FUNCTION
    return {key: without_functions(item) for key, item in data.items()}


def without_numbers(data: Json) -> Json:
    """Blank all but the strings of a context. Two contexts that are then equal have the same
    attributes, and functions in the same places.

    >>> without_numbers([["rate", "deterministic"], [0.1, True]])
    [['rate', 'deterministic'], [None, None]]
    """
    if isinstance(data, list):
        return [without_numbers(item) for item in data]
    if isinstance(data, dict):
        return {key: without_numbers(item) for key, item in data.items()}
    return data if isinstance(data, str) else None
