"""npz: a zip of .npy files. A zip's directory comes last, so a body is spooled to disk."""

import io
import struct
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, cast
from urllib.parse import quote

from treevault.formats.body import join_text, spooling
from treevault.formats.entries import (
    Assembly,
    at_name,
    check_index,
    encode_structure,
    is_bare,
    list_entries,
)
from treevault.formats.npy import npy_header, read_npy, stored_as
from treevault.formats.view import View
from treevault.transfer.writer import Writer
from treevault_schemas.budget import reserve
from treevault_schemas.chunks.chunk import CHUNK_SIZE, Buffer
from treevault_schemas.errors import InvalidInput, TooLarge
from treevault_schemas.limits import MiB
from treevault_schemas.manifest.content import Content
from treevault_schemas.tree.arrays import Form
from treevault_schemas.tree.types import Types

STRUCTURE = "__treevault__"
"""The member with the structure: JSON in a uint8 array, which NumPy carries along."""

_UNPACKED_BYTES, _MAX_RATIO = 256 * MiB, 100
"""A body may unpack to `_UNPACKED_BYTES`, plus `_MAX_RATIO` times its own size."""
_DIRECTORY_ROW = 80
"""What the zip directory takes for a member, beside its name."""


def read(body: io.BufferedReader, writer: Writer, known_types: Types, scratch: Path) -> Content:
    limit = writer.limits.checkpoint_bytes
    with spooling(scratch) as spool:
        while piece := body.read(CHUNK_SIZE):
            if not spool.tell():
                _check_start(piece)
            if spool.tell() + len(piece) > limit:
                raise TooLarge(f"the body passes the limit of {limit} bytes")
            spool.write(piece)
        spool.flush()
        most = _UNPACKED_BYTES + _MAX_RATIO * spool.tell()
        return read_file(spool.fileno(), writer, known_types, scratch, most)


def read_file(
    descriptor: int, writer: Writer, known_types: Types, scratch: Path, most: int | None = None
) -> Content:
    """Read an open file in place. If it unpacks to more than `most` bytes, it is a zip bomb."""
    with _Bounded(io.FileIO(descriptor, closefd=False)) as file:
        with _zip_errors():
            archive = zipfile.ZipFile(file)
        file.reads_directory = False
        members = _members(archive, file, most, writer.limits.checkpoint_bytes)
        structure = None
        if info := members.pop(STRUCTURE, None):
            check_index(info.file_size, "the structure")
            with _zip_errors(STRUCTURE), archive.open(info) as member:
                text = join_text(read_npy(member, info.file_size, scratch)[1].buffers)
                structure = text.decode()
        assembly = Assembly(writer, list(members), structure, stored_as)
        for name, info in members.items():
            with _zip_errors(name), archive.open(info) as member:
                assembly.add(name, *read_npy(member, info.file_size, scratch))
    return assembly.content(known_types)


def write(view: View) -> Iterator[Buffer]:
    # `numpy.load` finds a member both with and without its suffix.
    entries = list_entries(view, _clean, lambda name: (name, f"{name}.npy"))
    check_index(sum(_DIRECTORY_ROW + len(e.name.encode()) for e in entries), "the zip directory")
    members: Iterable[tuple[str, Form, Iterable[Buffer]]] = (
        (item.name, item.array.form, content)
        for item, content in zip(entries, view.contents(e.array for e in entries), strict=True)
    )
    if not is_bare(view.tree, entries, stored_as):
        structure = encode_structure(view, entries)
        check_index(len(structure) + 128, "the structure")
        members = chain(members, [(STRUCTURE, Form("uint8", (len(structure),)), [structure])])
    return _zip(members)


def _clean(name: str) -> str:
    """Make a name that zip can hold, and that stays inside the folder of whoever unzips it."""
    risky = name[:1] == "/" or name[1:2] == ":" or ".." in name.split("/")
    return quote(name, safe="") if risky or "\0" in name or "\\" in name else name


class _Sink:
    """An unseekable file that keeps what it is given, uncopied, until it is drained."""

    def __init__(self) -> None:
        self._buffers: list[Buffer] = []

    def write(self, data: Buffer) -> int:
        self._buffers.append(data)
        return len(data)

    def flush(self) -> None:
        pass

    def drain(self) -> list[Buffer]:
        drained, self._buffers = self._buffers, []
        return drained


def _zip(members: Iterable[tuple[str, Form, Iterable[Buffer]]]) -> Iterator[Buffer]:
    sink = _Sink()
    with zipfile.ZipFile(cast(Any, sink), "w") as archive:
        for name, form, content in members:
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                member.write(npy_header(form))
                for buffer in content:
                    member.write(buffer)
                    yield from sink.drain()
    yield from sink.drain()


class _Bounded(io.BufferedReader):
    """A file that refuses huge reads, since `ZipFile` reads a whole directory in one call."""

    reads_directory = True

    def read(self, size: int | None = -1, /) -> bytes:
        check_index(size or 0, "the zip directory")
        if self.reads_directory:
            reserve(20 * max(0, size or 0))
        return super().read(size)


def _check_start(start: bytes) -> None:
    if not start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        raise InvalidInput("this is no npz: it does not start as a zip does; see numpy.savez")


@contextmanager
def _zip_errors(name: str | None = None) -> Iterator[None]:
    try:
        try:
            yield
        except InvalidInput:
            raise
        except (
            zipfile.BadZipFile,
            zlib.error,
            struct.error,
            EOFError,
            NotImplementedError,
            ValueError,
        ) as error:
            raise InvalidInput(f"the zip is truncated or damaged: {error!s:.300}") from None
    except InvalidInput as error:
        raise error if name is None else at_name(name, error) from None


def _members(
    archive: zipfile.ZipFile, file: io.BufferedReader, most: int | None, limit: int
) -> dict[str, zipfile.ZipInfo]:
    """Check the zip's directory, and return its members by their arrays' names."""
    infos = archive.infolist()
    size = file.seek(-22 - len(archive.comment), io.SEEK_END) + 22 + len(archive.comment)
    if file.read(4) != b"PK\x05\x06":
        raise InvalidInput("there are trailing bytes after the end of the zip")
    if min((info.header_offset for info in infos), default=archive.start_dir) != 0:
        raise InvalidInput("the zip is damaged: its first member is not at its start")
    end = 0
    for info in sorted(infos, key=lambda info: info.header_offset):
        if info.header_offset < end or (end := info.header_offset + info.compress_size + 30) > size:
            raise InvalidInput("the zip's members overlap, as in a zip bomb, or lie outside it")
    total = sum(info.file_size for info in infos)
    if total > limit:
        raise TooLarge(f"the zip unpacks to {total} bytes; the limit is {limit}")
    if most is not None and total > most:
        raise TooLarge(
            f"the zip's {size} bytes unpack to {total}, as a zip bomb's do; send it uncompressed"
        )
    names = [info.orig_filename.removesuffix(".npy") for info in infos]
    counts = Counter(names)
    for name, info in zip(names, infos, strict=True):
        if counts[name] > 1:
            raise at_name(name, InvalidInput("it occurs twice in the zip"))
        # zipfile unpacks only stored and deflated members in bounded memory.
        if info.flag_bits & 1 or info.compress_type not in (0, zipfile.ZIP_DEFLATED):
            raise at_name(
                name, InvalidInput("it is encrypted, or compressed other than by deflate")
            )
    return dict(zip(names, infos, strict=True))
