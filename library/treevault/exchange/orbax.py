"""Orbax's folders, as nested dicts and lists, whatever devices they were saved from."""

from pathlib import Path
from typing import Any

from treevault.exchange.errors import read_by, require
from treevault_schemas.errors import Unsupported

_TREE, _STEP, _JSON = "_METADATA", "_CHECKPOINT_METADATA", "metadata"
"""The files that mark a saved tree, a step of named items, and an item of JSON."""


def is_orbax(folder: Path) -> bool:
    return (folder / _TREE).is_file() or (folder / _STEP).is_file()


def read_orbax(folder: Path) -> Any:
    """A step gives a dict of its items, or the one item that was saved without a name."""
    require("orbax", "orbax-checkpoint", f"reading {folder.name}")
    folder = folder.absolute()
    with read_by("Orbax", folder):
        if (folder / _TREE).is_file():
            return _item(folder)
        items = {item.name: _item(item) for item in sorted(folder.iterdir()) if item.is_dir()}
    if not items:
        raise Unsupported(f"{folder} has no saved items")
    return items["default"] if list(items) == ["default"] else items


def _item(folder: Path) -> Any:
    import jax
    import numpy as np
    import orbax.checkpoint as ocp
    from etils import epath  # type: ignore[import-untyped]

    if not (folder / _TREE).is_file():
        if not (folder / _JSON).is_file():
            raise Unsupported(f"{folder} is neither a tree nor JSON; import the other items singly")
        return ocp.JsonCheckpointHandler().restore(epath.Path(folder))
    cpu = jax.sharding.SingleDeviceSharding(jax.local_devices(backend="cpu")[0])

    def arguments(saved: Any) -> Any:
        if getattr(saved, "sharding", None) is None:
            return ocp.RestoreArgs()
        # With x64 off, JAX would narrow these.
        if jax.dtypes.canonicalize_dtype(saved.dtype) != saved.dtype:
            return ocp.RestoreArgs(restore_type=np.ndarray)
        return ocp.ArrayRestoreArgs(sharding=cpu)

    handler = ocp.PyTreeCheckpointHandler()
    restore_args = jax.tree.map(arguments, handler.metadata(epath.Path(folder)).tree)
    return handler.restore(
        epath.Path(folder), args=ocp.args.PyTreeRestore(restore_args=restore_args)
    )
