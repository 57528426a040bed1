"""flax's msgpack, as nested dicts of NumPy arrays."""

import re
from pathlib import Path
from typing import Any

from treevault.exchange.foreign_errors import read_by, require
from treevault.exchange.signatures import check_downloaded, first_bytes

_STEP_FILE = re.compile(r"checkpoint_(\d{1,18})")
_MAP_MARKS = {*range(0x81, 0x90), 0xDE, 0xDF}


def flax_step(file: Path) -> int | None:
    """Find the step of a file that `flax.training.checkpoints` wrote without Orbax."""
    named = _STEP_FILE.fullmatch(file.name)
    is_map = named and file.is_file() and _MAP_MARKS.intersection(first_bytes(file)[:1])
    return int(named[1]) if named and is_map else None


def flax_steps(folder: Path) -> dict[int, Path]:
    return {step: file for file in folder.iterdir() if (step := flax_step(file)) is not None}


def read_flax(file: Path) -> Any:
    check_downloaded(file)
    require("flax", "flax", f"reading {file.name}, whose arrays are msgpack ext types,")
    from flax import serialization

    with read_by("flax", file):
        return serialization.msgpack_restore(file.read_bytes())
