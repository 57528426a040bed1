"""A tree as the folder that `dcp.save` would write, and `dcp.load` reads on any number of ranks."""

import io
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from treevault.analysis.batches import cut
from treevault.exchange.pickles.dcp_reader import DATA_SUFFIX, METADATA
from treevault.exchange.pickles.torch_writer import write_torch
from treevault.exchange.staging import durable_file
from treevault.transfer.boxes import Selection, shape_of, whole
from treevault.transfer.reader import Reader
from treevault_schemas.errors import Unsupported
from treevault_schemas.limits import MiB
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.dtypes import numpy_dtype
from treevault_schemas.tree.nodes import LIST, Node, Tree, descendants, form_of
from treevault_schemas.tree.types import Types, describe

_SHARD_BYTES = 32 * MiB
"""`dcp.load` reads a whole shard for any part of it, so small shards also spare the ranks."""

_Path = tuple[str | int, ...]


def write_dcp(reader: Reader, tree: Tree, folder: Path) -> None:
    write_metadata(folder, [write_items(reader, tree, folder)])


def write_items(
    reader: Reader, tree: Tree, folder: Path, rank: int = 0, size: int = 1
) -> dcp.Metadata:
    """Write the share of the items that falls to one of `size` ranks, and describe that share."""
    if not _is_mapping(tree, reader.content.types):
        raise Unsupported("a DCP checkpoint is a dict; give the path= of one")
    # In a torch job's state, DCP pickles a NumPy array like any other value.
    has_torch = any(
        form.framework == "torch" for form in filter(None, map(form_of, descendants(tree)))
    )
    frameworks = ("torch", "jax") if has_torch else ("torch", "jax", "numpy")
    paths: dict[str, _Path] = {}
    described: dict[str, Any] = {}
    places: dict[dcp.MetadataIndex, _StorageInfo] = {}
    with durable_file(folder / (file := f"__{rank}_0{DATA_SUFFIX}")) as out:

        def append(index: dcp.MetadataIndex, data: io.BytesIO) -> None:
            places[index] = _StorageInfo(file, out.tell(), out.write(data.getbuffer()))

        for path, item in _flattened(tree, (), reader.content.types, frameworks):
            name = ".".join(map(str, path))
            if paths.setdefault(name, path) is not path:
                raise Unsupported(f"DCP would call two places in the tree {name!r}")
            if (len(paths) - 1) % size != rank:
                continue
            if not (form := form_of(item)) or form.framework not in frameworks:
                write_torch(reader, item, data := io.BytesIO(), as_tensors=False)
                append(dcp.MetadataIndex(name), data)
                described[name] = dcp.BytesStorageMetadata()
                continue
            if not isinstance(dtype := getattr(torch, form.dtype, None), torch.dtype):
                raise Unsupported(f"{name} is {form}, a dtype that torch lacks")
            limit = _SHARD_BYTES // numpy_dtype(form.dtype).itemsize
            chunks: list[dcp.ChunkStorageMetadata] = []
            boxes = [part.selection or () for part in cut(0, whole(form.shape), limit)]
            for box in boxes or [whole(form.shape)]:
                start = torch.Size(axis.start for axis in box)
                torch.save(_tensor(reader, item, box, dtype), data := io.BytesIO())
                append(dcp.MetadataIndex(name, start, len(chunks)), data)
                chunks.append(dcp.ChunkStorageMetadata(start, torch.Size(shape_of(box))))
            properties = dcp.TensorProperties(dtype)
            described[name] = dcp.TensorStorageMetadata(properties, torch.Size(form.shape), chunks)
    return dcp.Metadata(described, paths, places)


def write_metadata(folder: Path, shares: Sequence[dcp.Metadata]) -> None:
    """Finish the folder, given what `write_items` returned on each rank."""
    paths = shares[0].planner_data
    items = {name: item for share in shares for name, item in share.state_dict_metadata.items()}
    places = {index: place for share in shares for index, place in share.storage_data.items()}
    metadata = dcp.Metadata({name: items[name] for name in paths}, paths, places, dcp.StorageMeta())
    metadata.version = "1.0.0"
    with durable_file(folder / METADATA) as out:
        pickle.dump(metadata, out)


def _tensor(reader: Reader, item: Tree, box: Selection, dtype: torch.dtype) -> torch.Tensor:
    if type(item) is not Array or not item.form.nbytes:
        return torch.zeros(shape_of(box), dtype=dtype)
    raw = torch.from_numpy(reader.array(item, box).reshape(-1).view("uint8"))
    return raw.view(dtype).reshape(shape_of(box))


def _is_mapping(tree: Tree, types: Types) -> bool:
    return type(tree) is Node and describe(tree.type, types).kind == "mapping"


def _flattened(
    tree: Tree, path: _Path, types: Types, frameworks: tuple[str, ...]
) -> Iterator[tuple[_Path, Tree]]:
    """Flatten as DCP does: every mapping, and each list that holds a tensor or a mapping."""

    def is_opened(item: Tree) -> bool:
        if type(item) is Node and item.type == LIST:
            forms = filter(None, map(form_of, item.children))
            return any(f.framework in frameworks for f in forms) or any(
                map(is_opened, item.children)
            )
        return _is_mapping(item, types)

    if not is_opened(tree):
        yield path, tree
        return
    for index, child in enumerate(tree.children):
        key = index if tree.keys is None else str(tree.keys[index])
        yield from _flattened(child, (*path, key), types, frameworks)
