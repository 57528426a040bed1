"""What a file's name says about its format and its step."""

import re
from pathlib import PurePath

from treevault.formats import FORMATS, Format
from treevault_schemas.errors import InvalidInput

_TORCH = (".pt", ".pth", ".bin", ".ckpt", ".pth.tar", ".pt.tar")
_STEP = re.compile(r"(?:checkpoint|ckpt|iter|iteration|epoch)?[-_]?(\d{1,18})")
_NAMED_STEP = re.compile(r"(?<![a-z])step[-_=]?(\d{1,18})(?!\d|(?:\.\d+)?[kKmMB](?![a-zA-Z]))")
"""A number with a unit, as in `step-900k` or `step-1.5M`, is rounded, and so is no step."""
_FORMATS = {format.suffix: format for format in FORMATS.values()}


def is_torch(name: str) -> bool:
    return name.lower().endswith(_TORCH)


def has_suffix(name: str) -> bool:
    """Tell a file's name from a folder's, whose dots belong to a version.

    >>> [has_suffix(name) for name in ("a.safetensors", "a.h5", "Llama-3.2-1B", "resnet18.a1_in1k")]
    [True, True, False, False]
    """
    suffix = PurePath(name).suffix.lower()
    return suffix in _FORMATS or bool(re.fullmatch(r"\.(?!v\d)[a-z][a-z0-9]{1,10}", suffix))


def format_of(file: PurePath, advice: str = "") -> Format:
    """Find the format of a file that is not torch's."""
    if (format := _FORMATS.get(file.suffix.lower())) is None:
        raise InvalidInput(
            f"cannot tell the format of {file}: its name should end in one of "
            f"{', '.join([*_FORMATS, *_TORCH])}{advice}"
        )
    return format


def step_in_name(name: str) -> int | None:
    """Find the step that a checkpoint's file or folder is named after.

    >>> [step_in_name(name) for name in ("step-40", "iter_0040", "epoch=1-step=40.ckpt", "llama2")]
    [40, 40, 40, None]
    """
    found = _STEP.fullmatch(name) or _NAMED_STEP.search(name)
    return int(found[1]) if found else None
