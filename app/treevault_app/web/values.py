"""A window on the values of an array."""

from typing import NamedTuple

from treevault.analysis.batches import is_numeric, numbers
from treevault.transfer.boxes import parse_slice, whole
from treevault.transfer.reader import Reader
from treevault_app.display import number, printable
from treevault_schemas.arrays import Array
from treevault_schemas.dtypes import numpy_dtype
from treevault_schemas.limits import KiB

_ROWS, _COLUMNS, _CELL = 6, 6, 40


class Window(NamedTuple):
    slice: str
    """What is shown, in NumPy's indexing."""
    rows: list[tuple[str, list[str]]]
    """Each with its index."""
    columns: list[str]


def window(reader: Reader, array: Array, text: str) -> Window | None:
    """The first values of the slice `text`. None for an array that has none worth showing."""
    form = array.form
    selection = parse_slice(text, form.shape)[0] if text.strip() else whole(form.shape)
    if not form.nbytes or numpy_dtype(form.dtype).itemsize > 64 * KiB:
        return None
    axes = [axis for axis, taken in enumerate(selection) if len(taken) != 1][-2:]
    limits = dict(zip(axes, [_ROWS, _COLUMNS] if axes[1:] else [_ROWS * _COLUMNS], strict=False))
    selection = tuple(taken[: limits.get(axis, 1)] for axis, taken in enumerate(selection))
    values = reader.array(array, selection).reshape(-1)
    if is_numeric(form) and form.dtype != "bool":
        values = numbers(values, form.dtype)
    if values.dtype.kind == "U":  # Stored bytes may hold code points that a str cannot.
        texts = [v.tobytes().decode("utf-32-le", "replace") for v in values.reshape(-1, 1)]
        cells = [_short(repr(text.rstrip("\0"))) for text in texts]
    elif values.dtype.kind == "V":
        cells = [_short(value.tobytes().hex(" ")) for value in values]
    elif values.dtype.kind in "fc":
        cells = [number(value) for value in values.tolist()]
    else:
        cells = [_short(str(value)) for value in values]

    indexes = selection[axes[0]] if axes else range(1)
    columns = [str(index) for index in selection[axes[1]]] if axes[1:] else []
    width = len(columns) or _COLUMNS
    rows = [
        (str(indexes[at // width if columns else at]), cells[at : at + width])
        for at in range(0, len(cells), width)
    ]
    return Window(", ".join(map(_index, selection)), rows, columns)


def _short(text: str) -> str:
    return printable(text if len(text) <= _CELL else text[: _CELL - 1] + "…")


def _index(taken: range) -> str:
    if len(taken) == 1:
        return str(taken[0])
    stop = taken.stop if taken.stop >= 0 else ""
    return f"{taken.start}:{stop}" + (f":{taken.step}" if taken.step != 1 else "")
