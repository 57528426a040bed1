"""What a checkpoint holds, from its manifest alone."""

from dataclasses import dataclass, field
from functools import cached_property

from treevault_schemas.manifest.content import Content
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.tree.arrays import Form
from treevault_schemas.tree.nodes import Node, form_of
from treevault_schemas.tree.paths import walk
from treevault_schemas.tree.scalars import Json, Scalar, show
from treevault_schemas.tree.treespec import encode_treespec


@dataclass(frozen=True)
class Inspection:
    checkpoint: Checkpoint
    content: Content = field(repr=False)

    @cached_property
    def leaves(self) -> dict[str, Form | Scalar]:
        """Maps each path to its scalar, or to the dtype, shape and nbytes of its array or Zero."""
        return {
            path: form_of(item) or item
            for path, item in walk(self.content.tree)
            if type(item) is not Node or form_of(item)
        }

    @property
    def treespec(self) -> Json:
        return encode_treespec(self.content.tree, self.content.types)

    def __str__(self) -> str:
        rows = (
            f"  {path}  {leaf if type(leaf) is Form else show(leaf)}"
            for path, leaf in self.leaves.items()
        )
        return "\n".join([f"{self.checkpoint.ref}, {self.checkpoint.nbytes:,} bytes", *rows])
