"""Checkpoints from and to files, on the user's side. The server never imports this package."""

from treevault.exchange.exporting import export
from treevault.exchange.importing import import_file

__all__ = ["export", "import_file"]
