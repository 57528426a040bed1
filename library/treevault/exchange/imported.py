"""What a reader makes of a file or a folder, before it is committed."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treevault.exchange.signatures import is_pickle, placeholder
from treevault_schemas.manifest.content import Content

_NOT_WORTH_NAMING = (".DS_Store", "Thumbs.db", "desktop.ini", "__pycache__", "__MACOSX")


@dataclass
class Imported:
    content: Content
    """The tree, whose arrays the writer has taken."""
    files: dict[str, bytes | Path] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    """The files that the import skips, each with the reason."""
    step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    meta: dict[str, Any] = field(default_factory=dict)

    def keep(self, name: str, file: Path) -> None:
        """Take a file beside the tree, unless it is a pickle or a placeholder."""
        if what := placeholder(file) or (is_pickle(file) and "a pickle"):
            self.left_out[name] = what
        else:
            self.files[name] = file


def is_litter(name: str) -> bool:
    """Whether the name is a cache or a marker of an operating system or of Python."""
    return name in _NOT_WORTH_NAMING or name.startswith("._")
