"""Telling what one file or one checkpoint's folder is, and reading it."""

import tempfile
from pathlib import Path

from treevault.exchange.flax_msgpack import flax_step, read_flax
from treevault.exchange.foreign_errors import naming
from treevault.exchange.imported import Imported
from treevault.exchange.models.file_names import is_index, lone_shard, shard_count
from treevault.exchange.models.read_folder import read_folder
from treevault.exchange.models.weight_files import read_weights
from treevault.exchange.orbax import is_orbax, read_orbax
from treevault.exchange.signatures import check_downloaded, is_torch_file
from treevault.exchange.suffixes import format_of, is_torch
from treevault.formats import npz
from treevault.formats.safetensors import METADATA
from treevault.formats.unpack import ExtType
from treevault.saving.capture import write_tree
from treevault.transfer.writer import Writer


def read_source(source: Path, writer: Writer) -> Imported:
    if source.is_dir():
        return (read_orbax if is_orbax(source) else read_folder)(source, writer)
    check_downloaded(source)
    if shard_count(source.name) > 1:
        raise lone_shard(source.name)
    if (step := flax_step(source)) is not None:
        return Imported(write_tree(writer, read_flax(source)), step=step)
    if (
        is_index(source.name)
        or is_torch(source.name)
        or is_torch_file(source)
        or (format := format_of(source)).name == "safetensors"
    ):
        content, metadata = read_weights(source, writer)
        # The metadata stays out of the tree, and so out of `load_state_dict`'s way.
        return Imported(content, meta={METADATA: metadata} if metadata else {})
    scratch = Path(tempfile.gettempdir())
    with naming(source), source.open("rb", buffering=0) as stream:
        if format.name == "npz":
            return Imported(npz.read_file(stream.fileno(), writer, {}, scratch))
        try:
            return Imported(format.read(stream, writer, {}, scratch))
        except ExtType:
            pass
    return Imported(write_tree(writer, read_flax(source)))
