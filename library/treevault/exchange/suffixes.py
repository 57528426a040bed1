"""What a file's name says about its format."""

from pathlib import Path

from treevault.formats import FORMATS, Format
from treevault_schemas.errors import InvalidInput

_TORCH = (".pt", ".pth", ".bin", ".ckpt")
_FORMATS = {format.suffix: format for format in FORMATS.values()}


def is_torch(file: Path) -> bool:
    return file.suffix.lower() in _TORCH


def format_of(file: Path) -> Format:
    """Find the format of a file that is not torch's."""
    if (format := _FORMATS.get(file.suffix.lower())) is None:
        raise InvalidInput(
            f"cannot tell the format of {file}: its name should end in one of "
            f"{', '.join([*_FORMATS, *_TORCH])}"
        )
    return format
