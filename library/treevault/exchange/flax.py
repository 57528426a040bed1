"""flax's msgpack, as nested dicts of NumPy arrays."""

from pathlib import Path
from typing import Any

from treevault.exchange.errors import read_by, require


def read_flax(file: Path) -> Any:
    require("flax", "flax", f"reading {file.name}, whose arrays are msgpack ext types,")
    from flax import serialization

    with read_by("flax", file):
        return serialization.msgpack_restore(file.read_bytes())
