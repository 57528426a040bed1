"""Dtype names, and the NumPy dtypes that hold their bytes."""

import json
import re
from functools import lru_cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from treevault_schemas.errors import InvalidInput, Unsupported, did_you_mean
from treevault_schemas.tree.scalars import Json

DType: TypeAlias = np.dtype[Any]
NDArray: TypeAlias = np.ndarray[Any, DType]

_NUMPY = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 "
    "float16 float32 float64 complex64 complex128 longdouble clongdouble"
)
_MACHINE_LEARNING = (
    "bfloat16 float8_e3m4 float8_e4m3 float8_e4m3b11fnuz float8_e4m3fn float8_e4m3fnuz float8_e5m2 "
    "float8_e5m2fnuz float8_e8m0fnu float6_e2m3fn float6_e3m2fn float4_e2m1fn int2 int4 uint2 uint4"
)
NUMERIC: dict[str, DType] = {
    dtype.name: dtype
    for dtype in [np.dtype(name) for name in _NUMPY.split()]
    + [np.dtype(getattr(ml_dtypes, name)) for name in _MACHINE_LEARNING.split()]
}
"""The dtypes that NumPy can compute with. Those narrower than a byte take one byte an item."""

RAW: dict[str, DType] = {"complex32": np.dtype("V4"), "float4_e2m1fn_x2": np.dtype("V1")}
"""Dtypes that NumPy lacks, held as plain bytes."""

_NAMES = {dtype: name for name, dtype in NUMERIC.items()}
_SIZED = re.compile(r"[USV][0-9]{1,8}|(datetime64|timedelta64)(\[[0-9]{0,9}[A-Za-z]{1,2}\])?")


@lru_cache(maxsize=1024)
def dtype_name(dtype: DType) -> str:
    """Return a dtype's stored name. Only a structured dtype's, which is JSON, has byte orders.

    >>> [dtype_name(np.dtype(code)) for code in (">f4", "<U5", "M8[ns]")]
    ['float32', 'U5', 'datetime64[ns]']
    """
    if dtype.hasobject or dtype.kind == "T":
        raise Unsupported(f"an array of dtype {dtype} holds Python objects; save a list instead")
    if dtype.names is not None:
        return json.dumps(_describe(dtype))
    name = _NAMES.get(dtype if dtype.isnative else dtype.newbyteorder("="))
    if name is not None:
        return name
    if dtype.kind in "Mm":
        return dtype.name
    if dtype.subdtype is None and issubclass(dtype.type, np.flexible):
        return dtype.str[1:]
    raise Unsupported(f"the dtype {dtype} has no stored form")


@lru_cache(maxsize=1024)
def numpy_dtype(name: str) -> DType:
    """Return the NumPy dtype that holds the bytes of a stored dtype.

    >>> numpy_dtype("bfloat16").itemsize
    2
    """
    if name in NUMERIC:
        return NUMERIC[name]
    if name in RAW:
        return RAW[name]
    try:
        if _SIZED.fullmatch(name):
            return np.dtype(name)
        if name.startswith("{") and name.isascii():
            return _structured(json.loads(name))
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise InvalidInput(f"malformed dtype {name!r:.200}: {error}") from None
    raise InvalidInput(f"unknown dtype {name!r:.80}{did_you_mean(name[:80], NUMERIC)}")


def is_floating(name: str) -> bool:
    """Tell whether the name is a real floating-point dtype that NumPy can compute with."""
    return name in NUMERIC and "float" in name


def _describe(dtype: DType) -> Json:
    assert dtype.fields is not None and dtype.names is not None
    fields = []
    for name in dtype.names:
        field, offset, *title = dtype.fields[name]
        if title:
            raise Unsupported(f"the field {name!r} of a structured dtype has a title")
        base = _describe(field.base) if field.base.names is not None else dtype_name(field.base)
        fields.append([name, base, list(field.shape), offset, field.base.byteorder == ">"])
    return {"fields": fields, "itemsize": dtype.itemsize, "aligned": dtype.isalignedstruct}


def _structured(data: Json) -> DType:
    names, formats, offsets = [], [], []
    for name, base, shape, offset, big_endian in data["fields"]:
        field = _structured(base) if isinstance(base, dict) else numpy_dtype(str(base))
        field = field.newbyteorder(">") if big_endian else field
        names.append(name)
        formats.append((field, tuple(shape)) if shape else field)
        offsets.append(offset)
    layout: Any = {"names": names, "formats": formats, "offsets": offsets}
    dtype: DType = np.dtype(layout | {"itemsize": data["itemsize"]}, align=bool(data["aligned"]))
    return dtype
