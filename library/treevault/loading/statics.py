"""The static values in which a template differs from the checkpoint. The template's values stay."""

import json
from collections.abc import Iterator

from treevault.adapters.stored_nnx import static_values
from treevault.loading.match_leaf import summary
from treevault_schemas.tree.nodes import Node, Tree
from treevault_schemas.tree.paths import entry
from treevault_schemas.tree.scalars import Json


def static_differences(saved: Tree, wanted: Tree, path: str) -> Iterator[str]:
    """Describe each difference between two class-free trees that hold no arrays."""
    both_nodes = type(saved) is Node and type(wanted) is Node
    if both_nodes and _outline(saved) == _outline(wanted):
        yield from context_differences(saved, wanted, path)
        for index, pair in enumerate(zip(saved.children, wanted.children, strict=True)):
            yield from static_differences(*pair, path + entry(saved, index))
    elif both_nodes:
        yield f"{path} (saved with other items)"
    elif repr(saved) != repr(wanted):  # As text, a NaN equals itself.
        yield f"{path} (saved {summary(saved)}, template {summary(wanted)})"


def context_differences(saved: Node, wanted: Node, path: str) -> Iterator[str]:
    """Describe each difference between the contexts of two nodes of one class."""
    if saved.context == wanted.context:
        return
    before = static_values(saved)
    for name, value in static_values(wanted).items():
        if name in before and before[name] != value:
            yield f"{path}{name} (saved {_shown(before[name])}, template {_shown(value)})"


def _outline(node: Node) -> tuple[object, ...]:
    return node.type, list(node.keys or ()), len(node.children)


def _shown(data: Json) -> str:
    match data:
        case {"$context": inner} | {"data": inner}:
            data = inner
    return f"{json.dumps(data):.120}"
