"""Orbax's folders, as nested dicts and lists, whatever devices they were saved from."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from treevault.exchange.foreign_errors import read_by, require
from treevault.exchange.imported import Imported
from treevault.saving.capture import write_tree
from treevault.transfer.files import files_under
from treevault.transfer.writer import Writer
from treevault_schemas.errors import InvalidInput, Unsupported
from treevault_schemas.json.strict import parse_json

_TREE, _STEP, _ROOT = "_METADATA", "_CHECKPOINT_METADATA", "metadata/_ROOT_METADATA"
"""The files that describe a saved tree, a step of named items, and a manager's directory."""
_METRICS, _COMMITTED = "metrics/metrics", "commit_success.txt"
_JSON_FILES = ("metadata", "data.json")
_TEMPORARY = ".orbax-checkpoint-tmp"
_STEP_NAME = re.compile(rf"(.*_)?(\d{{1,18}})({re.escape(_TEMPORARY)}.*)?")


def is_orbax(folder: Path) -> bool:
    """Whether the folder is one tree or one step. Old steps have no mark but their name."""
    if (folder / _TREE).is_file() or (folder / _STEP).is_file():
        return True
    return bool(_STEP_NAME.fullmatch(folder.resolve().name)) and any(
        (item / _TREE).is_file() and not _STEP_NAME.fullmatch(item.name)
        for item in folder.iterdir()
    )


def orbax_steps(folder: Path) -> tuple[dict[int, Path], list[Path]]:
    """List a manager's checkpoints by step, and apart from them the unfinished ones."""
    steps: dict[int, Path] = {}
    unfinished, prefixes = [], set()
    for entry in sorted(folder.iterdir()):
        if (named := _STEP_NAME.fullmatch(entry.name)) and entry.is_dir():
            if _is_unfinished(entry):
                unfinished.append(entry)
            elif is_orbax(entry):
                prefixes.add(named[1])
                if steps.setdefault(int(named[2]), entry) != entry or len(prefixes) > 1:
                    raise InvalidInput(
                        f"{folder} has several series of steps, such as {entry.name} and "
                        f"{min(steps.values()).name}; import each step by its own folder"
                    )
    return steps, unfinished


def read_orbax(folder: Path, writer: Writer) -> Imported:
    """Read a step as a dict of its items, or as the one item that was saved without a name."""
    require("orbax", "orbax-checkpoint", f"reading {folder.name}")
    folder = folder.resolve()
    if _is_unfinished(folder) or _TEMPORARY in folder.parent.name:
        raise InvalidInput(f"Orbax has not finished writing {folder}")
    items: dict[str, Any] = {}
    others: dict[str, Path] = {}
    with read_by("Orbax", folder):
        described = _read_json(folder / _STEP)
        handlers = described.get("item_handlers")
        if (folder / _TREE).is_file() or type(handlers) is str:
            if _is_readable(folder, str(handlers)):
                items["default"] = _read_item(folder, str(handlers))
        else:
            for name in handlers or ():
                if not (folder / name).is_dir():
                    raise InvalidInput(f"{folder} is incomplete: its item {name!r} is missing")
            for item in sorted(folder.iterdir()):
                handler = str(handlers.get(item.name) if type(handlers) is dict else "")
                if _is_readable(item, handler):
                    items[item.name] = _read_item(item, handler)
                elif item.is_dir():
                    others |= {f"{item.name}/{n}": file for n, file in files_under(item).items()}
        meta = _read_json(folder.parent / _ROOT).get("custom_metadata") or {}
        meta |= _read_json(folder / _TREE).get("custom_metadata") or {}
        meta |= described.get("custom_metadata") or {}
        logged = _read_json(others.pop(_METRICS)) if _METRICS in others else {}
    if not items:
        raise Unsupported(f"{folder} has no saved tree")
    tree = items["default"] if list(items) == ["default"] else items
    imported = Imported(write_tree(writer, tree), meta=meta)
    if named := _STEP_NAME.fullmatch(folder.name):
        imported.step = int(named[2])
    for name, value in _flat_metrics(logged, ""):
        if isinstance(value, int | float):
            imported.metrics[name] = float(value)
        elif value is not None:
            meta.setdefault(name, value)
    for name, file in others.items():
        if file.name != _COMMITTED:
            imported.keep(name, file)
    return imported


def _is_unfinished(folder: Path) -> bool:
    committed = _read_json(folder / _STEP).get("commit_timestamp_nsecs", True)
    return _TEMPORARY in folder.name or not (committed or (folder / _COMMITTED).exists())


def _read_json(file: Path) -> Any:
    return parse_json(file.read_bytes(), str(file), nan=True) if file.is_file() else {}


def _flat_metrics(logged: Any, name: str) -> Iterator[tuple[str, Any]]:
    if type(logged) is not dict:
        yield name or "metrics", logged
        return
    for key, value in logged.items():
        yield from _flat_metrics(value, f"{name}/{key}" if name else key)


def _is_readable(item: Path, handler: str) -> bool:
    """Whether the item is a tree, a random key or JSON. Any other is kept as files."""
    if (item / _TREE).is_file() or "RandomKey" in handler:
        return True
    names = {file.name for file in item.iterdir()} - {_COMMITTED, _STEP} if item.is_dir() else set()
    if re.search("PyTree|Standard", handler):
        raise InvalidInput(f"{item} is incomplete: it has no {_TREE}")
    return len(names) == 1 and names.pop() in _JSON_FILES


def _read_item(folder: Path, handler: str) -> Any:
    """The handler's name is only compared: nothing is imported by it."""
    import jax
    import numpy as np
    import orbax.checkpoint as ocp
    from etils import epath  # type: ignore[import-untyped]

    if handler.endswith("JaxRandomKeyCheckpointHandler"):
        [marks] = folder.glob("*_metadata")
        key = _read_item(folder / marks.name.removesuffix("_metadata"), ".ArrayCheckpointHandler")
        return jax.random.wrap_key_data(key) if _read_item(marks, "")["typed"] else key
    if handler.endswith("NumpyRandomKeyCheckpointHandler"):
        [marks] = folder.glob("*_metadata")
        state = _read_item(folder / marks.name.removesuffix("_metadata"), "")
        return tuple(state) if _read_item(marks, "")["legacy"] else state
    for name in () if (folder / _TREE).is_file() else _JSON_FILES:
        if (folder / name).is_file():
            return _read_json(folder / name)
    cpu = jax.sharding.SingleDeviceSharding(jax.local_devices(backend="cpu")[0])

    def arguments(saved: Any) -> Any:
        if getattr(saved, "sharding", None) is None:
            return ocp.RestoreArgs()
        # With x64 off, JAX would narrow these.
        if jax.dtypes.canonicalize_dtype(saved.dtype) != saved.dtype:
            return ocp.RestoreArgs(restore_type=np.ndarray)
        return ocp.ArrayRestoreArgs(sharding=cpu)

    reader, path = ocp.PyTreeCheckpointHandler(), epath.Path(folder)
    restore_args = jax.tree.map(arguments, reader.metadata(path).tree)
    if handler.endswith(".ArrayCheckpointHandler"):
        [(name, only)] = restore_args.items()
        return ocp.ArrayCheckpointHandler(name).restore(
            path, args=ocp.args.ArrayRestore(restore_args=only)
        )
    return reader.restore(path, args=ocp.args.PyTreeRestore(restore_args=restore_args))
