"""The parts of a manifest: each lists the chunks of one rank's shards, and is read when needed.

A part is text with a line for each chunk: `hash pack offset stored`, and the same again for each
base. Its shards come in the order of their arrays' numbers and, within an array, of the layout.
"""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from treevault_schemas.chunks.chunk import (
    CHUNK_SIZE,
    MAX_PATCHES,
    SMALL_LEAF,
    Buffer,
    Chunk,
    decode_chunk,
    encode_chunk,
    hash_of,
    scratch,
)
from treevault_schemas.chunks.reading import Fetch, read_chunks
from treevault_schemas.errors import Damaged, InvalidInput
from treevault_schemas.tree.arrays import Chunks, Shape, Shard

Box = tuple[Shape, Shape]
"""The start and the shape of a shard."""
_LONGEST_LINE = 160 * (1 + MAX_PATCHES)
_PLAIN_LINE = re.compile(rb"([0-9a-f]{64}) ([0-9a-f]{48}) ([0-9]{1,11}) ([1-9][0-9]{0,6})")
"""This checks the usual line, that of a large chunk without a base, in one step."""
_BATCH_BYTES = CHUNK_SIZE // 2


class Part(NamedTuple):
    text: Chunks
    """Where its text is stored."""
    digest: str
    """The hash of its chunks' hashes, which does not depend on where those lie."""


def encode_part(chunks: Sequence[Chunk]) -> tuple[str, str]:
    r"""Return the text and the digest of the part with these chunks.

    >>> encode_part([Chunk("ab", 8, "p", 0, 3, Chunk("cd", 8, "q", 16, 8))])[0]
    'ab p 0 3 cd q 16 8\n'
    """
    text = "".join([f"{' '.join(map(str, encode_chunk(chunk)))}\n" for chunk in chunks])
    return text, digest_of(chunks)


def digest_of(chunks: Iterable[Chunk]) -> str:
    return hash_of("".join([chunk.hash for chunk in chunks]).encode())[:32]


@dataclass(frozen=True, eq=False)
class Layout:
    """The boxes of an array's shards, and the part that has each. Many arrays share one."""

    boxes: Sequence[Box]
    parts: Sequence[int]

    @cached_property
    def by_part(self) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        for index, part in enumerate(self.parts):
            found.setdefault(part, []).append(index)
        return found

    def touching(self, selection: Sequence[range]) -> list[int]:
        """List the boxes that reach between the first and the last index along every axis."""
        starts, ends = self._corners
        low, high = [axis.start for axis in selection], [axis.stop for axis in selection]
        return np.flatnonzero(((starts < high) & (ends > low)).all(1)).tolist()

    @cached_property
    def _corners(self) -> tuple[Any, Any]:
        boxes = np.array(self.boxes, np.int64).reshape(len(self.boxes), 2, len(self.boxes[0][0]))
        return boxes[:, 0], boxes.sum(1)


class _Lines(NamedTuple):
    """A part in memory. It stays text, which takes a fraction of what decoded chunks would."""

    text: memoryview
    starts: Any
    """The offset of each line, and of the end."""
    firsts: Any
    """The first line of each array."""


