"""The arrays of one load. Each is asked for while the tree is checked, and read only afterwards."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from treevault.loading.overlaps import Span, Written, conflicts, overlapping
from treevault.objects.adapters import adapter, framework_named
from treevault.objects.codecs import Destination, Framework
from treevault.objects.dense import Dense
from treevault.transfer.boxes import Selection, Slices, pieces, view
from treevault.transfer.held import whole_reads
from treevault.transfer.plan import Sink, Target
from treevault.transfer.reader import Reader
from treevault.transfer.sources import as_raw, bytes_of
from treevault_schemas.chunks.chunk import CHUNK_SIZE, hash_of
from treevault_schemas.errors import TreeMismatch
from treevault_schemas.limits import KiB, MiB
from treevault_schemas.tree.arrays import Array, Form
from treevault_schemas.tree.dtypes import NDArray, numpy_dtype
from treevault_schemas.tree.nodes import Tree

Values: TypeAlias = Array | NDArray | str
"""A stored array; or values in memory, of which one item may stand for all, such as a zero; or the
hash of values in memory that have been written and freed."""

_STAGED_BYTES = 96 * MiB
"""So much host memory may wait to move to a device."""
_OVERHEAD_BYTES = 16 * KiB
"""What each array counts for besides, since the views of very many small ones add up."""


class Computed(NamedTuple):
    """What `transform=` has returned in place of a stored array."""

    form: Form
    values: NDArray


@dataclass(eq=False, slots=True)
class PendingArray:
    """One array that the load will fill. Calling it after the read returns the array."""

    values: Values
    form: Form
    """The form of the resulting array, which need not be the stored one."""
    prepare: Callable[[Any], Destination]
    """Gives the memory, given `like`. Arrays of one form share the function, to save memory."""
    like: Any
    result: Any = None

    def __call__(self) -> Any:
        return self.result


class PendingArrays:
    """All the arrays of one load, with the ties between them."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._pending: list[PendingArray] = []
        self._tied: dict[Hashable, PendingArray] = {}
        self._overwritten: dict[Hashable, tuple[PendingArray, str]] = {}
        self._allocators: dict[Form, Callable[[Any], Destination]] = {}
        self._forms: dict[Form, Form] = {}
        self._spans: dict[PendingArray, Span] = {}
        """The memory of the overwritten arrays that are known to be dense."""
        self.deferred: list[Tree] = []
        """What a module's own loading code may read later, while the tree is built."""
        self.touched = False
        """Whether writing into the program's own arrays has begun."""

    @property
    def nbytes(self) -> int:
        forms = Counter(each.form for each in self._pending if type(each.values) is Array)
        return sum(form.nbytes * count for form, count in forms.items())

    def allocator(self, form: Form, like: Any = None) -> Callable[[Any], Destination]:
        """Check that such an array can be made, and return the function that makes one."""
        if form.framework == "bytes":
            return partial(_bytes_destination, form)
        known = self._allocators.get(form)
        if like is not None or known is None:
            framework = framework_named(form.framework)
            framework.check(form, like, self._device)
            if known is None:
                known = partial(framework.allocate, form, device=self._device)
                self._allocators[form] = known
        return known

    def new(
        self, values: Values, form: Form, like: Any = None, owner: Hashable = None
    ) -> Callable[[], Any]:
        """Ask for a new array. Those that were saved tied and have one `owner` share memory."""
        prepare = self.allocator(form, like)
        # JAX programs share arrays freely, since none can change. Elsewhere that would be a tie.
        if type(values) is not Array or values.form.framework == "jax" != form.framework:
            return self._add(values, form, prepare, like)
        placement = None if like is None else framework_named(form.framework).placement(like)
        origin = (
            values if values.form.memory is None else (values.form.memory, values.fingerprint())
        )
        key = (origin, _memory_layout(form), placement, owner)
        if (twin := self._tied.get(key)) is None:
            twin = self._tied[key] = self._add(values, form, prepare, like)
        elif twin.form != form:
            return lambda: framework_named(form.framework).alias(twin.result, form)
        return twin

    def overwrite(
        self, values: Values, form: Form, existing: Any, framework: Framework, path: str
    ) -> Callable[[], Any]:
        """Fill an array that exists."""
        framework.check(form, existing, None)
        identity = framework.identity(existing) or object()
        return self._overwrite(
            identity, PendingArray(values, form, framework.overwrite, existing), path
        )

    def overwrite_dense(
        self, values: Array, dense: Dense, existing: Any, framework: Framework, path: str
    ) -> Callable[[], Any]:
        """Do as `overwrite`, for an array whose memory is known without asking the framework."""
        pending = PendingArray(values, dense.form, framework.overwrite, existing)
        start = dense.address_of(existing)
        self._spans[pending] = span = dense.form.device or "cpu", start, start + dense.nbytes, False
        return self._overwrite((span, dense.form[:2]), pending, path)

    def _overwrite(self, identity: Hashable, new: PendingArray, path: str) -> Callable[[], Any]:
        first, first_path = self._overwritten.setdefault(identity, (new, path))
        if first is new:
            self._pending.append(new)
        elif not _equal(first.values, new.values):
            raise TreeMismatch(
                f"it is tied to {first_path} in the target, but their saved values differ"
            )
        return first if first.like is new.like else lambda: new.like

    def conflicts(self, reader: Reader) -> list[tuple[str, str]]:
        """List (path, cause) for each target that another would overwrite with other values."""

        def written(pending: PendingArray, path: str) -> Written | None:
            is_due = pending.form.nbytes and type(pending.values) is not str
            region = adapter(pending.form.framework).region_of(pending.like) if is_due else None
            fill = partial(self._try_out, reader, pending)
            return region and Written(path, pending.form, region, fill)

        targets, spans = [], []
        for pending, path in self._overwritten.values():
            if span := self._spans.get(pending) or ((w := written(pending, path)) and w.span()):
                targets.append((pending, path))
                spans.append(span)
        groups = ([written(*targets[number]) for number in group] for group in overlapping(spans))
        return [fault for group in groups for fault in conflicts(list(filter(None, group)))]

    def free_computed(self, write: bool) -> None:
        """Free the values that are in memory. Without `write` the load is going to fail."""
        for pending in self._pending:
            if isinstance(values := pending.values, np.ndarray) and values.ndim:
                if write:
                    self.touched |= bool(self._overwritten)
                    destination = pending.prepare(pending.like)
                    fill_from(values, destination, pending.form)
                    pending.result = destination.finish()
                pending.values = _digest(values)

    def reads(self) -> Iterator[tuple[Target, bool]]:
        """List what a load will read, each with whether its memory is the program's own."""
        overwritten = {pending for pending, _ in self._overwritten.values()}
        for pending in self._pending:
            if isinstance(values := pending.values, Array):
                destination = pending.prepare(pending.like)
                is_own = pending in overwritten and not destination.staged
                for out, selection in destination.parts:
                    yield target(values, pending.form.dtype, out, selection), is_own
        yield from whole_reads(saved for saved in self.deferred if type(saved) is Array)

    def read(self, reader: Reader) -> None:
        self.touched |= bool(self._overwritten)
        waiting = (pending for pending in self._pending if type(pending.values) is not str)
        while True:
            unfinished: list[tuple[PendingArray, Callable[[], Any]]] = []
            reader.fill(_targets(waiting, unfinished))
            if not unfinished:
                return
            for pending, finish in unfinished:
                pending.result = finish()

    def _try_out(self, reader: Reader, pending: PendingArray, scratch: NDArray) -> None:
        if isinstance(pending.values, Array):
            reader.fill([target(pending.values, pending.form.dtype, scratch, None)])
        elif isinstance(pending.values, np.ndarray):
            fill_from(pending.values, Destination(((scratch, None),), object), pending.form)

    def _add(
        self, values: Values, form: Form, prepare: Callable[[Any], Destination], like: Any
    ) -> PendingArray:
        shared = self._forms.setdefault(form, form)  # One copy does for many arrays.
        self._pending.append(PendingArray(values, shared, prepare, like))
        return self._pending[-1]


