"""What `unknown="opaque"` gives for a type that the program lacks."""

from dataclasses import dataclass, field
from typing import Any

from treevault_schemas.tree.nodes import Node
from treevault_schemas.tree.scalars import Scalar, show
from treevault_schemas.tree.types import Types


@dataclass(frozen=True, repr=False)
class Opaque:
    """A node or a value whose class the program lacks. Saving it stores the original again.

    A node's children are loaded as usual, and reached or replaced by field name, key or position.
    """

    type: str
    stored: Node | Scalar
    """The node around its loaded children, or the value as the manifest has it."""
    descriptions: Types = field(compare=False)

    @property
    def children(self) -> dict[Any, Any]:
        if not isinstance(self.stored, Node):
            return {}
        keys = self.stored.keys or range(len(self.stored.children))
        return dict(zip(keys, self.stored.children, strict=True))

    def __getitem__(self, key: Any) -> Any:
        if key not in (children := self.children):
            raise KeyError(
                f"this opaque {self.type} has only the children {list(children)!r:.200}; "
                "to get the value itself, load its path without lazy= or unknown="
            )
        return children[key]

    def __setitem__(self, key: Any, child: Any) -> None:
        place = {known: place for place, known in enumerate(self.children)}[key]
        assert isinstance(self.stored, Node)
        self.stored.children[place] = child

    def __getattr__(self, name: str) -> Any:
        node = vars(self).get("stored")
        if not (isinstance(node, Node) and node.named and name in (node.keys or ())):
            raise AttributeError(f"this opaque node has no field {name!r}")
        return self[name]

    def __repr__(self) -> str:
        inner = repr(self.children) if isinstance(self.stored, Node) else show(self.stored)
        return f"Opaque({self.type!r}, {inner})"
