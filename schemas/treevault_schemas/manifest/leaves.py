"""The rows of a manifest, turned into leaves. They may come from anyone."""

from collections.abc import Iterator
from itertools import repeat

from treevault_schemas.chunks.chunk import (
    CHUNK_SIZE,
    MAX_OFFSET,
    SMALL_LEAF,
    Chunk,
    check_pack,
    decode_chunk,
)
from treevault_schemas.errors import InvalidInput
from treevault_schemas.manifest.files import file_form
from treevault_schemas.manifest.layouts import LayoutReader, is_rows
from treevault_schemas.tree.arrays import (
    Array,
    Chunks,
    Form,
    Shard,
    Sharded,
    decode_form,
    decode_shape,
)
from treevault_schemas.tree.nodes import Tree
from treevault_schemas.tree.scalars import Json, decode_scalar, is_text
from treevault_schemas.tree.shards import check_cover
from treevault_schemas.tree.types import Types, check_scalar

_Axes = tuple[tuple[tuple[str, int], ...], tuple[tuple[str, ...], ...]]
_SPEC = "a spec lists, for each axis of the array, names from the mesh"


class Rows:
    """Turns rows into leaves, one after the other."""

    def __init__(self, data: Json, types: Types, partial: bool, layouts: LayoutReader) -> None:
        self.layouts = layouts
        self.rows, self.types, self.partial = data["leaves"], types, partial
        self.forms = [(form, form.nbytes) for form in map(decode_form, data["forms"])]
        self.packs = [pack if pack == "" else check_pack(pack) for pack in data["packs"]]
        self.chunks, self.taken = data["chunks"], 0
        self.read: list[Tree] = []
        self._axes: dict[str, _Axes] = {}

    def file(self, size: Json) -> Array:
        if not _is_index(size, 2**63):
            raise InvalidInput("a file's size is a whole number")
        return Array(file_form(size), self._take(size))

    def by_rank(self, rows: Json) -> dict[Array, list[Array]]:
        found = {}
        row: Json
        for row in rows if type(rows) is list else [None]:
            is_pair = (
                type(row) is list and len(row) == 2 and _is_index(row[1], len(self.chunks) + 1)
            )
            array = self.read[row[0]] if is_pair and _is_index(row[0], len(self.read)) else None
            if type(array) is not Array or type(array.data) is not tuple or not array.data:
                raise InvalidInput("by_rank lists the leaf numbers of unsharded arrays, and counts")
            found[array] = [Array(array.form, self._take(array.form.nbytes)) for _ in range(row[1])]
        return found

    def leaves(self) -> Iterator[Tree]:
        """Yield a leaf for each row. Asking for one more is an error."""
        small, forms = _small_chunks(self.chunks, self.packs), self.forms
        for row in self.rows:
            # Where the leaves are many, most are one small chunk, and those were checked together.
            if (
                type(row) is list
                and len(row) == 1
                and type(number := row[0]) is int
                and 0 <= number < len(forms)
                and (chunk := small.get(self.taken))
                and chunk.size == forms[number][1]
            ):
                self.taken += 1
                leaf = Array(forms[number][0], (chunk,))
            else:
                leaf = self._leaf(row)
            self.read.append(leaf)
            yield leaf
        raise InvalidInput(f"the treespec has more leaves than the {len(self.rows)} given")

    def _leaf(self, row: Json) -> Tree:
        if type(row) is list:
            if not (0 < len(row) <= 2 and _is_index(row[0], len(self.forms))):
                raise InvalidInput("an array's row starts with an index into forms")
            form, nbytes = self.forms[row[0]]
            return Array(form, self._sharded(form, row[1]) if row[1:] else self._take(nbytes))
        if type(row) is dict and "$tie" in row:
            if (
                not _is_index(row["$tie"], len(self.read))
                or type(self.read[row["$tie"]]) is not Array
            ):
                raise InvalidInput("a tie gives the number of an earlier leaf that is an array")
            return self.read[row["$tie"]]
        value = decode_scalar(row)
        check_scalar(value, self.types)
        return value

    def _take(self, nbytes: int) -> Chunks:
        first, count = self.taken, -(-nbytes // CHUNK_SIZE)
        self.taken += count
        if self.taken > len(self.chunks):
            raise InvalidInput(f"its {nbytes} bytes need {count} chunks, and fewer are left")
        if count == 1:
            return (decode_chunk(self.chunks[first], nbytes, self._pack),)
        sizes = (min(CHUNK_SIZE, nbytes - number * CHUNK_SIZE) for number in range(count))
        rows = zip(self.chunks[first : self.taken], sizes, strict=True)
        return tuple([decode_chunk(row, size, self._pack) for row, size in rows])

    def _pack(self, index: Json) -> str:
        if not _is_index(index, len(self.packs)):
            raise InvalidInput("a chunk names its pack by an index into packs")
        return self.packs[index]

    def _sharded(self, form: Form, data: Json) -> Sharded:
        data = data if type(data) is dict else {}
        mesh, spec, rows = data.get("mesh"), data.get("spec"), data.get("shards", [])
        if (text := repr((mesh, spec))) not in self._axes:  # Many arrays have the same.
            self._axes[text] = _decode_axes(mesh, spec)
        axes = self._axes[text]
        if len(axes[1]) > len(form.shape):
            raise InvalidInput(_SPEC)
        if "layout" in data:
            return Sharded(self.layouts.shards(form, data["layout"], data.get("number")), *axes)
        if not (is_rows(rows) and all(len(row) == 2 for row in rows)):
            raise InvalidInput("a shard gives its start and its shape")
        boxes = [(decode_shape(row[0]), decode_shape(row[1])) for row in rows]
        if not self.partial:
            check_cover(form.shape, boxes)
        shards = [
            Shard(start, shape, self._take(form._replace(shape=shape).nbytes))
            for start, shape in boxes
        ]
        return Sharded(tuple(shards), *axes)


def _small_chunks(rows: list[Json], packs: list[str]) -> dict[int, Chunk]:
    """Decode the small chunks that are stored as they are, by number, a column at a time.

    If any of them is malformed this gives none, and `decode_chunk` finds the cause.
    """
    numbers = [
        number
        for number, row in enumerate(rows)
        if type(row) is list and len(row) == 4 and type(row[0]) is str and len(row[0]) == 32
    ]
    if not numbers:
        return {}
    hashes, indexes, offsets, sizes = zip(*map(rows.__getitem__, numbers), strict=True)
    bounds = (indexes, 0, len(packs)), (offsets, 0, MAX_OFFSET), (sizes, 1, SMALL_LEAF)
    not_hex = "".join(hashes).encode(errors="replace").translate(None, b"0123456789abcdef")
    if not_hex or not all(
        set(map(type, column)) == {int} and low <= min(column) and max(column) < end
        for column, low, end in bounds
    ):
        return {}
    fields = zip(hashes, sizes, map(packs.__getitem__, indexes), offsets, sizes, repeat(None))
    return dict(zip(numbers, map(tuple.__new__, repeat(Chunk), fields), strict=False))


def _decode_axes(mesh: Json, spec: Json) -> _Axes:
    if not (is_rows(mesh) and is_rows(spec)):
        raise InvalidInput("a sharded leaf has a mesh, a spec and shards, each a list of lists")
    if not all(
        len(axis) == 2 and type(axis[0]) is str and is_text(axis[0]) and _is_index(axis[1], 2**63)
        for axis in mesh
    ):
        raise InvalidInput("each axis of a mesh is [name, size]")
    names = {name for name, _ in mesh}
    if not all(type(name) is str and name in names for axis in spec for name in axis):
        raise InvalidInput(_SPEC)
    return tuple((name, size) for name, size in mesh), tuple(map(tuple, spec))


def _is_index(value: Json, length: int) -> bool:
    return type(value) is int and 0 <= value < length
