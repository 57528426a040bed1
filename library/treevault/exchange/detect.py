"""Telling what one file or one checkpoint's folder is, and reading it."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treevault.exchange.foreign_errors import naming
from treevault.exchange.imported import Imported, is_litter
from treevault.exchange.jax_tools.flax_msgpack import flax_step, has_structure, read_flax
from treevault.exchange.jax_tools.orbax_reader import is_orbax, read_orbax
from treevault.exchange.models.file_names import is_index, lone_shard, shard_count
from treevault.exchange.models.read_folder import read_folder
from treevault.exchange.models.weight_files import read_weights
from treevault.exchange.pickles import dcp_reader
from treevault.exchange.pickles.dcp_reader import is_dcp, read_dcp
from treevault.exchange.pickles.torch_file import read_torch, store_torch
from treevault.exchange.signatures import check_downloaded, is_torch_file
from treevault.exchange.suffixes import format_of, is_torch, step_in_name
from treevault.formats import npz
from treevault.formats.safetensors import METADATA
from treevault.formats.unpack import ExtType
from treevault.objects.state_dicts import saved_items
from treevault.transfer.files import files_under
from treevault.transfer.writer import Writer
from treevault_schemas.errors import InvalidInput
from treevault_schemas.manifest.content import Content
from treevault_schemas.tree.nodes import DICT, Node

LIGHTNING_REST = "meta.pt"
"""The file in which Lightning keeps all of a sharded checkpoint that is not in DCP's files."""


def read_source(source: Path, writer: Writer) -> Imported:
    if source.is_dir() and is_dcp(source):
        return _read_dcp_folder(source, writer)
    if source.is_dir():
        return (read_orbax if is_orbax(source) else read_folder)(source, writer)
    check_downloaded(source)
    if shard_count(source.name) > 1:
        raise lone_shard(source.name)
    if (step := flax_step(source)) is not None:
        return Imported(read_flax(source, writer), step=step)
    if (
        is_index(source.name)
        or is_torch(source.name)
        or is_torch_file(source)
        or (format := format_of(source)).name == "safetensors"
    ):
        content, metadata = read_weights(source, writer)
        # The metadata stays out of the tree, and so out of `load_state_dict`'s way.
        if saved_items(content.tree).keys() == {"pytorch-lightning_version", "treevault"}:
            raise InvalidInput(f"{source} only points to a checkpoint that is in a vault already")
        meta = {METADATA: metadata} if metadata else {}
        return Imported(content, step=lightning_step(saved_items(content.tree)), meta=meta)
    if format.name == "msgpack" and has_structure(source):
        return Imported(read_flax(source, writer))
    scratch = Path(tempfile.gettempdir())
    with naming(source), source.open("rb", buffering=0) as stream:
        if format.name == "npz":
            return Imported(npz.read_file(stream.fileno(), writer, {}, scratch))
        try:
            return Imported(format.read(stream, writer, {}, scratch))
        except ExtType:
            pass
    return Imported(read_flax(source, writer))


def lightning_step(checkpoint: Any) -> int | None:
    """Give the step of a Lightning checkpoint's dict, or None for anything else."""
    is_lightning = isinstance(checkpoint, Mapping) and "pytorch-lightning_version" in checkpoint
    step = checkpoint.get("global_step") if is_lightning else None
    return step if type(step) is int else None


def _read_dcp_folder(folder: Path, writer: Writer) -> Imported:
    imported = Imported(read_dcp(folder, writer), step=step_in_name(folder.resolve().name))
    for name, file in files_under(folder).items():
        if name == LIGHTNING_REST:
            rest = store_torch(writer, read_torch(file), file)
            items = saved_items(rest.tree) | saved_items(imported.content.tree)
            root = Node(DICT, list(items.values()), list(items))
            imported.content = Content(root, {**rest.types, **imported.content.types})
            imported.step = imported.step if (step := lightning_step(items)) is None else step
        elif name.startswith(".") and name != dcp_reader.METADATA:
            imported.left_out[name] = "hidden"
        elif not (name.endswith((dcp_reader.DATA_SUFFIX, dcp_reader.METADATA)) or is_litter(name)):
            imported.keep(name, file)
    return imported
