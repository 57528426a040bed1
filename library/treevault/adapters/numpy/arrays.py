"""NumPy's arrays and scalars."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from treevault.adapters.array_layout import dense_order, inverse
from treevault.adapters.numpy.special_arrays import SCALAR_TYPES, STRINGS
from treevault.objects.codecs import Destination, NodeCodec, Region
from treevault.transfer.sources import Source, is_big_endian, source_of
from treevault_schemas.errors import Unsupported
from treevault_schemas.tree.arrays import Form
from treevault_schemas.tree.dtypes import RAW, NDArray, dtype_name, numpy_dtype


class NumpyArrays:
    def owns(self, cls: type) -> bool:
        return cls is np.ndarray or cls in SCALAR_TYPES.values()

    def special(self, value: Any) -> NodeCodec | None:
        return STRINGS if value.dtype.kind == "T" else None

    def form(self, value: Any, attributes: bool = True) -> Form:
        if value.dtype.metadata:
            raise Unsupported("its dtype has metadata, which would be lost")
        if isinstance(value, np.generic):
            held = np.asarray(value)
            if isinstance(value, str | bytes) and len(held.item()) != len(value):
                raise Unsupported("NumPy would drop the NUL at the end of this string")
            return Form(dtype_name(held.dtype), (), scalar=True)
        order = (
            None
            if value.flags.c_contiguous
            else dense_order(value.shape, value.strides, value.itemsize)
        )
        return Form(dtype_name(value.dtype), value.shape, "numpy", order, is_big_endian(value))

    def is_abstract(self, value: Any) -> bool:
        return False

    def identity(self, value: Any) -> Hashable | None:
        if type(value) is not np.ndarray or not value.nbytes:
            return None
        return value.ctypes.data, value.shape, value.strides, value.dtype

    def capture(self, value: Any, replicas: bool = False) -> Source:
        return source_of(np.asarray(value))

    def spans_processes(self, value: Any) -> bool:
        return False

    def placement(self, like: Any) -> Hashable:
        return None

    def check(self, form: Form, like: Any, device: Any) -> None:
        if form.dtype in RAW:
            raise Unsupported(f"NumPy has no {form.dtype}")

    def allocate(self, form: Form, like: Any, device: Any) -> Destination:
        dtype = numpy_dtype(form.dtype)
        dtype = dtype.newbyteorder(">") if form.big_endian else dtype
        if form.order is None:
            array = np.empty(form.shape, dtype)
        else:
            array = np.empty([form.shape[axis] for axis in form.order], dtype).transpose(
                inverse(form.order)
            )
        return _destination(array, form.scalar)

    def is_writable(self, value: Any) -> bool:
        return type(value) is np.ndarray and value.flags.writeable

    def overwrite(self, value: Any) -> Destination:
        return _destination(value, scalar=False)

    def alias(self, value: Any, form: Form) -> Any:
        return value


def region_of(array: NDArray) -> Region:
    return Region("cpu", array.ctypes.data, array.strides)


def _destination(array: NDArray, scalar: bool) -> Destination:
    def finish() -> Any:
        if is_big_endian(array):
            array.byteswap(inplace=True)
        return array[()] if scalar else array

    return Destination(((array, None),), finish)
