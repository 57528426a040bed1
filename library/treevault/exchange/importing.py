"""A file or a folder as a new checkpoint."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from treevault.exchange import huggingface
from treevault.exchange.errors import file_errors
from treevault.exchange.flax import read_flax
from treevault.exchange.orbax import is_orbax, read_orbax
from treevault.exchange.suffixes import format_of, is_torch
from treevault.exchange.torch import read_torch
from treevault.formats import Format, npz
from treevault.formats.safetensors import METADATA
from treevault.formats.unpack import ExtType
from treevault.objects.flatten import flatten
from treevault.saving.capture import capture_all, content_of, write_array
from treevault.saving.labels import Labels, commit_for
from treevault.transfer.progress import progress
from treevault.transfer.writer import Writer
from treevault_schemas.checkpoints import Checkpoint
from treevault_schemas.content import Content
from treevault_schemas.limits import DEFAULT_LIMITS
from treevault_schemas.store import Store

_LIMITS = replace(DEFAULT_LIMITS, json_bytes=DEFAULT_LIMITS.checkpoint_bytes)
"""The limit on JSON protects a server's memory; here it would only refuse our own exports."""


def import_file(
    store: Store, file: str | os.PathLike[str], run: str, compress: bool, **labels: Unpack[Labels]
) -> Checkpoint:
    """Save what a file or folder holds. Its suffix, or the files in it, tell what it is."""
    commit, file = commit_for(run, **labels), Path(file).expanduser()

    def save_tree(tree: Any) -> Checkpoint:
        with Writer(store, compress=compress) as writer:
            return writer.commit(commit, _write_tree(writer, tree))

    with file_errors("read", file):
        file.stat()
        if is_orbax(file):
            return save_tree(read_orbax(file))
        file = huggingface.weights_in(file) if file.is_dir() else file
        shards = huggingface.read_index(file)
        files = list(shards) or [file]
        if is_torch(files[0]):
            tree = huggingface.read_shards(shards, read_torch) if shards else read_torch(file)
            return save_tree(tree)
        format = format_of(files[0])
        try:
            with _writer(store, compress, files) as writer:
                if format.name != "safetensors":
                    return writer.commit(commit, _read(file, format, writer))
                content, metadata = huggingface.read_safetensors(file, shards, writer)
                if metadata:  # Kept beside the tree, out of `load_state_dict`'s way.
                    commit = replace(commit, meta={METADATA: metadata, **commit.meta})
                return writer.commit(commit, content)
        except ExtType:
            return save_tree(read_flax(file))


def _write_tree(writer: Writer, tree: Any) -> Content:
    flat = flatten(tree)
    captured = capture_all(flat)
    flat.refuse_faults()
    return content_of(flat, {live: write_array(writer, live, captured[live]) for live in captured})


def _read(file: Path, format: Format, writer: Writer) -> Content:
    scratch = Path(tempfile.gettempdir())
    with file.open("rb", buffering=0) as stream:
        if format.name == "npz":
            return npz.read_file(stream.fileno(), writer, {}, scratch)
        return format.read(stream, writer, {}, scratch)


@contextmanager
def _writer(store: Store, compress: bool, files: list[Path]) -> Iterator[Writer]:
    with (
        progress(f"import {files[0].name}", sum(file.stat().st_size for file in files)) as advance,
        Writer(store, compress=compress, limits=_LIMITS, progress=advance) as writer,
    ):
        yield writer
