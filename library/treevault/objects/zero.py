"""The symbolic zero: an array of zeros that takes no memory and no stored bytes."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, SupportsIndex

import numpy as np

from treevault_schemas.errors import InvalidInput
from treevault_schemas.tree.arrays import Shape, decode_form
from treevault_schemas.tree.dtypes import RAW, dtype_name


@dataclass(frozen=True, slots=True, init=False)
class Zero:
    """Zeros of this shape and dtype. In a tree it is a node with no leaves.

    Args:
        shape: The sizes of the axes.
        dtype: A name, or a dtype of NumPy, torch or JAX. The attribute is always the name.

    >>> Zero([2, 3], np.float32)
    Zero(shape=(2, 3), dtype='float32')
    """

    shape: Shape
    dtype: str

    def __init__(self, shape: Iterable[SupportsIndex] | SupportsIndex, dtype: Any) -> None:
        try:
            sizes = [operator.index(n) for n in (shape if isinstance(shape, Iterable) else [shape])]
        except TypeError:
            raise InvalidInput(f"a Zero's shape is whole numbers, not {shape!r:.80}") from None
        form = decode_form({"dtype": _stored_name(dtype), "shape": sizes})
        object.__setattr__(self, "shape", form.shape)
        object.__setattr__(self, "dtype", form.dtype)


def _stored_name(dtype: Any) -> str:
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    if isinstance(dtype, str) and (dtype in RAW or dtype.startswith("{")):
        return dtype
    try:
        # NumPy would read None as float64.
        return dtype_name(np.dtype("None" if dtype is None else dtype))
    except (TypeError, SyntaxError):
        raise InvalidInput(f"{dtype!r:.80} is no dtype that a Zero can have") from None
