"""The document as JSON: parsed in memory on the way in, streamed on the way out."""

import base64
import io
import json
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

from treevault.formats.body import join_text
from treevault.formats.decode import decode_document
from treevault.formats.encode import Spell, encode_document, serialize
from treevault.formats.numbers import is_small, to_numbers
from treevault.formats.parsed import parse_within
from treevault.formats.view import View
from treevault.transfer.writer import Writer
from treevault_schemas.chunks.chunk import Buffer
from treevault_schemas.errors import TooLarge
from treevault_schemas.json.strict import decode_text, write_json
from treevault_schemas.limits import KiB, MiB
from treevault_schemas.manifest.content import Content
from treevault_schemas.manifest.files import file_form
from treevault_schemas.tree.arrays import Array, Form, encode_form
from treevault_schemas.tree.scalars import Json
from treevault_schemas.tree.types import Types

_NUMBERS = json.JSONEncoder(separators=(",", ":"), check_circular=False)
_STEP = 3 * 256 * KiB
"""The number of bytes that are turned into base64 at a time."""


def read(body: io.BufferedReader, writer: Writer, known_types: Types, scratch: Path) -> Content:
    text = decode_text(join_text(_pieces(body, writer.limits.json_bytes)))
    return decode_document(parse_within(text, writer.limits, tree=True), writer, known_types)


def write(view: View, flat: bool = False) -> Iterator[Buffer]:
    return serialize(view, encode_document(view.tree, view.types, flat), pack, _speller)


def pack(data: Json, array: Callable[[Array], Json] | None = None) -> bytes:
    """Write strict, compact JSON in UTF-8. `array` gives the value to write for an Array."""
    encoder = json.JSONEncoder(
        default=array, allow_nan=False, ensure_ascii=False, separators=(",", ":")
    )
    return write_json(encoder, data)


def _pieces(body: io.BufferedReader, limit: int) -> Iterator[bytes]:
    size = 0
    while piece := body.read(MiB):
        if (size := size + len(piece)) > limit:
            raise TooLarge(f"JSON is limited to {limit} bytes; send a larger tree as msgpack")
        yield piece


def _speller(form: Form) -> Spell:
    head, tail, small = b'{"$array":', b"," + pack(encode_form(form))[1:], is_small(form)
    if form == file_form(form.nbytes):
        head, tail, small = b'{"$bytes":', b"}", False

    def spell(content: Iterable[Buffer]) -> Iterable[Buffer]:
        if small:
            content = [data := b"".join(content)]
            if (numbers := to_numbers(form, data)) is not None:
                return head, _NUMBERS.encode(numbers).encode(), tail
        return chain([head], _base64(content), [tail])

    return spell


def _base64(content: Iterable[Buffer]) -> Iterator[bytes]:
    yield b'"'
    left = b""
    views = (memoryview(buffer) for buffer in content)
    for buffer in (view[at : at + _STEP] for view in views for at in range(0, len(view), _STEP)):
        data = memoryview(left + buffer if left else buffer)
        whole = len(data) - len(data) % 3
        yield base64.b64encode(data[:whole])
        left = bytes(data[whole:])
    yield base64.b64encode(left) + b'"'
