"""What `unknown="opaque"` gives for a type that the program lacks."""

from dataclasses import dataclass, field
from typing import Any

from treevault_schemas.tree.nodes import Node
from treevault_schemas.tree.scalars import Scalar, show
from treevault_schemas.tree.types import Types


@dataclass(frozen=True, repr=False)
class Opaque:
    """A node or a value whose class the program lacks. Saving it stores the original again.

    A node's children are loaded as usual, and reached by field name, key or position.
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
        return self.children[key]

    def __repr__(self) -> str:
        inner = repr(self.children) if isinstance(self.stored, Node) else show(self.stored)
        return f"Opaque({self.type!r}, {inner})"
