"""The part of a checkpoint that is being written out, and its arrays' bytes."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from treevault.transfer.boxes import Selection, boxes_between, parse_slice, shape_of, whole
from treevault.transfer.plan import Target
from treevault.transfer.reader import Reader
from treevault_schemas.chunks.chunk import CHUNK_SIZE, SMALL_LEAF, Buffer
from treevault_schemas.errors import InvalidInput, TooLarge
from treevault_schemas.limits import GiB, MiB
from treevault_schemas.runs.kept import locate_kept
from treevault_schemas.tree.arrays import Array, Form, Sharded
from treevault_schemas.tree.dtypes import numpy_dtype
from treevault_schemas.tree.nodes import Tree, form_of

_BATCH_BYTES = 8 * MiB
_BATCH_ARRAYS = 4096
_FREE_ZEROS, _ZEROS_PER_BYTE = 16 * GiB, 16
"""Zeros cost nothing to declare, so their bytes are bounded by those that the checkpoint stores."""


class View:
    """What a reply or a file holds. `tree` is the subtree at `path`, or a slice of the array."""

    def __init__(self, reader: Reader, path: str, slice: str | None) -> None:
        self.path, self.types, self._reader = path, reader.content.types, reader
        self.tree: Tree = locate_kept(reader.checkpoint, reader.content.tree, path)[1]
        self._slices: dict[Array, tuple[Array, Selection]] = {}
        self._zeros: set[Array] = set()
        self._zeros_size = 0
        self._most_zeros = _FREE_ZEROS + _ZEROS_PER_BYTE * reader.content.nbytes
        if slice is not None:
            self.tree = self._slice(self.tree, slice)

    def zeros(self, form: Form, path: str) -> Array:
        """An array that reads as the bytes of a Zero."""
        self._zeros_size += form.nbytes
        if self._zeros_size > self._most_zeros:
            raise TooLarge.at(
                path,
                f"with this Zero of {form}, the zeros pass {self._most_zeros} "
                "bytes; json and msgpack keep a whole Zero symbolic",
            )
        array = Array(form, ())
        self._zeros.add(array)
        return array

    def contents(self, arrays: Iterable[Array]) -> Iterator[Iterable[Buffer]]:
        """Give the verified bytes of each array in turn. Small ones are read many at a time."""
        batch: list[Array] = []
        size = 0
        for array in arrays:
            nbytes = array.form.nbytes
            if small := nbytes < SMALL_LEAF and self._is_stored_whole(array):
                batch.append(array)
                size += nbytes
            if not small or size >= _BATCH_BYTES or len(batch) >= _BATCH_ARRAYS:
                yield from self._read_small(batch, size)
                batch, size = [], 0
            if not small:
                yield self._stream(array)
        yield from self._read_small(batch, size)

    def between(self, array: Array, start: int, stop: int) -> Iterator[Buffer]:
        """Read the bytes of an array from `start` up to `stop`, which may split its items."""
        if array in self._zeros:
            yield from _zero_bytes(stop - start)
            return
        stored, selection = self._slices.get(array) or (array, whole(array.form.shape))
        width = numpy_dtype(array.form.dtype).itemsize
        first, end = start // width, -(-stop // width)
        # Split at the first chunk boundary, so that no chunk is read twice.
        aligned = min(end, first + -first * width % CHUNK_SIZE // width)
        shape, at = shape_of(selection), first * width
        for box in (*boxes_between(shape, first, aligned), *boxes_between(shape, aligned, end)):
            part = tuple(axis[b.start : b.stop] for axis, b in zip(selection, box, strict=True))
            for buffer in self._reader.stream(stored, part):
                yield buffer[max(0, start - at) : max(0, stop - at)]
                at += len(buffer)

    def fingerprint(self, array: Array) -> str:
        """A text that differs whenever the bytes of the array differ."""
        stored, selection = self._slices.get(array, (array, None))
        return f"{stored.form} {selection} {'' if array in self._zeros else stored.fingerprint()}"

    def _is_stored_whole(self, array: Array) -> bool:
        return not (type(array.data) is Sharded or array in self._zeros or array in self._slices)

    def _read_small(self, batch: Sequence[Array], size: int) -> Iterator[Iterable[Buffer]]:
        memory = np.empty(size, np.uint8)
        targets, start = [], 0
        for array in batch:
            end = start + array.form.nbytes
            targets.append((array, memory[start:end]))
            start = end
        if size:
            self._reader.fill(Target(array, out) for array, out in targets if out.size)
        return ((out.data,) for _, out in targets)

    def _stream(self, array: Array) -> Iterator[Buffer]:
        if array in self._zeros:
            return _zero_bytes(array.form.nbytes)
        return self._reader.stream(*self._slices.get(array, (array, None)))

    def _slice(self, tree: Tree, text: str) -> Array:
        form = form_of(tree)
        try:
            if form is None:
                raise InvalidInput("this is no array, so it has no slices; give an array's path")
            selection, shape = parse_slice(text, form.shape)
        except InvalidInput as error:
            raise InvalidInput.at(self.path, str(error)) from None
        framework = "numpy" if form.framework == "bytes" else form.framework
        form = form._replace(shape=shape, framework=framework, order=None, scalar=False)
        if type(tree) is not Array:
            return self.zeros(form, self.path)
        array = Array(form, ())
        self._slices[array] = tree, selection
        return array


def _zero_bytes(size: int) -> Iterator[Buffer]:
    zeros = memoryview(bytes(min(size, CHUNK_SIZE)))
    return (zeros[: size - start] for start in range(0, size, CHUNK_SIZE))


def gather(buffers: Iterable[Buffer]) -> Iterator[Buffer]:
    """Join runs of short buffers. Long ones are not copied.

    >>> list(gather([b"[1", b",2", b"]"]))
    [b'[1,2]']
    """
    held = bytearray()
    for buffer in buffers:
        long = len(buffer) >= 4 * SMALL_LEAF
        if not long:
            held += buffer
        if held and (long or len(held) >= MiB):
            yield bytes(held)
            held.clear()
        if long:
            yield buffer
    if held:
        yield bytes(held)
