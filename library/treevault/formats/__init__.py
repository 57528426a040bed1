"""JSON, msgpack, safetensors and npz, as HTTP bodies and as files.

Each format reads a tree into a Writer and writes one out of a `View`; start at `FORMATS` below.
JSON and msgpack share one document (`encode.py`, `decode.py`). safetensors and npz share a list of
named arrays (`entries.py`).
"""

import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, cast

from treevault.formats import json, msgpack, npz, safetensors, single_leaf
from treevault.formats.parsed import too_deep
from treevault.formats.view import View, gather
from treevault.formats.virtual_file import VirtualFile
from treevault.transfer.reader import Reader
from treevault.transfer.writer import Writer
from treevault_schemas.chunks.chunk import Buffer
from treevault_schemas.errors import InvalidInput
from treevault_schemas.limits import KiB
from treevault_schemas.manifest.content import Content
from treevault_schemas.tree.types import Types


@dataclass(frozen=True, slots=True)
class Output:
    """A format that a tree can be written in."""

    name: str
    media_type: str
    suffix: str
    _write: Callable[[View], Iterable[Buffer]]
    _write_flat: Callable[[View], Iterable[Buffer]] | None = field(default=None, kw_only=True)

    def prepare(self, view: View, flat: bool = False) -> Iterable[Buffer]:
        """Give the bytes of a view: as a VirtualFile, if the format's size is known beforehand.

        This call raises if the format cannot hold the tree, so a server can still choose its
        status. The iterator raises only for damage and outages.
        """
        if (write := self._write_flat if flat else self._write) is None:
            raise InvalidInput("flat=true is a form of json and msgpack only")
        buffers = write(view)
        return buffers if isinstance(buffers, VirtualFile) else gather(buffers)

    def write(
        self, reader: Reader, path: str = "", slice: str | None = None, flat: bool = False
    ) -> Iterator[Buffer]:
        """Write out the checkpoint, its subtree at `path`, or a slice of the array there."""
        return iter(self.prepare(View(reader, path, slice), flat))


@dataclass(frozen=True, slots=True)
class Format(Output):
    """An output that can also be read."""

    _read: Callable[[io.BufferedReader, Writer, Types, Path], Content]

    def read(
        self,
        stream: BinaryIO | io.RawIOBase | io.BufferedIOBase,
        writer: Writer,
        known_types: Types,
        scratch: Path,
    ) -> Content:
        """Give the arrays in `stream` to `writer`, and return what the caller is to commit.

        The stream need not be seekable, and stays open. Bad input is an InvalidInput.
        """
        body = io.BufferedReader(cast(Any, stream), 64 * KiB)
        try:
            return self._read(body, writer, known_types, scratch)
        except RecursionError:
            raise too_deep(writer.limits) from None
        finally:
            body.detach()


FORMATS: dict[str, Format] = {
    format.name: format
    for format in (
        Format(
            "json",
            "application/json",
            ".json",
            json.write,
            json.read,
            _write_flat=partial(json.write, flat=True),
        ),
        Format(
            "msgpack",
            "application/msgpack",
            ".msgpack",
            msgpack.write,
            msgpack.read,
            _write_flat=partial(msgpack.write, flat=True),
        ),
        Format(
            "safetensors",
            "application/x-safetensors",
            ".safetensors",
            safetensors.write,
            safetensors.read,
        ),
        Format("npz", "application/x-npz", ".npz", npz.write, npz.read),
    )
}
LEAF_OUTPUTS = {
    "npy": Output("npy", "application/x-npy", ".npy", single_leaf.write_npy),
    "raw": Output("raw", "application/octet-stream", ".bin", single_leaf.write_raw),
}
OUTPUTS: dict[str, Output] = {**FORMATS, **LEAF_OUTPUTS}
