"""Arrays written as nested lists of numbers."""

import math
from functools import cache
from itertools import chain

import ml_dtypes
import numpy as np

from treevault_schemas.chunks.chunk import Buffer
from treevault_schemas.errors import InvalidInput
from treevault_schemas.json.strict import Fault
from treevault_schemas.tree.arrays import Form, Shape
from treevault_schemas.tree.dtypes import NUMERIC, DType, NDArray, is_floating
from treevault_schemas.tree.scalars import Json, show

MAX_NUMBERS = 1024
"""A JSON reply spells out arrays of up to this many elements."""

_EXACT = 2**53
"""Many JSON parsers have only float64, which holds every integer up to this one."""
_WHOLE = {name for name in NUMERIC if "int" in name} | {"bool"}
_REAL = set(filter(is_floating, NUMERIC))
_COMPLEX = {"complex64": "float32", "complex128": "float64"}


def unnest(data: Json) -> tuple[Shape, list[Json]]:
    """The shape of nested lists, and their items in order.

    >>> unnest([[1, 2], [3, 4]])
    ((2, 2), [1, 2, 3, 4])
    """
    shape: list[int] = []
    items = [data]
    while items and type(items[0]) is list:
        size = len(items[0])
        if any(type(row) is not list or len(row) != size for row in items):
            raise InvalidInput(f"the array is ragged: its rows along axis {len(shape)} differ")
        shape.append(size)
        items = items[0] if len(items) == 1 else list(chain.from_iterable(items))
    return tuple(shape), items


def from_numbers(items: list[Json], name: str) -> NDArray:
    """A flat array of the dtype `name`. Floats are rounded, and other changes refused.

    >>> from_numbers([1, 300], "int8")
    Traceback (most recent call last):
    treevault_schemas.errors.InvalidInput: 300 does not fit int8
    """
    if name not in _WHOLE and name not in _REAL and name not in _COMPLEX:
        raise InvalidInput(f"an array of dtype {name:.80} is given as bytes, not as numbers")
    kinds = set(map(type, items))
    if wrong := kinds - ({bool, int} if name == "bool" else {int, float}):
        raise InvalidInput(_no_number(next(item for item in items if type(item) in wrong), name))
    if name in _WHOLE:
        return _integers(items, NUMERIC[name], float in kinds)
    try:
        return _floats(np.array(items, np.float64), _COMPLEX.get(name, name)).astype(
            NUMERIC[name], copy=False
        )
    except OverflowError:
        raise InvalidInput(f"an integer overflows {name}") from None


def _no_number(item: Json, name: str) -> str:
    if type(item) is Fault:
        return item.cause
    if type(item) is list:
        return "the array is ragged: it has lists beside numbers"
    if item is None:
        return "an array cannot hold null"
    shown = "an object" if type(item) is dict else f"{item!r:.40}"
    return f"an array of dtype {name} cannot hold {shown}"


def _integers(items: list[Json], dtype: DType, has_floats: bool) -> NDArray:
    if has_floats:
        for item in items:
            if type(item) is float and not (item.is_integer() and abs(item) < _EXACT):
                what = "is no exact integer" if math.isfinite(item) else "is not finite"
                raise InvalidInput(f"{item} {what}, so it does not fit {dtype}")
        items = list(map(int, items))
    bounds = None if dtype.kind == "b" else ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    low, high = (int(bounds.min), int(bounds.max)) if bounds else (0, 1)
    for extreme in (min(items, default=0), max(items, default=0)):
        if not low <= extreme <= high:
            raise InvalidInput(f"{show(extreme):.40} does not fit {dtype}")
    return np.array(items, dtype if dtype.kind in "biu" else np.int8).astype(dtype, copy=False)


def _floats(given: NDArray, name: str) -> NDArray:
    if name == "float64":
        return given
    beyond = _rounds_to_largest(name)
    if name == "float32" and np.abs(given).max(initial=0) < beyond:
        return given
    with np.errstate(all="ignore"):
        rounded = given.astype(NUMERIC[name])
        back = rounded.astype(np.float32)
        fits = np.where(
            np.isfinite(given),
            np.isfinite(back) & (np.abs(given) <= beyond),
            (back == given) | (np.isnan(back) & np.isnan(given)),
        )
    if not fits.all():
        raise InvalidInput(f"{given[fits.argmin()]} does not fit {name}")
    return rounded


@cache
def _rounds_to_largest(name: str) -> float:
    """The highest number that rounds to a finite one. Narrow dtypes silently saturate past it."""
    info = ml_dtypes.finfo(NUMERIC[name])  # type: ignore[no-untyped-call]
    return float(info.max) + 2.0 ** (math.frexp(float(info.max))[1] - int(info.nmant) - 2)


def is_small(form: Form) -> bool:
    """Whether a reply should try to spell this array as numbers."""
    spelled = form.dtype in _WHOLE or form.dtype in _REAL
    return spelled and math.prod(form.shape) <= MAX_NUMBERS


def to_numbers(form: Form, data: Buffer) -> Json:
    """The nested numbers that give exactly these bytes again, or None if there are none.

    >>> to_numbers(Form("uint8", (2, 1)), b"ab")
    [[97], [98]]
    """
    if not data:
        return []
    stored = values = np.frombuffer(data, NUMERIC[form.dtype])
    if form.dtype == "bool":
        exact = max(data) <= 1
    elif form.dtype in ("int64", "uint64"):
        exact = max(map(abs, values.tolist())) <= _EXACT
    elif stored.dtype.kind in "iu":
        exact = True
    elif form.dtype in ("float16", "float32", "float64"):
        exact = bool(np.isfinite(values).all())
    else:
        with np.errstate(all="ignore"):
            values = stored.astype(np.int8 if form.dtype in _WHOLE else np.float64)
            exact = bool(np.isfinite(values).all())
            exact = exact and values.astype(stored.dtype).tobytes() == data
    return values.reshape(form.shape).tolist() if exact else None