class ManifestParts:
    """All the parts of one manifest. Whoever decodes that gives them a `fetch`."""

    fetch: Fetch
    name = "the checkpoint"
    """What errors call the manifest's checkpoint."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self.arrays: dict[int, tuple[Layout, int]] = {}
        """The layout and the item size of each array, by its number. None is left out."""
        self._lines: dict[int, _Lines] = {}

    @cached_property
    def first_users(self) -> set[int]:
        """Pick for each layout the number of one array that has it."""
        return set({layout: number for number, (layout, _) in self.arrays.items()}.values())

    @cached_property
    def nbytes(self) -> int:
        return sum(chunk.size for part in self.parts for chunk in part.text)

    @property
    def working_bytes(self) -> int:
        """Estimate the memory that `each` needs, with the records of those chunks' packs."""
        largest = max(sum(chunk.size for chunk in part.text) for part in self.parts)
        return 12 * min(self.nbytes, _BATCH_BYTES + largest) + 2 * self.nbytes

    def shards(self, number: int, layout: Layout, itemsize: int) -> "PartedShards":
        """Register an array, and return its shards."""
        self.arrays[number] = layout, itemsize
        return PartedShards(self, number, layout, itemsize)

    def texts(self, parts: Iterable[int]) -> list[memoryview]:
        """Read and verify the text of each of these parts."""
        texts, reads = [], []
        for part in parts:
            chunks = self.parts[part].text
            texts.append(text := scratch(sum(chunk.size for chunk in chunks)))
            reads += [(c, text[n * CHUNK_SIZE :][: c.size]) for n, c in enumerate(chunks)]
        if read_chunks(self.fetch, reads):
            raise self._damaged("is gone or fails its hash")
        return texts

    def decode(self, part: int, text: Buffer) -> list[Chunk]:
        """Decode all the chunks of a part, and check them against its layouts and its digest."""
        sizes = [size for array in self._sizes(part) for size in array]
        *lines, rest = bytes(text).split(b"\n", len(sizes))
        if rest or len(lines) != len(sizes):
            raise InvalidInput(f"part {part} of a manifest needs {len(sizes)} lines")
        chunks = list(map(_decode_line, lines, sizes))
        if digest_of(chunks) != self.parts[part].digest:
            raise InvalidInput(f"part {part} of a manifest does not have its digest")
        return chunks

    def each(self) -> Iterator[list[Chunk]]:
        """Yield the chunks of all parts, a few thousand at a time. None of them is kept."""
        batch: list[int] = []
        size = 0
        for number, part in enumerate(self.parts):
            batch.append(number)
            size += sum(chunk.size for chunk in part.text)
            if size >= _BATCH_BYTES or number == len(self.parts) - 1:
                texts = zip(batch, self.texts(batch), strict=True)
                yield [chunk for item in texts for chunk in self.decode(*item)]
                batch, size = [], 0

    def load(self, parts: Iterable[int]) -> None:
        """Read those of these parts that are not in memory yet, all at once."""
        if absent := sorted(set(parts) - self._lines.keys()):
            for part, text in zip(absent, self.texts(absent), strict=True):
                starts = np.append(0, np.flatnonzero(np.frombuffer(text, np.uint8) == 10) + 1)
                firsts = np.array([0, *accumulate(map(len, self._sizes(part)))])
                if firsts[-1] != len(starts) - 1:
                    raise self._damaged("does not fit its shards")
                self._lines[part] = _Lines(text, starts, firsts)

    def chunks(self, part: int, number: int, skipped: int, sizes: Sequence[int]) -> Chunks:
        """Decode chunks of these sizes, from after the first `skipped` of an array in a part."""
        text, starts, firsts = self._lines[part]
        first = int(firsts[number]) + skipped
        lines = bytes(text[starts[first] : starts[first + len(sizes)]]).split(b"\n")
        return tuple(map(_decode_line, lines, sizes))

    def _sizes(self, part: int) -> list[list[int]]:
        """List for each array the sizes of its chunks in this part."""
        sizes = {
            (layout, itemsize): [
                size
                for index in layout.by_part.get(part, ())
                for size in chunk_sizes(layout.boxes[index][1], itemsize)
            ]
            for layout, itemsize in set(self.arrays.values())
        }
        return [sizes[self.arrays[number]] for number in range(len(self.arrays))]

    def _damaged(self, cause: str) -> Damaged:
        return Damaged(f"the manifest of {self.name} is damaged: a part of it {cause}")


@dataclass(frozen=True, eq=False)
class PartedShards(Sequence[Shard]):
    """The shards of one array, which read the parts that have them when they are asked for."""

    parts: ManifestParts
    number: int
    layout: Layout
    itemsize: int

    def __len__(self) -> int:
        return len(self.layout.boxes)

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        return list(self.take(chosen)) if type(chosen) is range else next(self.take([chosen]))

    def __iter__(self) -> Iterator[Shard]:
        return self.take(range(len(self)))

    def take(self, indexes: Sequence[int]) -> Iterator[Shard]:
        boxes, parts = self.layout.boxes, self.layout.parts
        self.parts.load(parts[index] for index in indexes)
        for index in indexes:
            before = (other for other in self.layout.by_part[parts[index]] if other < index)
            skipped = sum(len(chunk_sizes(boxes[other][1], self.itemsize)) for other in before)
            sizes = chunk_sizes(boxes[index][1], self.itemsize)
            yield Shard(*boxes[index], self.parts.chunks(parts[index], self.number, skipped, sizes))


def chunk_sizes(shape: Shape, itemsize: int) -> list[int]:
    whole, rest = divmod(math.prod(shape) * itemsize, CHUNK_SIZE)
    return [CHUNK_SIZE] * whole + [rest] * (rest > 0)


def packs_in(text: Buffer) -> set[str]:
    """Find the packs that the text of a part names."""
    return set(str(text, "ascii").split()[1::4])


def _decode_line(line: bytes, size: int) -> Chunk:
    if size >= SMALL_LEAF and (plain := _PLAIN_LINE.fullmatch(line)) and int(plain[4]) <= size:
        return Chunk(plain[1].decode(), size, plain[2].decode(), int(plain[3]), int(plain[4]))
    try:
        row: list[Any] = line[:_LONGEST_LINE].decode("ascii").split(" ")
        row[2::4], row[3::4] = map(int, row[2::4]), map(int, row[3::4])
    except ValueError:
        row = []
    return decode_chunk(row if len(line) <= _LONGEST_LINE else [], size)
