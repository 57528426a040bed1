"""The arrays of one load. Each is asked for while the tree is checked, and read only afterwards."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from treevault.loading.overlaps import Written, conflicts
from treevault.objects.adapters import adapter, framework_named
from treevault.objects.codecs import Destination, Framework
from treevault.transfer.boxes import Selection, Slices, pieces, shape_of, view
from treevault.transfer.plan import Sink, Target
from treevault.transfer.reader import Reader
from treevault.transfer.sources import as_raw
from treevault_schemas.chunks.chunk import CHUNK_SIZE
from treevault_schemas.errors import TreeMismatch
from treevault_schemas.limits import KiB, MiB
from treevault_schemas.tree.arrays import Array, Form
from treevault_schemas.tree.dtypes import NDArray, numpy_dtype

Values: TypeAlias = Array | NDArray
"""A stored array, or one item that stands for all, such as a zero."""

_STAGED_BYTES = 96 * MiB
"""So much host memory may wait to move to a device."""
_OVERHEAD_BYTES = 16 * KiB
"""What each array counts for besides, since the views of very many small ones add up."""


@dataclass(eq=False, slots=True)
class PendingArray:
    """One array that the load will fill. Calling it after the read returns the array."""

    values: Values
    form: Form
    """The form of the resulting array, which need not be the stored one."""
    prepare: Callable[[Any], Destination]
    """Gives the memory, given `like`. PendingArrays of one form share it, since closures add up."""
    like: Any
    result: Any = None

    def __call__(self) -> Any:
        return self.result


class PendingArrays:
    def __init__(self, device: Any) -> None:
        self._device = device
        self._pending: list[PendingArray] = []
        self._tied: dict[Hashable, PendingArray] = {}
        self._overwritten: dict[Hashable, tuple[PendingArray, str]] = {}
        self._allocators: dict[Form, Callable[[Any], Destination]] = {}
        self._forms: dict[Form, Form] = {}
        self._overlap = False

    @property
    def nbytes(self) -> int:
        return sum(
            pending.form.nbytes for pending in self._pending if type(pending.values) is Array
        )

    @property
    def overwrites(self) -> bool:
        return bool(self._overwritten)

    def new(
        self, values: Values, form: Form, like: Any = None, owner: Hashable = None
    ) -> Callable[[], Any]:
        """Ask for a new array. Those that were saved tied and have one `owner` share memory."""
        if form.framework == "bytes":
            return self._add(values, form, _bytes_destination, form)
        framework = framework_named(form.framework)
        if like is not None or form not in self._allocators:
            framework.check(form, like, self._device)
        prepare = self._allocators.setdefault(
            form, partial(framework.allocate, form, device=self._device)
        )
        # JAX programs share arrays freely, since none can change. Elsewhere that would be a tie.
        if type(values) is not Array or (values.form.framework == "jax" != form.framework):
            return self._add(values, form, prepare, like)
        origin = (
            values if values.form.memory is None else (values.form.memory, values.fingerprint())
        )
        # Only flags may differ between arrays that share memory.
        layout = form._replace(requires_grad=False, parameter=False, attributes=None, memory=None)
        placement = None if like is None else framework.placement(like)
        key = (origin, self._shared(layout), placement, owner)
        twin = self._tied.get(key)
        if twin is None:
            twin = self._tied[key] = self._add(values, form, prepare, like)
        return twin if twin.form == form else lambda: framework.alias(twin.result, form)

    def overwrite(
        self, values: Values, form: Form, existing: Any, framework: Framework, path: str
    ) -> Callable[[], Any]:
        """Fill an array that exists."""
        framework.check(form, existing, None)
        identity = framework.identity(existing) or object()
        if identity not in self._overwritten:
            self._overwritten[identity] = (
                self._add(values, form, framework.overwrite, existing),
                path,
            )
        elif not _equal(self._overwritten[identity][0].values, values):
            raise TreeMismatch(
                f"it is tied to {self._overwritten[identity][1]} in the target, "
                "but their saved values differ"
            )
        pending = self._overwritten[identity][0]
        return pending if pending.like is existing else lambda: existing

    def conflicts(self, reader: Reader) -> list[tuple[str, str]]:
        """List (path, cause) for each target that another would overwrite with other values."""
        return list(
            conflicts(
                Written(path, pending.form, region, partial(self._try_out, reader, pending))
                for pending, path in self._overwritten.values()
                if pending.form.nbytes
                and (region := adapter(pending.form.framework).region_of(pending.like))
            )
        )

    def read(self, reader: Reader) -> None:
        # Patches that were applied to overlapping targets would be applied twice.
        lasting = (
            {pending for pending, _ in self._overwritten.values()}
            if reader.held and not self._overlap
            else set()
        )
        self._read(
            reader, (pending for pending in self._pending if pending in lasting), in_place=True
        )
        self._read(
            reader, (pending for pending in self._pending if pending not in lasting), in_place=False
        )

    def _read(self, reader: Reader, waiting: Iterator[PendingArray], in_place: bool) -> None:
        while True:
            unfinished: list[tuple[PendingArray, Callable[[], Any]]] = []
            reader.fill(_targets(waiting, unfinished), in_place)
            if not unfinished:
                return
            for pending, finish in unfinished:
                pending.result = finish()

    def _try_out(self, reader: Reader, pending: PendingArray, scratch: NDArray) -> None:
        self._overlap = True
        if isinstance(pending.values, Array):
            reader.fill([target(pending.values, pending.form.dtype, scratch, None)])
        else:
            _spread(pending.values, scratch, pending.form, None)

    def _add(
        self, values: Values, form: Form, prepare: Callable[[Any], Destination], like: Any
    ) -> PendingArray:
        self._pending.append(PendingArray(values, self._shared(form), prepare, like))
        return self._pending[-1]

    def _shared(self, form: Form) -> Form:
        return self._forms.setdefault(form, form)


def _targets(
    arrays: Iterator[PendingArray], unfinished: list[tuple[PendingArray, Callable[[], Any]]]
) -> Iterator[Target]:
    """Prepare one pending after the other, until enough memory is waiting for a device."""
    staged = 0
    for pending in arrays:
        destination, values = pending.prepare(pending.like), pending.values
        unfinished.append((pending, destination.finish))
        for out, selection in destination.parts:
            if isinstance(values, Array):
                yield target(values, pending.form.dtype, out, selection)
            else:
                _spread(values, out, pending.form, selection)
        staged += destination.staged + _OVERHEAD_BYTES
        if staged >= _STAGED_BYTES:
            return


def target(array: Array, dtype: str, out: NDArray | Sink, selection: Selection | None) -> Target:
    """Aim a stored array at memory of this dtype, casting it on the way if it has another."""
    stored = array.form.dtype
    return Target(array, out if stored == dtype else _Cast(out, stored, dtype), selection)


def _assign(out: NDArray | Sink, index: Slices, values: NDArray) -> None:
    if isinstance(out, np.ndarray):
        view(as_raw(out), index)[...] = as_raw(values)
    else:
        out[index] = values


def _spread(item: NDArray, out: NDArray | Sink, form: Form, selection: Selection | None) -> None:
    if item.itemsize:
        for piece in pieces(
            form.shape if selection is None else shape_of(selection), CHUNK_SIZE // item.itemsize
        ):
            _assign(out, piece, item)


@dataclass(frozen=True)
class _Cast:
    """A Sink that converts each piece, so that a cast needs no second copy of the array."""

    out: NDArray | Sink
    stored: str
    wanted: str

    def __setitem__(self, index: Slices, values: NDArray) -> None:
        with np.errstate(all="ignore"):
            converted = values.view(numpy_dtype(self.stored)).astype(numpy_dtype(self.wanted))
        _assign(self.out, index, converted)


def _bytes_destination(form: Form) -> Destination:
    array = np.empty(form.shape, np.uint8)
    return Destination(((array, None),), array.tobytes, array.nbytes)


def _equal(first: Values, second: Values) -> bool:
    if isinstance(first, Array) and isinstance(second, Array):
        return first is second or first.same_bytes(second)
    return (
        not isinstance(first, Array)
        and not isinstance(second, Array)
        and first.tobytes() == second.tobytes()
    )
