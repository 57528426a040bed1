"""One array of an npz: NumPy's header, then its bytes in whatever layout it had."""

import io
from functools import lru_cache
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from treevault.formats.body import pieces, spooling, take
from treevault.transfer.sources import Source, source_of
from treevault_schemas.chunks.chunk import CHUNK_SIZE
from treevault_schemas.errors import InvalidInput
from treevault_schemas.tree.arrays import Form, decode_form
from treevault_schemas.tree.dtypes import DType, NDArray, dtype_name, numpy_dtype

_MAX_HEADER = 10_000
"""`numpy.load` refuses a longer header."""


def read_npy(member: IO[bytes], size: int, scratch: Path) -> tuple[Form, Source]:
    """Read the array in a member of `size` bytes. Use up the source before closing the member."""
    magic = member.read(8)
    if magic not in (npy.magic(1, 0), npy.magic(2, 0), npy.magic(3, 0)):
        raise InvalidInput("it is no .npy array")
    width = 2 if magic == npy.magic(1, 0) else 4
    length = int.from_bytes(take(member, width), "little")
    if length > _MAX_HEADER:
        raise InvalidInput(f"its .npy header passes {_MAX_HEADER} bytes")
    form, dtype = _parse(take(member, length), "utf-8" if magic == npy.magic(3, 0) else "latin-1")
    given = size - 8 - width - length
    if given != form.nbytes:
        raise InvalidInput(f"{form} needs {form.nbytes} bytes, but {given} were given")
    if not given or not (form.order or form.big_endian):
        return form, Source(pieces(member, given))
    flat = _hold(member, given, scratch).view(dtype)
    array = flat.reshape(form.shape, order="F" if form.order else "C")
    return form, Source(source_of(array).buffers)


def _hold(member: IO[bytes], size: int, scratch: Path) -> NDArray:
    if size <= 4 * CHUNK_SIZE:
        return np.frombuffer(take(member, size), np.uint8)
    with spooling(scratch) as spool:
        spool.writelines(pieces(member, size))
        spool.flush()
        return np.asarray(np.memmap(spool, np.uint8, "r"))


@lru_cache(maxsize=256)
def _parse(header: bytes, encoding: str) -> tuple[Form, DType]:
    try:
        text = header.decode(encoding).encode("ascii", "backslashreplace")
        stream = io.BytesIO(len(text).to_bytes(4, "little") + text)
        shape, fortran, dtype = npy.read_array_header_2_0(stream, max_header_size=len(text))
    except Exception as error:  # NumPy lets out whatever Python's tokenizer and parser raise.
        raise InvalidInput(f"its .npy header cannot be read: {error!s:.300}") from None
    if dtype.hasobject:
        raise InvalidInput("it is an object array, which is a pickle; treevault never reads those")
    flags = {"dtype": dtype_name(dtype), "shape": list(shape), "big_endian": dtype.byteorder == ">"}
    if fortran and len(shape) > 1:
        flags["order"] = list(reversed(range(len(shape))))
    return decode_form(flags), dtype


def stored_as(form: Form) -> Form:
    """Give the form that `numpy.load` sees. It reads dtypes such as bfloat16 as raw bytes."""
    return Form(_descriptor(form.dtype)[1], form.shape)


def npy_header(form: Form) -> bytes:
    text = _text(_descriptor(form.dtype)[0], form.shape)
    text += b" " * (-(len(text) + 11) % 64) + b"\n"
    return npy.magic(1, 0) + len(text).to_bytes(2, "little") + text


def _text(descriptor: object, shape: tuple[int, ...]) -> bytes:
    return ascii({"descr": descriptor, "fortran_order": False, "shape": shape}).encode()


@lru_cache(maxsize=1024)
def _descriptor(name: str) -> tuple[object, str]:
    """The header's `descr` for a dtype, and the name of the dtype that it is read back as."""
    dtype = numpy_dtype(name)
    try:
        descriptor = dtype.str if dtype.names is None else dtype.descr
        text = _text(descriptor, ())
        form, back = _parse(text, "ascii")
        # The shape and the padding take up to 1,500 bytes more.
        if back == dtype and len(text) < _MAX_HEADER - 1500:
            return descriptor, form.dtype
    except ValueError:
        pass
    return f"|V{dtype.itemsize}", f"V{dtype.itemsize}"
