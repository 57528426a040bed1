"""A folder of torch.distributed.checkpoint, as the nested dicts that were saved to it.

Its `.metadata` is a pickle that says where each item lies in the `.distcp` files. Each item is a
small torch file: one shard of a tensor, or any other value.
"""

import io
import math
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import zstandard

from treevault.exchange.foreign_errors import read_by, require
from treevault.exchange.pickles.torch_file import unpickle
from treevault.formats.body import pieces
from treevault.saving.capture import write_tree
from treevault.transfer.sources import Source
from treevault.transfer.writer import Writer
from treevault_schemas.chunks.chunk import Buffer
from treevault_schemas.errors import InvalidInput, Unsupported
from treevault_schemas.manifest.content import Content
from treevault_schemas.manifest.files import check_file_name
from treevault_schemas.tree.arrays import Form, Sharded
from treevault_schemas.tree.dtypes import NUMERIC, RAW
from treevault_schemas.tree.nodes import DICT, LIST, Node, Tree
from treevault_schemas.tree.types import Description

METADATA, DATA_SUFFIX = ".metadata", ".distcp"

_RECORDS = {
    "torch.distributed.checkpoint.metadata": "Metadata TensorStorageMetadata BytesStorageMetadata "
    "ChunkStorageMetadata TensorProperties MetadataIndex StorageMeta _MEM_FORMAT_ENCODING",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed._shard.sharded_tensor.metadata": "TensorProperties MEM_FORMAT_ENCODING",
    "torch.serialization": "_get_layout",
    "pathlib": "PosixPath WindowsPath",
    "pathlib._local": "PosixPath WindowsPath",
}
"""All that a `.metadata` may name beside dtypes and sizes. Each is read as a plain record."""


def is_dcp(folder: Path) -> bool:
    """Whether DCP has written to the folder. It writes `.metadata` last."""
    return any(folder.glob(f"*{DATA_SUFFIX}"))


def read_dcp(folder: Path, writer: Writer, only: Callable[[str], bool] | None = None) -> Content:
    """Give the items to the writer. An item whose name `only` rejects becomes None."""
    require("torch", "torch", f"reading {folder.name}")
    if not (folder / METADATA).is_file():
        raise InvalidInput(f"{folder} has no {METADATA}: DCP has not finished writing it")
    by_name: dict[str, Tree] = {}
    types: dict[str, Description] = {}
    with read_by("DCP", folder), (folder / METADATA).open("rb") as opened:
        metadata = _Unpickler(opened).load().state
        places = {
            (index.state["fqn"], index.state.get("offset")): place.state
            for index, place in metadata["storage_data"].items()
        }
        for name, item in metadata["state_dict_metadata"].items():
            if only and not only(name):
                by_name[name] = None
            elif item.state:
                by_name[name] = _read_tensor(folder, name, item.state, places, writer)
            else:
                with _opened(folder, places[name, None]) as data:
                    content = write_tree(writer, unpickle(data, f"{name} in {folder}"), name)
                by_name[name] = content.tree
                types |= content.types
        return Content(nested(by_name, metadata.get("planner_data")), types)


def nested(by_name: Mapping[str, Tree], paths: Mapping[str, Sequence[str | int]] | None) -> Tree:
    """Undo DCP's flattening. In its paths, a string is a dict's key and an int a list's index."""
    root: dict[Any, Any] = {}
    for name, item in by_name.items():
        level, path = root, (paths or {}).get(name, (name,))
        for key in path[:-1]:
            level = level.setdefault(key, {})
        level[path[-1]] = item

    def node(level: Any) -> Tree:
        if type(level) is not dict:
            return level
        if level and all(type(key) is int for key in level):
            # DCP leaves out an empty dict, which in a list would move the items after it.
            return Node(LIST, [node(level.get(index, {})) for index in range(max(level) + 1)])
        return Node(DICT, list(map(node, level.values())), list(map(str, level)))

    return node(root)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        class Record:
            state: Any = None

            def __init__(self, *_: object) -> None:
                pass

            def __setstate__(self, state: Any) -> None:
                self.state = state

        if module == "torch" and (name == "Size" or name in NUMERIC or name in RAW):
            return tuple if name == "Size" else name
        if name in _RECORDS.get(module, "").split():
            return Record
        raise Unsupported(f"DCP's {METADATA} names {module}.{name}, which treevault does not build")


def _read_tensor(
    folder: Path, name: str, described: Any, places: Mapping[Any, Any], writer: Writer
) -> Tree:
    form = Form(described["properties"].state[0], described["size"], "torch")
    boxes = [(chunk.state["offsets"], chunk.state["sizes"]) for chunk in described["chunks"]]
    shards = [
        (
            start,
            shape,
            Source(_tensor_bytes(folder, places[name, start], form._replace(shape=shape))),
        )
        for start, shape in sorted(boxes)
        if math.prod(shape)
    ]
    if len(shards) > 1:
        return writer.sharded(form, Sharded(()), shards)
    return writer.array(form, shards[0][2] if shards else Source([]))


def _tensor_bytes(folder: Path, place: Any, form: Form) -> Iterator[Buffer]:
    """Stream a shard that is stored densely, as nearly all are, and load any other."""
    import torch

    from treevault.adapters.torch import memory

    with _opened(folder, place) as data:
        if data.read(2) != b"PK":
            raise Unsupported(
                f"{folder / place['relative_path']} is damaged, or was written with "
                "SerializationFormat.SAFETENSORS, which an import does not read"
            )
        data.seek(0)
        tensor = torch.load(data, "meta", weights_only=True)
        if (str(tensor.dtype), tuple(tensor.shape)) != (f"torch.{form.dtype}", form.shape):
            raise InvalidInput(f"{folder / place['relative_path']} does not fit its {METADATA}")
        with zipfile.ZipFile(data) as archive:
            [stored] = [info for info in archive.infolist() if "/data/" in info.filename]
            is_plain = not (tensor.is_conj() or tensor.is_neg())
            if is_plain and tensor.is_contiguous() and stored.file_size == form.nbytes:
                yield from pieces(archive.open(stored), form.nbytes)
                return
        data.seek(0)
        yield from map(bytes, memory.source(torch.load(data, "cpu", weights_only=True)).buffers)


@contextmanager
def _opened(folder: Path, place: Any) -> Iterator[IO[bytes]]:
    file = folder / check_file_name(place["relative_path"])
    if not file.is_file() or file.stat().st_size < place["offset"] + place["length"]:
        raise InvalidInput(f"{file} is missing or cut short")
    with file.open("rb", buffering=0) as whole:
        data = io.BufferedReader(_Window(whole, place["offset"], place["length"]))
        match list(place.get("transform_descriptors") or ()):
            case []:
                yield data
            case ["stream.zstd/1"]:
                yield io.BytesIO(zstandard.ZstdDecompressor().stream_reader(data).read())
            case others:
                raise Unsupported(f"{file} was written with the extensions {others}")


class _Window(io.RawIOBase):
    """A range of a file, as a file of its own."""

    def __init__(self, file: io.FileIO, start: int, size: int) -> None:
        self._file, self._start, self._end = file, start, start + size
        file.seek(start)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = (self._start, self._file.tell(), self._end)[whence]
        return self._file.seek(max(self._start, origin + offset)) - self._start

    def readinto(self, buffer: Any) -> int:
        left = max(0, self._end - self._file.tell())
        return self._file.readinto(memoryview(buffer).cast("B")[:left]) or 0
