"""safetensors, streamed both ways: a length, a JSON header, and then each tensor's bytes."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple

from treevault.formats.body import check_end, join_text, pieces, take
from treevault.formats.entries import (
    MAX_INDEX_BYTES,
    Assembly,
    NamedArray,
    at_name,
    check_index,
    encode_structure,
    is_bare,
    list_entries,
)
from treevault.formats.json import pack
from treevault.formats.parsed import check_plain, parse_within, read_form, too_many
from treevault.formats.view import View
from treevault.formats.virtual_file import VirtualFile
from treevault.transfer.reader import Reader
from treevault.transfer.sources import Source
from treevault.transfer.writer import Writer
from treevault_schemas.errors import InvalidInput, TooLarge, Unsupported
from treevault_schemas.limits import DEFAULT_LIMITS, Limits
from treevault_schemas.manifest.content import Content
from treevault_schemas.tree.arrays import Form, decode_shape
from treevault_schemas.tree.dtypes import numpy_dtype
from treevault_schemas.tree.nodes import DICT, Node, Tree, descendants
from treevault_schemas.tree.paths import check_key_lengths
from treevault_schemas.tree.scalars import Json, is_text
from treevault_schemas.tree.types import Types

METADATA = "__metadata__"
"""The key of a file's metadata, both in its header and in the root of a posted tree."""
STRUCTURE = "treevault"

_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",  # The header counts the halves of each byte along the last axis.
}
_CODES = {name: code for code, name in _DTYPES.items()}


class Tensor(NamedTuple):
    start: int
    end: int
    name: str
    form: Form


def read(body: io.BufferedReader, writer: Writer, known_types: Types, scratch: Path) -> Content:
    content, metadata = read_apart(body, writer, known_types, {})
    if not metadata:
        return content
    check_key_lengths(list(metadata), writer.limits)
    root = with_metadata(content.tree, metadata)
    if sum(1 for _ in descendants(root)) > writer.limits.nodes:
        raise too_many(writer.limits)
    return Content(root)


def read_apart(
    body: io.BufferedReader, writer: Writer, known_types: Types, defaults: dict[str, str]
) -> tuple[Content, dict[str, str]]:
    """Read the tree and, unless the file has a structure, its metadata on top of `defaults`."""
    header = _header(body, writer.limits)
    metadata = defaults | _checked_metadata(header.pop(METADATA, None))
    structure = metadata.pop(STRUCTURE, None)
    assembly = Assembly(writer, list(header), structure, lambda form: form)
    for start, end, name, form in _tensors(header, _framework(metadata), writer.limits):
        try:
            assembly.add(name, form, Source(pieces(body, end - start)))
        except InvalidInput as error:
            raise at_name(name, error) from None
    check_end(body)
    content = assembly.content(known_types)
    if structure is None:
        return content, metadata
    for key, _ in sorted(metadata.items() - ({"format": "pt"} | _metadata(content.tree)).items()):
        raise InvalidInput(
            f"the {METADATA} key {key!r:.200} has no place in the tree that the key "
            f"{STRUCTURE!r} describes; remove one of the two"
        )
    return content, {}


def list_tensors(head: Callable[[int], IO[bytes]], size: int) -> list[Tensor]:
    """List the tensors in a file of `size` bytes, with offsets from the start of the file.

    `head(n)` opens the file's first n bytes.
    """
    start = 8 + min(int.from_bytes(head(8).read(), "little"), MAX_INDEX_BYTES)
    header = _header(head(start), DEFAULT_LIMITS)
    header.pop(METADATA, None)
    tensors = _tensors(header, "numpy", DEFAULT_LIMITS)
    if not tensors or start + tensors[-1].end != size:
        raise InvalidInput("its safetensors header does not cover the file")
    return [each._replace(start=start + each.start, end=start + each.end) for each in tensors]


def write(view: View) -> VirtualFile:
    """Lay out the tree. The metadata gets a structure unless the tree is a plain dict."""
    entries, metadata = _entries(view), _metadata(view.tree)
    if not _is_bare(view.tree, entries, metadata):
        # Loaders such as transformers refuse metadata that names no format.
        metadata = {"format": "pt"} | metadata
        metadata[STRUCTURE] = encode_structure(view, entries).decode()
    return _layout(view, entries, metadata)


def tensors_file(reader: Reader, tensors: Node, metadata: dict[str, str]) -> VirtualFile:
    """Lay out a flat dict of arrays for other tools: with this metadata and no structure."""
    view = View(reader, "", None)
    view.tree = tensors
    return _layout(view, _entries(view), metadata)


def can_hold(form: Form) -> bool:
    """Whether safetensors has a dtype for such an array."""
    return form.dtype in _CODES and (_CODES[form.dtype] != "F4" or bool(form.shape))


def _entries(view: View) -> list[NamedArray]:
    entries = list_entries(view, lambda name: name, lambda name: (name,))
    if faults := [
        (item.path, f"it has no dtype for {item.array.form}; use npz or msgpack")
        for item in entries
        if not can_hold(item.array.form)
    ]:
        raise Unsupported.at_each("safetensors cannot hold the tree", faults)
    return entries


