"""A checkpoint, or a subtree of one, as a file."""

import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Unpack

from treevault.exchange.errors import file_errors, require
from treevault.exchange.options import ExportOptions
from treevault.exchange.suffixes import format_of, is_torch
from treevault.exchange.torch import write_torch
from treevault.formats import Format, safetensors
from treevault.formats.view import View
from treevault.loading.load import load
from treevault.loading.options import Options
from treevault.transfer.progress import progress
from treevault.transfer.reader import Reader
from treevault.tree import instantiate_zeros
from treevault_schemas.chunks import Buffer
from treevault_schemas.content import Content
from treevault_schemas.errors import UnknownType
from treevault_schemas.nodes import DICT, Node
from treevault_schemas.paths import select
from treevault_schemas.refs import Ref
from treevault_schemas.store import Store


def export(
    store: Store, ref: Ref, file: str | os.PathLike[str], **options: Unpack[ExportOptions]
) -> None:
    """Write the format that the suffix names. The file appears whole, or is left as it was."""
    file, path = Path(file).expanduser(), options.get("path", "")
    if is_torch(file):
        tree = _for_torch(store, ref, path)
        with _replacing(file) as out:
            write_torch(tree, out)
        return
    format = format_of(file)
    with Reader(store, ref) as reader:
        buffers = _buffers(reader, format, path)
        size = None if format.name == "json" else Content(select(reader.content.tree, path)).nbytes
        with _replacing(file) as out, progress(f"export {file.name}", size) as advance:
            for buffer in buffers:
                advance(out.write(buffer))


def _buffers(reader: Reader, format: Format, path: str) -> Iterator[Buffer]:
    """Stream the file. An imported safetensors file gets its metadata back."""
    root, kept = reader.content.tree, reader.checkpoint.meta.get(safetensors.METADATA)
    if (
        format.name == "safetensors"
        and not path
        and isinstance(kept, Mapping)
        and all(type(key) is str and type(value) is str for key, value in kept.items())
        and type(root) is Node
        and root.type == DICT
        and safetensors.METADATA not in (root.keys or ())
    ):
        view = View(reader, "", None)
        view.tree = safetensors.with_metadata(root, dict(kept))
        return safetensors.write(view, False)
    return format.write(reader, path)


def _for_torch(store: Store, ref: Ref, path: str) -> Any:
    require("torch", "torch", "writing a torch file")
    try:
        tree = load(store, ref, path, None, None, Options(framework="torch", device="cpu"))
    except UnknownType as error:
        raise UnknownType(
            f"{error}\n  A torch file holds classes; export a path without them, or another format",
            path=error.path,
        ) from None
    return _fill_zeros(tree)


def _fill_zeros(tree: Any) -> Any:
    """Replace each Zero. Dicts change in place, so that a state dict keeps its `_metadata`."""
    if type(tree) in (list, tuple):
        return type(tree)(map(_fill_zeros, tree))
    if not isinstance(tree, dict):
        return instantiate_zeros(tree, framework="torch")
    for key, child in tree.items():
        tree[key] = _fill_zeros(child)
    return tree


@contextmanager
def _replacing(file: Path) -> Iterator[BinaryIO]:
    # A link is replaced, not followed: Hugging Face's cache shares its files through links.
    partial = file.with_name(f".treevault-{uuid.uuid4().hex}.partial")
    with file_errors("write", file):
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as out:
                if file.is_file():
                    partial.chmod(file.stat().st_mode & 0o777)
                yield out
                out.flush()
                os.fsync(out.fileno())
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)
        if os.name == "posix":
            folder = os.open(file.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
