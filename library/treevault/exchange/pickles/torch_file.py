"""Reading torch's files, only ever with `weights_only=True` and a fixed list of plain classes."""

import os
import pickle
import re
import threading
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from treevault.exchange.foreign_errors import read_by, require
from treevault.exchange.pickles.plain_data import PlainData
from treevault.exchange.signatures import check_downloaded, first_bytes, is_torch_file, is_zip
from treevault.objects.flatten import flatten
from treevault.saving.capture import capture, content_of
from treevault.transfer.sources import Source
from treevault.transfer.writer import Writer
from treevault_schemas.chunks.chunk import CHUNK_SIZE, Buffer
from treevault_schemas.errors import InvalidInput, Unsupported
from treevault_schemas.manifest.content import Content

_allowing = threading.Lock()
"""torch has one list of allowed names for the whole process."""
_BY_HAND = "if you trust the file, load it yourself and pass what you need to vault.save"


def read_torch(file: Path, device: Any = "cpu", *, lazily: bool = True) -> Any:
    """Load tensors and plain data. `lazily` maps the file to memory where that is possible."""
    check_downloaded(file)
    mappable = _check_container(file) and lazily
    require("torch", "torch", f"reading {file.name}")
    with file.open("rb") as opened:
        return unpickle(file if mappable else opened, file, device)


def unpickle(source: Path | IO[bytes], name: Path | str, device: Any = "cpu") -> Any:
    """Load from an open file, or map the file at a path. Errors call it `name`."""
    import torch

    plain = PlainData()
    with (
        read_by("torch", name),
        _allowing,
        torch.serialization.safe_globals(list(plain.allowed())),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Detected pickle protocol")
        try:
            tree = torch.load(source, device, weights_only=True, mmap=isinstance(source, Path))
        except pickle.UnpicklingError as error:
            raise _refusal(name, str(error)) from None
        except Unsupported as error:
            raise Unsupported(f"{name} holds {error}; {_BY_HAND}") from None
        return plain.finish(tree)


def store_torch(writer: Writer, tree: Any, file: Path) -> Content:
    """Give the tree that `read_torch` made of `file` to the writer, in bounded memory.

    Pages of a mapped file stay in the process once they are touched. So where the system says at
    which address the file is mapped, a tensor's bytes are read from the file itself.
    """
    flat, mappings = flatten(tree), _mappings(file)
    flat.refuse_faults()

    def read(source: Source) -> Iterator[Buffer]:
        for buffer in source.buffers:
            address = np.frombuffer(buffer, np.uint8).ctypes.data
            if not (starts := [address - span.start for span in mappings if address in span]):
                yield buffer
                continue
            for at in range(0, len(buffer), CHUNK_SIZE):
                yield os.pread(opened.fileno(), min(CHUNK_SIZE, len(buffer) - at), starts[0] + at)

    arrays = {}
    with file.open("rb") as opened:
        for live in flat.arrays:
            if not isinstance(captured := capture(live), Source):
                raise Unsupported(
                    f"{file} holds DTensors, which are one rank's part of a model; import a DCP "
                    "folder, or save from all ranks with vault.save"
                )
            arrays[live] = writer.array(live.form, Source(read(captured)))
    return content_of(flat, arrays)


def _mappings(file: Path) -> list[range]:
    """List the addresses at which this process has mapped the file from its start, on Linux."""
    found, real = [], os.fsencode(file.resolve())
    with suppress(FileNotFoundError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, _, offset, _, _, *name = line.split(maxsplit=5)
            if name == [real] and not int(offset, 16):
                found.append(range(*(int(end, 16) for end in span.split(b"-"))))
    return found


def _check_container(file: Path) -> bool:
    """Refuse what `torch.save` did not write. Returns whether the file can be mapped to memory."""
    if not is_zip(file):
        if is_torch_file(file):
            return False
        start = first_bytes(file)
        if start.startswith(b"\x80") and start[8:9] != b"{":
            raise Unsupported(f"{file} is a pickle that torch.save did not write; {_BY_HAND}")
        if start[8:9] == b"{":
            raise InvalidInput(f"{file} is a safetensors file; end its name in .safetensors")
        raise InvalidInput(f"{file} was not written by torch.save: it begins with {start[:60]!r}")
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            is_big_endian = any(
                archive.read(m) == b"big" for m in members if m.filename.endswith("/byteorder")
            )
    except zipfile.BadZipFile:
        raise InvalidInput(f"{file} is cut short or damaged: its zip has no directory") from None
    names = {member.filename.partition("/")[2] for member in members}
    if "constants.pkl" in names:
        raise Unsupported(f"{file} is a TorchScript program; save its state_dict() instead")
    if "data.pkl" not in names:
        raise InvalidInput(f"{file} is a zip that torch.save did not write; unpack it first")
    # torch maps a member's bytes as they lie in the zip, even if they are compressed.
    return not is_big_endian and all(m.compress_type == zipfile.ZIP_STORED for m in members)


def _refusal(file: Path | str, message: str) -> InvalidInput:
    """Find the cause in torch's message, which leads with how to switch the protection off."""
    if named := re.search(r"GLOBAL (\S+)", message):
        return Unsupported(
            f"{file} holds {named[1]}, which torch.load refuses with weights_only=True, since it "
            f"could run code; {_BY_HAND}"
        )
    if "Unsupported operand" in message:
        return Unsupported(
            f"{file} is damaged, or was saved with a pickle_protocol other than torch's default, "
            f"which torch.load cannot read with weights_only=True; {_BY_HAND}"
        )
    lines = [line for line in message.splitlines() if line.strip()]
    cause = lines[0 if " must be " in lines[0] else -2].removeprefix("Weights only load failed. ")
    return Unsupported(f"torch.load refuses {file} with weights_only=True: {cause}; {_BY_HAND}")
