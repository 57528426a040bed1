"""Checkpoints from and to files, on the user's side. The server never imports this package."""

from treevault.files.exporting import export
from treevault.files.importing import import_file

__all__ = ["export", "import_file"]
