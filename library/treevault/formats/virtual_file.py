"""A file that exists only as a plan: its size is known, and any range of it can be read."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain

from treevault.formats.view import View, gather
from treevault.transfer.reader import Reader
from treevault_schemas.chunks.chunk import Buffer, hash_of
from treevault_schemas.tree.arrays import Array


class VirtualFile:
    """The bytes of `head`, then each array's bytes. It can be read while its reader is open."""

    def __init__(self, view: View, head: bytes, arrays: Sequence[Array] = ()) -> None:
        self._view, self._head, self.arrays = view, head, arrays
        self.size = len(head) + sum(array.form.nbytes for array in arrays)

    def __iter__(self) -> Iterator[Buffer]:
        return self.stream()

    @cached_property
    def digest(self) -> str:
        """A hash, made without reading an array, that differs whenever the bytes differ."""
        marks = [hash_of(self._head)]
        marks += [hash_of(self._view.fingerprint(array).encode()) for array in self.arrays]
        return hash_of("".join(marks).encode())

    def stream(self, start: int = 0, stop: int | None = None) -> Iterator[Buffer]:
        """Give the verified bytes from `start` up to `stop`, reading only their chunks."""
        return gather(self._between(start, self.size if stop is None else min(stop, self.size)))

    def _between(self, start: int, stop: int) -> Iterator[Buffer]:
        yield memoryview(self._head)[start:stop]
        whole: list[Array] = []
        end = len(self._head)
        for array in self.arrays:
            begin, end = end, end + array.form.nbytes
            if begin >= stop:
                break
            if start <= begin and end <= stop:
                whole.append(array)
            elif end > start:
                yield from chain.from_iterable(self._view.contents(whole))
                whole = []
                yield from self._view.between(array, max(0, start - begin), min(stop, end) - begin)
        yield from chain.from_iterable(self._view.contents(whole))


def stored_file(reader: Reader, content: Array | bytes) -> VirtualFile:
    """Lay out a stored file, or bytes that are at hand."""
    view = View(reader, "", None)
    return (
        VirtualFile(view, content)
        if isinstance(content, bytes)
        else VirtualFile(view, b"", [content])
    )