def _layout(view: View, entries: list[NamedArray], metadata: dict[str, str]) -> VirtualFile:
    header: dict[str, Json] = {METADATA: metadata} if metadata else {}
    header |= dict.fromkeys(item.name for item in entries)
    # The widest items go first, so that every tensor is aligned for those who map the file.
    entries.sort(key=lambda item: -numpy_dtype(item.array.form.dtype).itemsize)
    start = 0
    for item in entries:
        form = item.array.form
        code, shape, end = _CODES[form.dtype], list(form.shape), start + form.nbytes
        if code == "F4":
            shape[-1] *= 2
        header[item.name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
        start = end
    text = pack(header)
    text += b" " * (-len(text) % 8)
    check_index(len(text), "the safetensors header")
    return VirtualFile(
        view, len(text).to_bytes(8, "little") + text, [item.array for item in entries]
    )


def _framework(metadata: dict[str, str]) -> str:
    return "torch" if metadata.get("format") == "pt" else "numpy"


def _metadata(tree: Tree) -> dict[str, str]:
    """The strings that a tree has under its root's `__metadata__`."""
    if type(tree) is Node and tree.keys and METADATA in tree.keys:
        node = tree.children[tree.keys.index(METADATA)]
        if type(node) is Node and node.type == DICT:
            pairs = zip(node.keys or (), node.children, strict=True)
            return {
                key: value
                for key, value in pairs
                if type(key) is str and type(value) is str and is_text(key + value)
                if key != STRUCTURE
            }
    return {}


def with_metadata(root: Node, metadata: dict[str, str]) -> Node:
    strings = Node(DICT, list(metadata.values()), list(metadata))
    return Node(DICT, [*root.children, strings], [*(root.keys or ()), METADATA])


def _is_bare(tree: Tree, entries: list[NamedArray], metadata: dict[str, str]) -> bool:
    if metadata:
        if tree.keys[-1] != METADATA or len(tree.children[-1].children) > len(metadata):
            return False
        tree = Node(tree.type, tree.children[:-1], tree.keys[:-1])
    framework = _framework(metadata)
    return is_bare(tree, entries, lambda form: Form(form.dtype, form.shape, framework))


def _header(body: IO[bytes], limits: Limits) -> dict[str, Json]:
    try:
        size = int.from_bytes(take(body, 8), "little")
        if size > MAX_INDEX_BYTES:
            raise InvalidInput(f"its length reads as {size}, past the limit of {MAX_INDEX_BYTES}")
        if size > limits.manifest_bytes:
            raise TooLarge(f"it has {size} bytes, past the limit of {limits.manifest_bytes}")
        header = parse_within(join_text(pieces(body, size)).decode(), limits)
        if type(header) is not dict:
            check_plain(header, strict=True)
            raise InvalidInput("it is no JSON object")
    except (InvalidInput, UnicodeDecodeError) as error:
        kind = TooLarge if isinstance(error, TooLarge) else InvalidInput
        raise kind(f"the safetensors header cannot be read: {error}") from None
    return header


def _checked_metadata(data: Json) -> dict[str, str]:
    check_plain(data, strict=True)
    if data is None:
        return {}
    if type(data) is not dict or not all(type(value) is str for value in data.values()):
        raise InvalidInput(f"a safetensors header's {METADATA} maps strings to strings")
    return data


def _tensors(header: dict[str, Json], framework: str, limits: Limits) -> list[Tensor]:
    """List the tensors in the order of their bytes, which they must cover exactly once."""
    tensors = []
    for name, data in header.items():
        try:
            tensors.append(_tensor(name, data, framework))
        except InvalidInput as error:
            raise at_name(name, error) from None
    tensors.sort(key=lambda tensor: tensor[:2])
    expected = 0
    for start, end, name, _ in tensors:
        if start != expected:
            what = "overlap the tensor before" if start < expected else "leave a gap"
            raise at_name(name, InvalidInput(f"its data_offsets [{start}, {end}] {what}"))
        if end > limits.checkpoint_bytes:
            cause = f"the checkpoint passes the limit of {limits.checkpoint_bytes} bytes"
            raise at_name(name, TooLarge(cause))
        expected = end
    return tensors


def _tensor(name: str, data: Json, framework: str) -> Tensor:
    if not (type(data) is dict and data.keys() == {"dtype", "shape", "data_offsets"}):
        check_plain(data, strict=True)
        raise InvalidInput("a tensor has a dtype, a shape and data_offsets")
    code, shape, offsets = data["dtype"], list(decode_shape(data["shape"])), data["data_offsets"]
    if type(code) is not str or code not in _DTYPES:
        raise InvalidInput(f"unknown dtype {code!r:.80}; known are {', '.join(_DTYPES)}")
    if code == "F4":
        if not shape or shape[-1] % 2:
            raise InvalidInput("the last axis of an F4 tensor must fill whole bytes")
        shape[-1] //= 2
    form = read_form({"dtype": _DTYPES[code], "shape": shape, "framework": framework})
    if type(offsets) is not list or [type(n) is int and n >= 0 for n in offsets] != [True, True]:
        raise InvalidInput("data_offsets are a start and an end")
    start, end = offsets
    if end - start != form.nbytes:
        raise InvalidInput(f"{form} needs {form.nbytes} bytes, not those from {start} to {end}")
    return Tensor(start, end, name, form)
