"""A checkpoint read as if its floating-point arrays had been saved in another dtype."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from treevault.adapters.casts import cast_name, cast_values, recast
from treevault.transfer.boxes import Selection, shape_of
from treevault.transfer.plan import Target
from treevault.transfer.reader import Reader
from treevault.transfer.sources import as_raw, bytes_of
from treevault_schemas.errors import Damaged
from treevault_schemas.tree.arrays import Array, Form
from treevault_schemas.tree.dtypes import NDArray, numpy_dtype


def cast(reader: Reader, dtype: Any) -> Reader:
    """Return a reader that casts to `dtype`: a name, or a dtype of torch, JAX or NumPy."""
    return reader if dtype is None else CastReader(reader, cast_name(dtype))


class CastReader(Reader):
    """Shares the lease of the reader that it wraps, and needs no closing of its own."""

    def __init__(self, reader: Reader, dtype: str) -> None:
        vars(self).update(vars(reader))
        self._reader, self._dtype = reader, dtype
        self._casts: dict[Array, Array] = {}
        self.content = replace(
            reader.content, tree=recast(reader.content.tree, dtype, self._cast_array)
        )
        self._originals = {new: old for old, new in self._casts.items()}

    def fill(self, targets: Iterable[Target], in_place: bool = False) -> None:
        reads, pending = [], []
        for target in targets:
            if original := self._originals.get(target.array):
                shape = shape_of(target.selection) if target.selection else original.form.shape
                values = np.empty(shape, numpy_dtype(original.form.dtype))
                pending.append((original, values, target.out))
                target = Target(original, values, target.selection)
            reads.append(target)
        super().fill(reads)
        for original, values, out in pending:
            assert isinstance(out, np.ndarray)
            if out.flags.c_contiguous:
                bytes_of(out)[:] = bytes_of(self._cast(original, values))
            else:
                as_raw(out)[...] = as_raw(self._cast(original, values))

    def stream(self, array: Array, selection: Selection | None = None) -> Iterator[memoryview]:
        original = self._originals.get(array, array)
        for buffer in super().stream(original, selection):
            if original is not array:
                values = np.frombuffer(buffer, numpy_dtype(original.form.dtype))
                buffer = bytes_of(self._cast(original, values))
            yield buffer

    def damage(self, arrays: list[Array]) -> Damaged:
        return self._reader.damage(arrays)

    def _cast(self, original: Array, values: NDArray) -> NDArray:
        return cast_values(values, original.form.framework, self._dtype)

    def _cast_array(self, array: Array, form: Form) -> Array:
        return self._casts.setdefault(array, Array(form, array.data))
