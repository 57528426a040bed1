"""flax's msgpack files, read and written one array at a time, without flax.

flax keeps only nested dicts. So that an export still imports as the very same tree, its root map
begins with an extra pair: the root's first key, and the tree's structure. A reader that builds a
dict, as flax does, replaces that value with the real one that follows.
"""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgpack

from treevault.adapters.stored_nnx import is_variable
from treevault.exchange.foreign_errors import read_by
from treevault.exchange.jax_tools.static_fields import PRNG_KEY, without_static
from treevault.exchange.signatures import check_downloaded, first_bytes
from treevault.formats.decode import decode_document
from treevault.formats.entries import encode_structure, list_entries
from treevault.formats.parsed import read_form
from treevault.formats.view import View, gather
from treevault.transfer.sources import Source
from treevault.transfer.writer import Writer
from treevault_schemas.chunks.chunk import CHUNK_SIZE, Buffer
from treevault_schemas.errors import InvalidInput, Unsupported
from treevault_schemas.limits import GiB
from treevault_schemas.manifest.content import Content
from treevault_schemas.tree.arrays import Array, Form
from treevault_schemas.tree.dtypes import NUMERIC
from treevault_schemas.tree.nodes import DICT, LIST, Node, Tree, descendants, form_of
from treevault_schemas.tree.paths import walk

_STEP_FILE = re.compile(r"checkpoint_(\d{1,18})")
_MAP_MARKS = {*range(0x81, 0x90), 0xDE, 0xDF}
_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3
"""flax's ext types."""
_CHUNKED, _PART_BYTES = "__msgpack_chunked_array__", GiB
"""flax cuts a larger array into parts of this size, in a dict with this key."""
_STRUCTURE = b"treevault structure "
_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_Part = bytes | Array | Iterator[Buffer]
"""Bytes of a file, an array that stands for its bytes, or a range of an array that is unread."""


def flax_step(file: Path) -> int | None:
    """Find the step of a file that `flax.training.checkpoints` wrote without Orbax."""
    named = _STEP_FILE.fullmatch(file.name)
    is_map = named and file.is_file() and _MAP_MARKS.intersection(first_bytes(file)[:1])
    return int(named[1]) if named and is_map else None


def flax_steps(folder: Path) -> dict[int, Path]:
    return {step: file for file in folder.iterdir() if (step := flax_step(file)) is not None}


def has_structure(file: Path) -> bool:
    """Whether the file is one that `write_flax` wrote with the tree's structure."""
    with file.open("rb") as opened, suppress(ValueError, msgpack.OutOfData):
        unpacker = msgpack.Unpacker(opened)
        unpacker.read_map_header(), unpacker.skip()
        head = unpacker.read_bytes(5 + len(_STRUCTURE))
        return head[:1] in b"\xc4\xc5\xc6" and _STRUCTURE in head
    return False


def read_flax(file: Path, writer: Writer) -> Content:
    """Read nested dicts of NumPy arrays, or the tree that the file's structure describes."""
    check_downloaded(file)
    structures: list[bytes] = []

    def leaf(code: int, data: bytes) -> Tree:
        if code == _COMPLEX:
            return complex(*msgpack.unpackb(data))
        shape, dtype, raw = msgpack.unpackb(data)
        form = read_form({"dtype": dtype, "shape": shape, "scalar": code == _SCALAR})
        return writer.array(form, Source([raw]))

    def mapping(pairs: list[tuple[Any, Tree]]) -> Tree:
        items = dict(pairs)
        if len(items) < len(pairs) and pairs[0][1].startswith(_STRUCTURE):
            structures.append(pairs[0][1].removeprefix(_STRUCTURE))
        if _CHUNKED not in items:
            return Node(DICT, list(items.values()), list(items))
        writer.flush()
        parts = items["chunks"].children
        form = Form(parts[0].form.dtype, tuple(items["shape"].children))
        sizes = [part.form.nbytes for part in parts]
        # The parts' chunks can be the whole array's only if the parts end where chunks do.
        if sum(sizes) != form.nbytes or any(size % CHUNK_SIZE for size in sizes[:-1]):
            raise InvalidInput(f"{file} has a {form} in parts of other sizes than flax's")
        return Array(form, tuple(chunk for part in parts for chunk in part.chunks()))

    with read_by("flax", file), file.open("rb") as opened:
        unpacker = msgpack.Unpacker(
            opened,
            ext_hook=leaf,
            object_pairs_hook=mapping,
            list_hook=lambda items: Node(LIST, items),
            strict_map_key=False,
            max_buffer_size=2 * _PART_BYTES + 2**20,
        )
        tree = unpacker.unpack()
        if unpacker.tell() != file.stat().st_size:
            raise InvalidInput(f"{file} has bytes after the end of its msgpack")
        return _restored(tree, json.loads(structures[0]), writer) if structures else Content(tree)


