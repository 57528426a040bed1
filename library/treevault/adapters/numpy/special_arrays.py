"""NumPy's dtypes, scalar types, masked arrays and variable-width strings."""

from typing import Any

import numpy as np

from treevault.objects.codecs import Codec, NodeCodec, Parts, ValueCodec
from treevault_schemas.errors import Unsupported
from treevault_schemas.tree.dtypes import NUMERIC, dtype_name, numpy_dtype
from treevault_schemas.tree.types import Description

_OTHER_TYPES = (
    np.longlong,
    np.ulonglong,
    np.str_,
    np.bytes_,
    np.void,
    np.datetime64,
    np.timedelta64,
)
SCALAR_TYPES: dict[str, type] = {
    f"numpy.{cls.__name__}": cls
    for cls in (*(dtype.type for dtype in NUMERIC.values()), *_OTHER_TYPES)
}


def _build_dtype(data: Any) -> Any:
    dtype = numpy_dtype(data[0])
    return dtype.newbyteorder(">") if data[1] else dtype


def _build_scalar(data: Any) -> Any:
    return np.ndarray((), numpy_dtype(data[0]), bytearray(memoryview(data[1])))[()]


def _split_masked(array: Any) -> Parts:
    if type(array.data) is not np.ndarray:
        raise Unsupported(f"a masked {type(array.data).__name__} cannot be saved")
    # Reading `fill_value` would set it, and so change the user's array.
    fill = None if array._fill_value is None else array.fill_value
    mask = None if array.mask is np.ma.nomask else array.mask
    children = {"data": array.data, "mask": mask, "fill_value": fill, "hard_mask": array.hardmask}
    return Parts.of(children, True, [dtype_name(array.dtype), list(array.shape)])


def _build_masked(parts: Parts) -> Any:
    items = parts.items()
    if items["mask"] is None:
        del items["mask"]
    if not all(isinstance(item, np.ndarray | np.generic | bool | None) for item in items.values()):
        raise TypeError("its parts are no arrays")
    return np.ma.MaskedArray(**items, shrink="mask" not in items)


def _split_strings(array: Any) -> Parts:
    if hasattr(array.dtype, "na_object") or not array.dtype.coerce:
        raise Unsupported(f"an array of {array.dtype} cannot be saved; save a list instead")
    return Parts(array.ravel().tolist(), context=list(array.shape))


def _build_strings(parts: Parts) -> Any:
    if not all(type(item) is str for item in parts.children):
        raise TypeError("its items are no strings")
    return np.array(parts.children, np.dtypes.StringDType()).reshape(parts.context)


def _replace(template: Any, loaded: Any, in_place: bool) -> Any:
    if not in_place:
        return loaded
    if isinstance(template, np.ma.MaskedArray):
        template.soften_mask().fill_value = loaded._fill_value
        template.data[...], template.mask = loaded.data, loaded.mask
        return template.harden_mask() if loaded.hardmask else template
    template[...] = loaded
    return template


DTYPE = ValueCodec(
    np.dtype, "numpy.dtype", lambda dtype: (dtype_name(dtype), dtype.byteorder == ">"), _build_dtype
)
SCALAR = ValueCodec(
    np.generic,
    "numpy.generic",
    lambda x: (dtype_name(np.asarray(x).dtype), np.asarray(x).tobytes()),
    _build_scalar,
)
"""A scalar is an array where it is a leaf, and this value as a key or in a set."""
STRINGS = NodeCodec(
    np.ndarray,
    "numpy.strings",
    Description("custom"),
    _split_strings,
    _build_strings,
    adopt=_replace,
)


def codec_for(cls: type, name: str) -> Codec | None:
    if issubclass(cls, np.dtype):
        return DTYPE
    return SCALAR if cls in SCALAR_TYPES.values() else None


CODECS: list[Codec] = [
    DTYPE,
    SCALAR,
    NodeCodec(
        np.ma.MaskedArray,
        "numpy.MaskedArray",
        Description("custom"),
        _split_masked,
        _build_masked,
        adopt=_replace,
    ),
]
