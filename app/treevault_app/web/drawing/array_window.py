"""A window on the values of an array."""

import math
from itertools import product
from typing import NamedTuple

from treevault.analysis.batches import is_numeric, numbers
from treevault.transfer.boxes import Selection, parse_slice, shape_of, whole
from treevault.transfer.reader import Reader
from treevault_app.display import exact, printable
from treevault_schemas.limits import KiB
from treevault_schemas.tree.arrays import Array, Form
from treevault_schemas.tree.dtypes import NDArray, numpy_dtype

_GLANCE, _ASKED = (6, 5), (32, 16)
"""The most rows and columns of a window: by default, and for a slice that was typed."""
_CELL = 60


class Window(NamedTuple):
    slice: str
    """The values that are shown, in NumPy's indexing."""
    rows: list[tuple[str, list[str]]]
    """Pairs of a row's index and its cells."""
    columns: list[str]
    shown: int
    selected: int


def window(reader: Reader, array: Array, text: str) -> Window | None:
    """Read the first values of the slice `text`. Empty arrays and huge items give None."""
    form = array.form
    selection = parse_slice(text, form.shape)[0] if text.strip() else whole(form.shape)
    if not form.nbytes or numpy_dtype(form.dtype).itemsize > 64 * KiB:
        return None
    selected = math.prod(shape_of(selection))
    if not selected:
        return Window(text, [], [], 0, 0)
    height, width = _ASKED if text.strip() else _GLANCE
    axes = [axis for axis, taken in enumerate(selection) if len(taken) > 1]
    if axes[1:]:
        selection = _clipped(selection, axes, height, width)
        columns = list(map(str, selection[axes[-1]]))
        indexes = product(*(selection[axis] for axis in axes[:-1]))
        labels, width = [", ".join(map(str, index)) for index in indexes], len(columns)
    else:
        selection = tuple(taken[: height * width] for taken in selection)
        columns, width = [], _GLANCE[1]
        labels = list(map(str, selection[axes[0]][::width])) if axes else [""]
    cells = _cells(reader.array(array, selection).reshape(-1), form)
    rows = [(label, cells[n * width : (n + 1) * width]) for n, label in enumerate(labels)]
    return Window(", ".join(map(_index, selection)), rows, columns, len(cells), selected)


def _clipped(selection: Selection, axes: list[int], height: int, width: int) -> Selection:
    """Fit a selection into the window: the last axis across, and the others down, inner first."""
    clipped = list(selection)
    clipped[axes[-1]] = selection[axes[-1]][:width]
    for axis in reversed(axes[:-1]):
        clipped[axis] = selection[axis][:height]
        height //= len(clipped[axis])
    return tuple(clipped)


def _cells(values: NDArray, form: Form) -> list[str]:
    if is_numeric(form) and form.dtype != "bool":
        return [exact(value).strip("()") for value in numbers(values, form.dtype)]
    if values.dtype.kind == "U":  # Stored bytes may hold code points that a str cannot.
        texts = [v.tobytes().decode("utf-32-le", "replace") for v in values.reshape(-1, 1)]
        return [_short(repr(text.rstrip("\0"))) for text in texts]
    if values.dtype.kind == "V":
        return [_short(value.tobytes().hex(" ")) for value in values]
    return [_short(str(value)) for value in values]


def _short(text: str) -> str:
    return printable(text if len(text) <= _CELL else text[: _CELL - 1] + "…")


def _index(taken: range) -> str:
    if len(taken) == 1:
        return str(taken[0])
    stop = taken.stop if taken.stop >= 0 else ""
    return f"{taken.start}:{stop}" + (f":{taken.step}" if taken.step != 1 else "")
