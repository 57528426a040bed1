"""The keyword arguments of an import and of an export."""

from typing import TypedDict

from treevault.saving.labels import Labels
from treevault.transfer.files import GivenFiles


class ImportOptions(Labels, total=False):
    files: GivenFiles | None
    """More files to keep beside the tree. They replace a folder's own of the same names."""
    steps: bool
    """False takes the model at the top of a Trainer's `output_dir`, and not its checkpoints."""


class ExportOptions(TypedDict, total=False):
    path: str
    """The subtree to write. For a folder, it is where the model's weights are."""
    optimizer: bool
    """Whether a Trainer's folder also gets the state that a resume needs."""
    overwrite: bool
    """Whether to replace what is there. Left out, a file is replaced and a folder is not."""
