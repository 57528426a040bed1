"""What `torch.save` would write, with large tensors streamed from the vault into the file.

The tree is loaded with an empty probe tensor in the place of each large one. The pickler then gives
each probe the shape of its array, and a storage that is only a name in the zip.
"""

import copy
import io
import pickle
import struct
import warnings
import zipfile
from collections.abc import Iterable
from dataclasses import replace
from typing import IO, Any, NamedTuple

import torch

from treevault.adapters.torch import memory
from treevault.exchange.pickles import deepspeed
from treevault.loading.load import load_from
from treevault.loading.options import Options
from treevault.transfer.reader import Reader
from treevault.tree import instantiate_zeros
from treevault_schemas.chunks.chunk import SMALL_LEAF, Buffer
from treevault_schemas.errors import UnknownType, Unsupported
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.dtypes import NUMERIC
from treevault_schemas.tree.nodes import Node, Tree
from treevault_schemas.tree.types import BUILT_IN

_PROBE = (0, 0x7EE5)
"""The shape of a probe is this, and then the number of its array."""
_ALIGNMENT = 64
_HEADER_BYTES = 30 + 20 + 4
"""A member's local header, its zip64 sizes, and the head of its padding."""


class _Streamed(NamedTuple):
    """The storage of a probe: the empty one that gives its type, and the array with its bytes."""

    empty: Any
    array: Array


def write_torch(reader: Reader, tree: Tree, file: IO[bytes], *, as_tensors: bool) -> None:
    """Write a subtree of a checkpoint. `as_tensors` turns NumPy and JAX arrays into tensors."""
    probes: dict[Array, Array] = {}

    def probed(item: Tree) -> Tree:
        if type(item) is Node and item.type in BUILT_IN:
            return replace(item, children=list(map(probed, item.children)))
        if type(item) is not Array or item.form.nbytes < SMALL_LEAF:
            return item
        form = item.form
        is_tensor = form.framework == "torch" or (as_tensors and form.framework != "bytes")
        is_plain = (form.order, form.attributes, form.memory) == (None, None, None)
        if not (is_tensor and is_plain and form.dtype in NUMERIC):
            return item
        return probes.setdefault(item, Array(form._replace(shape=(*_PROBE, len(probes))), ()))

    small = copy.copy(reader)
    small.content = replace(reader.content, tree=probed(tree))
    options = Options(framework="torch" if as_tensors else None, device="cpu")
    try:
        loaded = _fill_zeros(load_from(small, "", None, False, options))
    except UnknownType as error:
        raise UnknownType(
            f"{error}\n  A torch file holds classes; export a path without them, or another format",
            path=error.path,
        ) from None
    pickler = _Pickler(data := io.BytesIO(), reader, list(probes))
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns of its own TypedStorage.
            pickler.dump(loaded)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise Unsupported(f"torch.save cannot hold the tree: {error}") from None
    members: dict[str, Iterable[Buffer]] = {
        "data.pkl": [data.getbuffer()],
        "byteorder": [b"little"],
        "version": [b"3\n"],
    }
    with zipfile.ZipFile(file, "w") as archive:
        for name, buffers in (members | pickler.storages).items():
            info = zipfile.ZipInfo(f"archive/{name}")
            padding = -(file.tell() + _HEADER_BYTES + len(info.filename)) % _ALIGNMENT
            info.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            with archive.open(info, "w", force_zip64=True) as member:
                member.writelines(buffers)


class _Pickler(pickle._Pickler):
    """The pickler in Python, since the one in C cannot name a class without importing it."""

    write: Any

    def __init__(self, file: IO[bytes], reader: Reader, streamed: list[Array]) -> None:
        super().__init__(file, protocol=2)
        self._reader, self._streamed = reader, streamed
        self._keys: dict[Any, str] = {}
        self.storages: dict[str, Iterable[Buffer]] = {}

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        name = obj.get(deepspeed.CLASS) if type(obj) is dict else None
        if type(name) is not str or name not in deepspeed.CLASSES:
            super().save(obj, save_persistent_id)  # type: ignore[misc]
            return
        module, _, cls = name.rpartition(".")
        self.write(pickle.GLOBAL + f"{module}\n{cls}\n".encode())
        if deepspeed.VALUE in obj:
            self.save((obj[deepspeed.VALUE],))
            self.write(pickle.REDUCE)
        else:
            self.write(pickle.EMPTY_TUPLE + pickle.NEWOBJ)
            self.save({key: value for key, value in obj.items() if key != deepspeed.CLASS})
            self.write(pickle.BUILD)

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is not torch.Tensor or obj.ndim != 3 or obj.shape[:2] != _PROBE:
            return NotImplemented
        array = self._streamed[obj.shape[2]]
        rebuild, (empty, _, _, _, *flags) = obj.__reduce_ex__(2)  # type: ignore[no-untyped-call]
        strides = torch.empty(array.form.shape, device="meta").stride()
        return rebuild, (_Streamed(empty, array), 0, array.form.shape, strides, *flags)

    def persistent_id(self, obj: Any) -> Any:
        storage, array = obj if type(obj) is _Streamed else (obj, None)
        if not isinstance(storage, torch.TypedStorage | torch.UntypedStorage):
            return None
        typed: Any = storage
        untyped = typed.untyped()
        key = self._keys.setdefault(array or untyped.data_ptr() or object(), str(len(self._keys)))
        buffers: Iterable[Buffer]
        if array:
            size, buffers = array.form.nbytes, self._reader.stream(array)
        else:
            size = untyped.nbytes()
            buffers = memory.source(torch.empty(0, dtype=torch.uint8).set_(untyped)).buffers
        self.storages[f"data/{key}"] = buffers
        if storage is untyped:
            return "storage", torch.UntypedStorage, key, "cpu", size
        kind = getattr(torch, typed.pickle_storage_type())
        return "storage", kind, key, "cpu", size // typed.element_size()


def _fill_zeros(tree: Any) -> Any:
    """Replace each Zero. Dicts change in place, so that a state dict keeps its `_metadata`."""
    if type(tree) in (list, tuple):
        return type(tree)(map(_fill_zeros, tree))
    if not isinstance(tree, dict):
        return instantiate_zeros(tree, framework="torch")
    for key, child in tree.items():
        tree[key] = _fill_zeros(child)
    return tree
