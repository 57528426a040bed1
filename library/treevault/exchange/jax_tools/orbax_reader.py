"""Orbax's folders, as nested dicts and lists, whatever devices they were saved from."""

import math
import re
import uuid
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from treevault.exchange.foreign_errors import read_by, require
from treevault.exchange.imported import Imported
from treevault.saving.capture import write_tree
from treevault.transfer.files import files_under
from treevault.transfer.sources import Source, bytes_of
from treevault.transfer.writer import Writer
from treevault_schemas.chunks.chunk import CHUNK_SIZE, Buffer
from treevault_schemas.errors import InvalidInput, Unsupported
from treevault_schemas.json.strict import parse_json
from treevault_schemas.limits import KiB
from treevault_schemas.manifest.content import Content
from treevault_schemas.manifest.files import check_file_name
from treevault_schemas.tree.arrays import Array, Form, Sharded
from treevault_schemas.tree.dtypes import dtype_name
from treevault_schemas.tree.nodes import Tree, map_leaves

_TREE, _STEP, _ROOT = "_METADATA", "_CHECKPOINT_METADATA", "metadata/_ROOT_METADATA"
"""The files that describe a saved tree, a step of named items, and a manager's directory."""
_METRICS, _COMMITTED = "metrics/metrics", "commit_success.txt"
_JSON_FILES = ("metadata", "data.json")
_LARGE_BYTES = 256 * KiB
"""Orbax restores the arrays below this size all at once."""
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
    """Return a CheckpointManager's finished checkpoints by step, and its unfinished ones."""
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
    large = _LargeArrays(writer)
    with read_by("Orbax", folder):
        described = _read_json(folder / _STEP)
        handlers = described.get("item_handlers")
        if (folder / _TREE).is_file() or type(handlers) is str:
            if _is_readable(folder, str(handlers)):
                items["default"] = _read_item(folder, str(handlers), large)
        else:
            for name in handlers or ():
                if not (folder / name).is_dir():
                    raise InvalidInput(f"{folder} is incomplete: its item {name!r} is missing")
            for item in sorted(folder.iterdir()):
                handler = str(handlers.get(item.name) if type(handlers) is dict else "")
                if _is_readable(item, handler):
                    items[item.name] = _read_item(item, handler, large)
                elif item.is_dir():
                    others |= {f"{item.name}/{n}": file for n, file in files_under(item).items()}
        meta = _read_json(folder.parent / _ROOT).get("custom_metadata") or {}
        meta |= _read_json(folder / _TREE).get("custom_metadata") or {}
        meta |= described.get("custom_metadata") or {}
        logged = _read_json(others.pop(_METRICS)) if _METRICS in others else {}
    if not items:
        raise Unsupported(f"{folder} has no saved tree")
    tree = items["default"] if list(items) == ["default"] else items
    imported = Imported(large.put_into(write_tree(writer, tree)), meta=meta)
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


def _read_item(folder: Path, handler: str, large: "_LargeArrays | None" = None) -> Any:
    """Restore one item of a step. Nothing is imported by the handler's stored name."""
    import jax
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
    described = reader.metadata(path).tree
    restore_args = jax.tree.map(arguments, described)
    if handler.endswith(".ArrayCheckpointHandler"):
        [(name, only)] = restore_args.items()
        return ocp.ArrayCheckpointHandler(name).restore(
            path, args=ocp.args.ArrayRestore(restore_args=only)
        )
    if large is None or not any(map(_is_large, jax.tree.leaves(described))):
        return reader.restore(path, args=ocp.args.PyTreeRestore(restore_args=restore_args))
    item = jax.tree.map(lambda saved: ocp.PLACEHOLDER if _is_large(saved) else saved, described)
    small = reader.restore(path, args=ocp.args.PyTreeRestore(item, restore_args=restore_args))
    return jax.tree.map(
        lambda saved, value: large.read(folder, saved) if _is_large(saved) else value,
        described,
        small,
    )


def _is_large(saved: Any) -> bool:
    # Only Orbax knows whether an array of uint32 is a batch of PRNG keys.
    if getattr(saved, "dtype", None) is None or (
        saved.dtype == "uint32" and saved.shape[-1:] <= (4,)
    ):
        return False
    return bool(math.prod(saved.shape) * saved.dtype.itemsize >= _LARGE_BYTES)


class _LargeArrays:
    """Streams arrays from TensorStore into a writer, one stored chunk at a time."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._arrays: dict[str, Array] = {}

    def read(self, folder: Path, saved: Any) -> str:
        """Store one array, and return the token that stands for it until `put_into`."""
        import jax
        import tensorstore

        options = _read_json(folder / _TREE)
        place: dict[str, Any] = {"driver": "file", "path": f"{folder}/"}
        if options.get("use_ocdbt", (folder / "manifest.ocdbt").exists()):
            place = {"driver": "ocdbt", "base": place}
        spec = {
            "driver": "zarr3" if options.get("use_zarr3") else "zarr",
            "kvstore": place,
            "path": check_file_name(saved.name),
            # Where Orbax has written every chunk, a missing one is damage and not zeros.
            "fill_missing_data_reads": not options.get("store_array_data_equal_to_fill_value"),
        }
        stored = tensorstore.open(spec, read=True).result()
        shape = tuple(stored.shape)
        chunk: Any = stored.chunk_layout.read_chunk.shape
        dtype = np.dtype(stored.dtype.numpy_dtype)
        is_jax = saved.sharding is not None and jax.dtypes.canonicalize_dtype(dtype) == dtype
        form = Form(dtype_name(dtype), shape, "jax" if is_jax else "numpy")
        cells = product(*(range(0, size, step) for size, step in zip(shape, chunk, strict=True)))
        boxes = [
            tuple(
                slice(at, min(size, at + n)) for at, n, size in zip(cell, chunk, shape, strict=True)
            )
            for cell in cells
        ]

        def buffers(parts: list[tuple[slice, ...]]) -> Iterator[Buffer]:
            for box in parts:
                data = bytes_of(stored[box].read().result())
                # Copies, so that the writer's backlog does not keep whole chunks alive.
                yield from (bytes(data[at:][:CHUNK_SIZE]) for at in range(0, len(data), CHUNK_SIZE))
                del data

        if tuple(chunk[1:]) == shape[1:]:
            array = self._writer.array(form, Source(buffers(boxes)))
        else:
            shards = (
                (
                    tuple(s.start for s in box),
                    tuple(s.stop - s.start for s in box),
                    Source(buffers([box])),
                )
                for box in boxes
            )
            array = self._writer.sharded(form, Sharded(()), shards)
        self._arrays[token := uuid.uuid4().hex] = array
        return token

    def put_into(self, content: Content) -> Content:
        def leaf(item: Tree) -> Tree:
            return self._arrays.get(item, item) if type(item) is str else item

        return Content(map_leaves(leaf, content.tree), content.types)
