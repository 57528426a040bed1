"""A checkpoint, or a subtree of it, as another tool's file or folder."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

from treevault.exchange import trainer
from treevault.exchange.folder import folder_of, is_bytes, resume_state
from treevault.exchange.foreign_errors import require
from treevault.exchange.jax_tools.flax_msgpack import write_flax
from treevault.exchange.jax_tools.orbax_writer import write_orbax
from treevault.exchange.models.file_names import without_variant
from treevault.exchange.staging import durable_file, staged_file, staged_folder
from treevault.exchange.suffixes import format_of, has_suffix, is_torch
from treevault.formats import FORMATS
from treevault.formats.safetensors import METADATA, with_metadata
from treevault.formats.view import View
from treevault.formats.virtual_file import VirtualFile, stored_file
from treevault.transfer.progress import progress
from treevault.transfer.reader import Reader
from treevault_schemas.chunks.chunk import Buffer
from treevault_schemas.errors import InvalidInput, PathNotFound
from treevault_schemas.manifest.files import check_file_names
from treevault_schemas.runs.kept import locate_kept
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.nodes import DICT, Node, Tree
from treevault_schemas.tree.paths import locate

_FOLDER_FORMATS = ("model", "dcp", "orbax")
_FORMATS = (*_FOLDER_FORMATS, "torch", "flax", *FORMATS)
_log = logging.getLogger("treevault")

Write = Callable[[Path], None]
"""Writes one new file or subfolder at the path that it is given."""


def export(
    reader: Reader,
    file: str | os.PathLike[str],
    path: str,
    format: str | None,
    optimizer: bool,
    exclude_files: Sequence[str],
    overwrite: bool | None,
) -> None:
    if format not in (None, *_FORMATS):
        raise InvalidInput(f"format is one of {', '.join(_FORMATS)}, not {format!r:.80}")
    if "://" in os.fspath(file):
        raise InvalidInput(f"an export goes to a local file or folder, not to {file}")
    target = Path(file).expanduser()
    stored = None if format else _stored_file(reader, path, target)
    format = "stored" if stored is not None else format or _format_of(os.fspath(file), target)
    if format != "model" and (optimizer or exclude_files):
        raise InvalidInput("optimizer and exclude_files are options for a model's folder")
    if format != "model" and reader.checkpoint.thinned and not path:
        lost = ", ".join(reader.checkpoint.thinned)
        _log.warning("Retention has thinned %s of %s", reader.checkpoint.ref, lost)
    size = None if path or (format == "model" and not optimizer) else reader.content.nbytes
    if format in _FOLDER_FORMATS:
        plan = folder_plan(reader, path, optimizer, exclude_files) if format == "model" else {}
        with (
            staged_folder(target, plan, bool(overwrite)) as staged,
            progress(f"exporting {target.name}", size) as reader.progress,
        ):
            for name, write in plan.items():
                write(staged / name)
            if format != "model":
                write_tree = write_orbax if format == "orbax" else _write_dcp
                write_tree(reader, _subtree(reader, path), staged)
        return
    with (
        staged_file(target, overwrite is not False) as out,
        progress(f"exporting {target.name}", size) as reader.progress,
    ):
        if format == "torch":
            require("torch", "torch", "writing a torch file")
            from treevault.exchange.pickles.torch_writer import write_torch

            write_torch(reader, _subtree(reader, path), out, as_tensors=True)
        else:
            out.writelines(
                _encode(reader, format, path) if stored is None else stored_file(reader, stored)
            )


def folder_plan(
    reader: Reader, path: str = "", optimizer: bool = False, exclude_files: Sequence[str] = ()
) -> dict[str, Write]:
    """List what a model's folder holds, by name. The name of a DCP subfolder ends in a slash."""
    files, trees = (
        resume_state(reader, path, exclude_files)
        if optimizer
        else (folder_of(reader, path, exclude_files, for_user=True), {})
    )
    expected = {*map(without_variant, files), trainer.STATE, trainer.ARGUMENTS}
    check_file_names(files)  # The names may be keys of the stored tree.
    dropped = sorted(name for name in reader.content.files if without_variant(name) not in expected)
    if dropped:
        _log.warning(
            "Left out of the export of %s: %.500s", reader.checkpoint.ref, ", ".join(dropped)
        )
    plan: dict[str, Write] = {name: partial(_write_file, file) for name, file in files.items()}
    for name, tree in trees.items():
        plan[name] = partial(_write_dcp if name.endswith("/") else _write_pickle, reader, tree)
    return plan


def _format_of(typed: str, target: Path) -> str:
    if typed.endswith(("/", os.sep)) or target.is_dir() or not has_suffix(target.name):
        return "model"
    if is_torch(target.name):
        return "torch"
    name = format_of(target, ", or in / for a model's folder").name
    return "flax" if name == "msgpack" else name


def _write_file(content: VirtualFile, file: Path) -> None:
    with durable_file(file) as out:
        out.writelines(content)


def _write_pickle(reader: Reader, tree: Tree, file: Path) -> None:
    require("torch", "torch", "writing a torch file")
    from treevault.exchange.pickles.torch_writer import write_torch

    with durable_file(file) as out:
        write_torch(reader, tree, out, as_tensors=False)


def _write_dcp(reader: Reader, tree: Tree, folder: Path) -> None:
    require("torch", "torch", "writing a DCP folder")
    from treevault.exchange.pickles.dcp_writer import write_dcp

    write_dcp(reader, tree, folder)


def _subtree(reader: Reader, path: str) -> Tree:
    return locate_kept(reader.checkpoint, reader.content.tree, path)[1]


def _stored_file(reader: Reader, path: str, target: Path) -> Array | bytes | None:
    """Find the file that `path` names: beside the tree, or as bytes under a file's name in it."""
    try:
        place, leaf = locate(reader.content.tree, path)
    except PathNotFound:
        for name, file in reader.content.files.items():
            if path.strip() in (name, f"[{name!r}]", f'["{name}"]'):
                return file
        return None
    is_named_so = target.suffix and place.lower().endswith(f"{target.suffix.lower()}']")
    return leaf if is_named_so and is_bytes(leaf) else None


def _encode(reader: Reader, format: str, path: str) -> Iterable[Buffer]:
    """Give the bytes of the format. An imported safetensors file gets its metadata back."""
    view, kept = View(reader, path, None), reader.checkpoint.meta.get(METADATA)
    if format == "flax":
        return write_flax(view)
    if (
        format == "safetensors"
        and not path
        and isinstance(kept, Mapping)
        and kept
        and all(type(key) is str and type(value) is str for key, value in kept.items())
        and type(view.tree) is Node
        and view.tree.type == DICT
        and METADATA not in (view.tree.keys or ())
    ):
        view.tree = with_metadata(view.tree, dict(kept))
    return FORMATS[format].prepare(view)
