"""A checkpoint read as if its floating-point arrays had been saved in another dtype."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np

from treevault.adapters.composites import INTEGERS_WITH_SCALES, VALUES_WITH_PATTERN
from treevault.analysis.averaging.kinds import comes_from_last
from treevault.transfer.boxes import Selection, shape_of
from treevault.transfer.plan import Target
from treevault.transfer.reader import Reader
from treevault.transfer.sources import as_raw, bytes_of
from treevault_schemas.errors import Damaged, InvalidInput
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.dtypes import NDArray, is_floating, numpy_dtype
from treevault_schemas.tree.nodes import Node, Tree, form_of, zero_node
from treevault_schemas.tree.paths import entry

CastTo = Literal["bfloat16", "float16", "float32", "float64"]
DTYPES = get_args(CastTo)


def cast(reader: Reader, dtype: Any) -> Reader:
    """Return a reader that casts to `dtype`: a name, or a dtype of torch, JAX or NumPy."""
    if dtype is None:
        return reader
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if name not in DTYPES:
        raise InvalidInput(f"dtype is one of {', '.join(DTYPES)}, not {dtype!r:.80}")
    return CastReader(reader, name)


class CastReader(Reader):
    """Shares the lease of the reader that it wraps, and needs no closing of its own."""

    def __init__(self, reader: Reader, dtype: str) -> None:
        vars(self).update(vars(reader))
        self._reader, self._dtype = reader, dtype
        self._casts: dict[Array, Array] = {}
        self.content = replace(reader.content, tree=self._recast(reader.content.tree, ""))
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

    @np.errstate(all="ignore")
    def _cast(self, original: Array, values: NDArray) -> NDArray:
        # torch rounds twice, by way of float32. Narrow dtypes have no direct cast between them.
        if self._dtype != "float64" and (original.form.framework == "torch" or values.itemsize < 4):
            values = values.astype(np.float32, copy=False)
        return values.astype(numpy_dtype(self._dtype))

    def _recast(self, tree: Tree, path: str) -> Tree:
        if (form := form_of(tree)) is None:
            if type(tree) is not Node or tree.type in INTEGERS_WITH_SCALES | VALUES_WITH_PATTERN:
                return tree
            below = (self._recast(c, path + entry(tree, n)) for n, c in enumerate(tree.children))
            return replace(tree, children=list(below))
        # In bfloat16, torch's floating-point `step` could not count past 256.
        if form.dtype == self._dtype or not is_floating(form.dtype) or comes_from_last(path, form):
            return tree
        form = form._replace(dtype=self._dtype, big_endian=False)
        if type(tree) is not Array:
            return zero_node(form)
        return self._casts.setdefault(tree, Array(form, tree.data))