def _restored(tree: Tree, structure: Any, writer: Writer) -> Content:
    """Put the file's arrays, which are in the order of the entries, into the structure."""
    writer.flush()
    arrays, found = {}, [item for item in descendants(tree) if type(item) is Array]
    for (name, listed), array in zip(structure["entries"].items(), found, strict=True):
        if not listed.pop("zero", False) and listed.pop("copy_of", None) is None:
            arrays[name] = Array(read_form(listed), array.data)
            if arrays[name].form[:2] != array.form[:2]:
                raise InvalidInput(
                    f"{name} is {array.form}, which does not fit the file's structure"
                )
    return decode_document(structure["tree"], writer, {}, arrays)


def write_flax(view: View) -> Iterator[Buffer]:
    """Give the bytes that `flax.serialization.to_bytes` would give for the tree in view."""
    state = without_static(view.tree, view.types)
    if faults := [
        (path, f"it is {form_of(item) or item!s:.60}")
        for path, item in walk(state, view.path)
        if not _fits(item)
    ]:
        raise Unsupported.at_each('pass format="msgpack": flax cannot hold the tree', faults)
    entries = list_entries(view, lambda name: name, lambda name: (name,))
    # Static arrays and nnx's bookkeeping are not in the file, so its structure cannot name them.
    is_whole = len(entries) == sum(form_of(item) is not None for item in descendants(state))
    structure = _STRUCTURE + encode_structure(view, entries) if is_whole else None
    return gather(_with_contents(view, list(_packed(view, state, structure))))


def _with_contents(view: View, parts: list[_Part]) -> Iterator[Buffer]:
    """Put each array's bytes in its place. Small arrays are read many at a time."""
    contents = view.contents(part for part in parts if isinstance(part, Array))
    for part in parts:
        if isinstance(part, Array):
            yield from next(contents)
        else:
            yield from [part] if isinstance(part, bytes) else part


def _fits(item: Tree) -> bool:
    if form := form_of(item):
        return form.dtype in NUMERIC
    if type(item) is Node:
        return len(set(map(str, item.keys or ()))) == len(item.keys or ())
    return type(item) in _PLAIN and (type(item) is not int or -(2**63) <= item < 2**64)


def _packed(view: View, tree: Tree, structure: bytes | None = None) -> Iterator[_Part]:
    if form := form_of(tree):
        yield from _packed_array(view, tree if type(tree) is Array else view.zeros(form, view.path))
    elif type(tree) is complex:
        yield msgpack.packb(msgpack.ExtType(_COMPLEX, msgpack.packb((tree.real, tree.imag))))
    elif type(tree) is not Node:
        yield msgpack.packb(tree)
    elif tree.type == PRNG_KEY or (is_variable(tree) and "nnx" in tree.type):
        yield from _packed(view, tree.children[0])  # As `nnx.to_pure_dict` has a variable.
    else:
        keys = [msgpack.packb(str(key)) for key in tree.keys or range(len(tree.children))]
        extra = [keys[0] + msgpack.packb(structure)] if keys and structure else []
        yield msgpack.Packer().pack_map_header(len(keys) + len(extra))
        yield from extra
        for key, child in zip(keys, tree.children, strict=True):
            yield key
            yield from _packed(view, child)


def _packed_array(view: View, array: Array) -> Iterator[_Part]:
    form, size = array.form, array.form.nbytes

    def ext(shape: tuple[int, ...], start: int, stop: int) -> Iterator[_Part]:
        head = b"\x93" + msgpack.packb(shape) + msgpack.packb(form.dtype)
        head += b"\xc6" + (stop - start).to_bytes(4)
        code = _SCALAR if form.scalar else _ARRAY
        yield b"\xc9" + (len(head) + stop - start).to_bytes(4) + bytes([code]) + head
        yield array if stop - start == size else view.between(array, start, stop)

    if size <= _PART_BYTES:
        yield from ext(form.shape, 0, size)
        return
    width, starts = size // math.prod(form.shape), range(0, size, _PART_BYTES)
    head = {_CHUNKED: True, "shape": {str(n): length for n, length in enumerate(form.shape)}}
    yield msgpack.packb(head | {"chunks": None})[:-1] + msgpack.Packer().pack_map_header(
        len(starts)
    )
    for number, start in enumerate(starts):
        stop = min(size, start + _PART_BYTES)
        yield msgpack.packb(str(number))
        yield from ext(((stop - start) // width,), start, stop)
