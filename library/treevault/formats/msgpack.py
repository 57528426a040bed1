"""The document as msgpack, streamed both ways."""

import io
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

import msgpack

from treevault.formats.decode import decode_document
from treevault.formats.encode import Spell, encode_document, serialize
from treevault.formats.unpack import unpack
from treevault.formats.view import View
from treevault.transfer.writer import Writer
from treevault_schemas.chunks.chunk import Buffer
from treevault_schemas.limits import GiB
from treevault_schemas.manifest.content import Content
from treevault_schemas.manifest.files import file_form
from treevault_schemas.tree.arrays import Array, Form, encode_form
from treevault_schemas.tree.scalars import Json, Scalar, encode_scalar
from treevault_schemas.tree.types import Types

BIN_LIMIT = 4 * GiB
"""msgpack's bins are shorter than this."""
BIN_PART = GiB
"""The size of each bin in the list that a longer array becomes."""


def read(body: io.BufferedReader, writer: Writer, known_types: Types, scratch: Path) -> Content:
    return decode_document(unpack(body, writer), writer, known_types)


def write(view: View, flat: bool = False) -> Iterator[Buffer]:
    return serialize(view, encode_document(view.tree, view.types, flat, _scalar), _pack, _speller)


def _scalar(value: Scalar) -> Json:
    return value if type(value) in (float, bytes) else encode_scalar(value)


def _pack(data: Json, array: Callable[[Array], Json] | None = None) -> bytes:
    packed: bytes = msgpack.packb(data, default=array)
    return packed


def _speller(form: Form) -> Spell:
    head, _, tail = _pack({"$array": None} | encode_form(form)).partition(_pack(None))
    size = form.nbytes
    if size >= BIN_LIMIT:
        return lambda content: chain([head], _bins(size, content), [tail])
    if form == file_form(size):
        head = tail = b""
    head += _bin_header(size)
    return lambda content: chain([head], content, [tail])


def _bin_header(size: int) -> bytes:
    return bytes((0xC4, size)) if size < 256 else b"\xc6" + size.to_bytes(4)


def _bins(size: int, content: Iterable[Buffer]) -> Iterator[Buffer]:
    yield msgpack.Packer().pack_array_header(-(-size // BIN_PART))
    done = 0
    for buffer in content:
        view = memoryview(buffer)
        while view:
            if done % BIN_PART == 0:
                yield _bin_header(min(BIN_PART, size - done))
            part = view[: BIN_PART - done % BIN_PART]
            yield part
            view, done = view[len(part) :], done + len(part)
