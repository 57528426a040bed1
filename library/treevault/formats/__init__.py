"""Bodies and files: each format reads a tree into a Writer, and writes one out of a Reader."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

from treevault.formats import json, msgpack, npz, safetensors
from treevault.formats.parsed import too_deep
from treevault.formats.view import View, gather
from treevault.transfer.reader import Reader
from treevault.transfer.writer import Writer
from treevault_schemas.chunks import Buffer
from treevault_schemas.content import Content
from treevault_schemas.descriptions import Types
from treevault_schemas.limits import KiB


@dataclass(frozen=True, slots=True)
class Format:
    name: str
    media_type: str
    suffix: str
    _read: Callable[[io.BufferedReader, Writer, Types, Path], Content]
    _write: Callable[[View, bool], Iterator[Buffer]]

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

    def write(
        self, reader: Reader, path: str = "", slice: str | None = None, flat: bool = False
    ) -> Iterator[Buffer]:
        """Write out the checkpoint, its subtree at `path`, or a slice of the array there.

        A refusal is raised by this call. Only damage and outages come out of the iterator.
        """
        return gather(self._write(View(reader, path, slice), flat))


FORMATS: dict[str, Format] = {
    format.name: format
    for format in (
        Format("json", "application/json", ".json", json.read, json.write),
        Format("msgpack", "application/msgpack", ".msgpack", msgpack.read, msgpack.write),
        Format(
            "safetensors",
            "application/x-safetensors",
            ".safetensors",
            safetensors.read,
            safetensors.write,
        ),
        Format("npz", "application/x-npz", ".npz", npz.read, npz.write),
    )
}
