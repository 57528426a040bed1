"""A checkpoint as a model's folder, or it or a subtree of it as a file."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Unpack

from treevault.exchange.folder import folder_of, is_bytes, resume_files
from treevault.exchange.options import ExportOptions
from treevault.exchange.pickles.torch_file import write_torch
from treevault.exchange.staging import durable_file, staged_file, staged_folder
from treevault.exchange.suffixes import format_of, has_suffix, is_torch
from treevault.formats.safetensors import METADATA, with_metadata
from treevault.formats.view import View
from treevault.formats.virtual_file import VirtualFile, stored_file
from treevault.transfer.progress import progress
from treevault.transfer.reader import Reader
from treevault_schemas.chunks.chunk import Buffer
from treevault_schemas.errors import InvalidInput, PathNotFound
from treevault_schemas.runs.refs import Ref
from treevault_schemas.store import Store
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.nodes import DICT, Node
from treevault_schemas.tree.paths import locate


def export(
    store: Store, ref: Ref, file: str | os.PathLike[str], **options: Unpack[ExportOptions]
) -> None:
    for name in options.keys() - ExportOptions.__annotations__.keys():
        raise TypeError(f"export() got an unexpected keyword argument {name!r}")
    target, path = Path(file).expanduser(), options.get("path") or ""
    optimizer = options.get("optimizer", False)
    with Reader(store, ref) as reader:
        stored = _stored_file(reader, path, target)
        if stored is None and _names_a_folder(os.fspath(file), target):
            _write_folder(reader, target, path, optimizer, options.get("overwrite", False))
        elif optimizer:
            raise InvalidInput(f"the optimizer is an option for a folder, and {target} is a file")
        else:
            _write_file(reader, target, path, stored, options.get("overwrite", True))


def _names_a_folder(typed: str, target: Path) -> bool:
    return typed.endswith(("/", os.sep)) or target.is_dir() or not has_suffix(target.name)


def _write_folder(
    reader: Reader, folder: Path, path: str, optimizer: bool, overwrite: bool
) -> None:
    layouts = folder_of(reader, path)
    files, torch_paths = resume_files(reader) if optimizer else ({}, {})
    layouts |= files
    size = reader.content.nbytes if optimizer else sum(part.size for part in layouts.values())
    with (
        staged_folder(folder, [*layouts, *torch_paths], overwrite) as staged,
        progress(f"exporting {folder.name}", size) as advance,
    ):
        for name, layout in layouts.items():
            with durable_file(staged / name) as out:
                for buffer in layout:
                    advance(out.write(buffer))
        for name, place in torch_paths.items():
            with durable_file(staged / name) as out:
                write_torch(reader, place, out, as_tensors=False)
                advance(out.tell())


def _write_file(
    reader: Reader, file: Path, path: str, stored: Array | bytes | None, overwrite: bool
) -> None:
    if stored is None and is_torch(file.name):
        with staged_file(file, overwrite) as out:
            write_torch(reader, path, out, as_tensors=True)
        return
    buffers = _encode(reader, file, path) if stored is None else stored_file(reader, stored)
    size = buffers.size if isinstance(buffers, VirtualFile) else None
    with staged_file(file, overwrite) as out, progress(f"exporting {file.name}", size) as advance:
        for buffer in buffers:
            advance(out.write(buffer))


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


def _encode(reader: Reader, file: Path, path: str) -> Iterable[Buffer]:
    """Give the bytes of the format. An imported safetensors file gets its metadata back."""
    format = format_of(file, ", or in / for a model's folder")
    view, kept = View(reader, path, None), reader.checkpoint.meta.get(METADATA)
    if (
        format.name == "safetensors"
        and not path
        and isinstance(kept, Mapping)
        and kept
        and all(type(key) is str and type(value) is str for key, value in kept.items())
        and type(view.tree) is Node
        and view.tree.type == DICT
        and METADATA not in (view.tree.keys or ())
    ):
        view.tree = with_metadata(view.tree, dict(kept))
    return format.prepare(view)