@lru_cache(maxsize=1024)
def _memory_layout(form: Form) -> Form:
    """Drop the flags in which arrays on the same memory may differ."""
    return form._replace(requires_grad=False, parameter=False, attributes=None, memory=None)


def _targets(
    arrays: Iterator[PendingArray], unfinished: list[tuple[PendingArray, Callable[[], Any]]]
) -> Iterator[Target]:
    """Prepare one array after the other, until enough memory is waiting for a device."""
    staged = 0
    for pending in arrays:
        destination, values = pending.prepare(pending.like), pending.values
        unfinished.append((pending, destination.finish))
        if isinstance(values, Array):
            for out, selection in destination.parts:
                yield target(values, pending.form.dtype, out, selection)
        elif isinstance(values, np.ndarray):
            fill_from(values, destination, pending.form)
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


def fill_from(values: NDArray, destination: Destination, form: Form) -> None:
    """Copy values that are in memory, and have the form's dtype, into a destination."""
    for out, selection in destination.parts if values.itemsize else ():
        part = np.broadcast_to(values, form.shape)
        if selection is not None:
            part = view(part, (slice(axis.start, axis.stop) for axis in selection))
        for piece in pieces(part.shape, CHUNK_SIZE // values.itemsize):
            _assign(out, piece, view(part, piece))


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


def _bytes_destination(form: Form, like: Any) -> Destination:
    array = np.empty(form.shape, np.uint8)
    return Destination(((array, None),), array.tobytes, array.nbytes)


def _equal(first: Values, second: Values) -> bool:
    if isinstance(first, Array) and isinstance(second, Array):
        return first is second or first.same_bytes(second)
    return Array not in (type(first), type(second)) and _digest(first) == _digest(second)


def _digest(values: Any) -> str:
    return values if type(values) is str else hash_of(bytes_of(values))
