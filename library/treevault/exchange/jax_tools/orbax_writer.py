"""A tree as the folder that Orbax's `StandardCheckpointer` restores, written without Orbax.

Each array is an uncompressed zarr folder. No sharding is recorded, so Orbax restores NumPy arrays
unless it is given a target, and any target's shardings will do.
"""

import json
import math
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from treevault.exchange.jax_tools.static_fields import PRNG_KEY, without_static
from treevault.exchange.staging import durable_file
from treevault.transfer.boxes import view
from treevault.transfer.plan import Target
from treevault.transfer.reader import Reader
from treevault.transfer.sources import bytes_of
from treevault_schemas.errors import Unsupported
from treevault_schemas.limits import MiB
from treevault_schemas.manifest.files import check_file_name
from treevault_schemas.tree.arrays import Array, Form, Shape
from treevault_schemas.tree.dtypes import NUMERIC, dtype_name, numpy_dtype
from treevault_schemas.tree.nodes import DICT, LIST, TUPLE, Node, Tree, form_of

_CHUNK_BYTES = 32 * MiB
_HANDLER = "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"
_INDEX, _KEY = 1, 2
"""Orbax's codes for an entry of a sequence, and of any other node."""
_EMPTY = {DICT: "Dict", LIST: "List", TUPLE: "Tuple"}

_Keys = tuple[tuple[str, int], ...]


def write_orbax(reader: Reader, tree: Tree, folder: Path) -> None:
    tree = without_static(tree, reader.content.types)
    if type(tree) is not Node or not tree.children or tree.type == PRNG_KEY:
        raise Unsupported("an Orbax checkpoint is a container of arrays; give the path= of one")
    listed: dict[str, Any] = {}
    strings, arrays, names = {}, [], set()
    for keys, item in _leaves(tree, ()):
        name, kind = ".".join(key for key, _ in keys), "np.ndarray"
        if name in names:
            raise Unsupported(f"Orbax would call two places in the tree {name!r}")
        names.add(name)
        if type(item) is str:
            kind, strings[name] = "string", item
        elif item is None or (type(item) is Node and not item.children and not form_of(item)):
            kind = _EMPTY.get(item.type, "None") if item else "None"
        else:
            extra = None
            if type(item) is Node and item.type == PRNG_KEY:
                extra = {"random_key_impl": json.loads(item.context)["impl"]}
                item = item.children[0]
            form = form_of(item) or _number_form(name, item)
            kind = "scalar" if form.scalar else kind
            chunk = _write_zarr(reader, item, form, folder / check_file_name(name))
            shapes = {"write_shape": form.shape, "chunk_shape": chunk}
            arrays.append({"array_metadata": {"param_name": name, **shapes, "ext_metadata": extra}})
        listed[str(tuple(key for key, _ in keys))] = {
            "key_metadata": [{"key": key, "key_type": code} for key, code in keys],
            "value_metadata": {"value_type": kind, "skip_deserialize": kind[0].isupper()},
        }
    times = dict.fromkeys(["init_timestamp_nsecs", "commit_timestamp_nsecs"], time.time_ns())
    for name, data in {
        "_METADATA": {"tree_metadata": listed, "use_ocdbt": False, "use_zarr3": False},
        "_CHECKPOINT_METADATA": {"item_handlers": _HANDLER, **times},
        "_strings.json": strings,
        "array_metadatas/process_0": {"array_metadatas": arrays},
        "commit_success.txt": "exported by treevault",
    }.items():
        with durable_file(folder / name) as out:
            out.write(json.dumps(data).encode())


def _leaves(tree: Tree, keys: _Keys) -> Iterator[tuple[_Keys, Tree]]:
    if type(tree) is not Node or not tree.children or tree.type == PRNG_KEY:
        yield keys, tree
        return
    for index, child in enumerate(tree.children):
        key = (str(index), _INDEX) if tree.keys is None else (str(tree.keys[index]), _KEY)
        yield from _leaves(child, (*keys, key))


def _number_form(name: str, value: Tree) -> Form:
    if type(value) not in (bool, int, float, complex) or np.asarray(value).dtype.hasobject:
        raise Unsupported(f"{name} is {value!r:.80}, which Orbax cannot hold; export another path=")
    return Form(dtype_name(np.asarray(value).dtype), (), scalar=True)


def _write_zarr(reader: Reader, item: Tree, form: Form, folder: Path) -> Shape:
    """Write an array, a Zero or a number, and return the shape of its chunks."""
    if form.dtype not in NUMERIC or not form.nbytes:
        raise Unsupported(f"{folder.name} is {form}, which Orbax cannot hold; export another path=")
    dtype, chunk = numpy_dtype(form.dtype), list(form.shape)
    for axis, size in enumerate(form.shape):
        chunk[axis] = math.ceil(size / math.ceil(math.prod(chunk) * dtype.itemsize / _CHUNK_BYTES))
    for cell in product(*(range(0, n, step) for n, step in zip(form.shape, chunk, strict=True))):
        # zarr pads the chunks at the far edges to the full shape.
        values = np.zeros(chunk, dtype) if form_of(item) else np.array(item)
        if type(item) is Array:
            box = tuple(
                range(n)[a : a + c] for n, a, c in zip(form.shape, cell, chunk, strict=True)
            )
            reader.fill([Target(item, view(values, (slice(len(axis)) for axis in box)), box)])
        name = ".".join(str(start // size) for start, size in zip(cell, chunk, strict=True))
        with durable_file(folder / (name or "0")) as out:
            out.write(bytes_of(values))
    described = {"zarr_format": 2, "shape": form.shape, "chunks": chunk, "order": "C"}
    described |= dict.fromkeys(["compressor", "fill_value", "filters"])
    with durable_file(folder / ".zarray") as out:
        code = dtype.str if dtype.type.__module__ == "numpy" else form.dtype
        out.write(json.dumps(described | {"dtype": code}).encode())
    return tuple(chunk)
