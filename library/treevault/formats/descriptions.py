"""Which type descriptions a tree uses."""

from treevault_schemas.tree.nodes import Node, Tree, descendants
from treevault_schemas.tree.scalars import Member, Value
from treevault_schemas.tree.types import BUILT_IN, Description, Types, type_names


def used_types(tree: Tree, types: Types) -> dict[str, Description]:
    """Find the descriptions that nodes, keys and scalars name. Contexts are not searched."""
    names: set[str] = set()
    for item in descendants(tree):
        if type(item) is Node:
            names.add(item.type)
            for key in item.keys or ():
                if type(key) is not str:
                    names |= type_names(key)
        elif type(item) in (Member, Value):
            names |= type_names(item)
    return {name: types[name] for name in sorted(names - BUILT_IN.keys())}
