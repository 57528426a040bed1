"""The content of a checkpoint, and its JSON, the manifest.

That is a treespec, a row for each leaf, and a list of chunks. A row is a scalar,
`{"$tie": <leaf number>}`, `[form]`, or `[form, {"mesh": …, "spec": …, "shards": [[start, shape],
…]}]`, where `form` is an index into `forms`. Arrays, and then files, take their chunks from the
list in order. An array that a job's ranks saved has `"layout"` and `"number"` in place of
`"shards"`, and its chunks are in the manifest's parts.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from treevault_schemas.arrays import (
    Array,
    Chunks,
    Form,
    Shard,
    Sharded,
    decode_form,
    decode_shape,
    encode_form,
)
from treevault_schemas.chunks import (
    CHUNK_SIZE,
    Chunk,
    check_pack,
    decode_chunk,
    encode_chunk,
    hash_of,
)
from treevault_schemas.descriptions import Types, check_scalar, decode_types, encode_types
from treevault_schemas.errors import InvalidInput, TooLarge
from treevault_schemas.files import check_file_names, file_form
from treevault_schemas.layouts import LayoutReader, encode_layouts, encode_texts
from treevault_schemas.limits import DEFAULT_LIMITS, Limits
from treevault_schemas.nodes import Tree, leaves
from treevault_schemas.parts import PartedShards, Parts
from treevault_schemas.scalars import Json, decode_scalar, encode_scalar, is_text
from treevault_schemas.shards import check_cover
from treevault_schemas.strict_json import write_json
from treevault_schemas.treespec import decode_treespec, encode_treespec

_MEMBERS = {
    "treespec": list,
    "types": dict,
    "forms": list,
    "leaves": list,
    "files": dict,
    "packs": list,
    "chunks": list,
}


@dataclass(frozen=True)
class Content:
    """A tree of Nodes, scalars and Arrays, with a description of each type that it names."""

    tree: Tree
    types: Types = field(default_factory=dict)
    files: Mapping[str, Array] = field(default_factory=dict)
    """The files beside the tree, each as an array of bytes."""

    @cached_property
    def leaves(self) -> list[Tree]:
        return leaves(self.tree)

    @cached_property
    def arrays(self) -> list[Array]:
        """Tied ones once."""
        return list(dict.fromkeys([leaf for leaf in self.leaves if type(leaf) is Array]))

    @property
    def stored(self) -> list[Array]:
        """Its arrays, and then its files."""
        return [*self.arrays, *self.files.values()]

    @cached_property
    def parted(self) -> dict[Array, PartedShards]:
        """The arrays whose chunks stay in parts. Some of a manifest's arrays, or those of several
        manifests, have no parts of their own, and so list their chunks like any others."""
        sharded = {array: array.shards for array in self.arrays if type(array.data) is Sharded}
        found = {a: shards for a, shards in sharded.items() if type(shards) is PartedShards}
        origins = {shards.parts for shards in found.values()}
        numbers = {shards.number for shards in found.values()}
        whole = len(origins) == 1 and len(found) == len(numbers) == len(origins.pop().arrays)
        return found if whole else {}

    @property
    def parts(self) -> Parts | None:
        return next((shards.parts for shards in self.parted.values()), None)

    def chunks(self) -> list[Chunk]:
        return [chunk for array in self.stored for chunk in array.chunks()]

    def listed(self) -> list[Chunk]:
        """The chunks of its arrays and files, but for those that are in parts."""
        parted = self.parted
        return [chunk for array in self.stored if array not in parted for chunk in array.chunks()]

    @cached_property
    def nbytes(self) -> int:
        return sum(
            a.data[0].size if type(a.data) is tuple and len(a.data) == 1 else a.form.nbytes
            for a in self.arrays
        )

    @cached_property
    def digest(self) -> str:
        """Equal for the same treespec, leaves and files, wherever their chunks are stored."""
        hashes = "".join([chunk.hash for chunk in self.listed()])
        return hash_of(self.outline + hashes.encode())

    @cached_property
    def outline(self) -> bytes:
        """The manifest's text without its packs and chunks."""
        return dumps(_encode_outline(self))

    def place_inline(self, chunks: Sequence[Chunk]) -> None:
        """Put `chunks[offset]` in place of each chunk that has no pack yet."""

        def placed(data: Chunks) -> Chunks:
            return tuple([chunk if chunk.pack else _inline(chunk, chunks) for chunk in data])

        for array in self.stored:
            if array in self.parted:
                continue
            if isinstance(array.data, Sharded):
                shards = [shard._replace(data=placed(shard.data)) for shard in array.data.shards]
                array.data = replace(array.data, shards=tuple(shards))
            else:
                array.data = placed(array.data)


def _inline(chunk: Chunk, chunks: Sequence[Chunk]) -> Chunk:
    if chunk.offset >= len(chunks) or chunks[chunk.offset][:2] != chunk[:2]:
        raise InvalidInput(f"the chunk {chunk.hash} has no pack, and did not come with the commit")
    return chunks[chunk.offset]


def dumps(data: Json) -> bytes:
    """Strict, compact JSON in ASCII."""
    try:
        return write_json(_ENCODER, data)
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"a value is not strict JSON: {error}") from None


_ENCODER = json.JSONEncoder(allow_nan=False, check_circular=False, separators=(",", ":"))


def encode_content(content: Content) -> dict[str, Json]:
    """The manifest, as strict JSON.

    >>> encode_content(Content(2.5))["leaves"]
    [2.5]
    """
    return _encode_outline(content) | _encode_chunks(content)


def manifest_text(content: Content) -> bytes:
    """The same as `dumps(encode_content(content))`, without encoding the tree a second time."""
    return b"%s,%s" % (content.outline[:-1], dumps(_encode_chunks(content))[1:])


def _encode_chunks(content: Content) -> dict[str, Json]:
    packs: dict[str, int] = {}

    def number(pack: str) -> int:
        return packs.setdefault(pack, len(packs))

    chunks = [encode_chunk(chunk, number) for chunk in content.listed()]
    return {"packs": list(packs), "chunks": chunks} | encode_texts(content.parts)


def _encode_outline(content: Content) -> dict[str, Json]:
    forms: dict[Form, int] = {}
    first: dict[Array, int] = {}
    layouts, parts = encode_layouts(content.parts)

    def row(number: int, leaf: Tree) -> Json:
        if type(leaf) is not Array:
            return encode_scalar(leaf)
        if first.setdefault(leaf, number) != number:
            return {"$tie": first[leaf]}
        form, data = forms.setdefault(leaf.form, len(forms)), leaf.data
        if not isinstance(data, Sharded):
            return [form]
        mesh = {"mesh": list(map(list, data.mesh)), "spec": list(map(list, data.spec))}
        if (shards := content.parted.get(leaf)) is not None:
            return [form, mesh | {"layout": layouts[shards.layout], "number": shards.number}]
        return [form, mesh | {"shards": [[list(s.start), list(s.shape)] for s in data.shards]}]

    rows = [row(number, leaf) for number, leaf in enumerate(content.leaves)]
    return {
        "treespec": encode_treespec(content.tree, content.types),
        "types": encode_types(content.types),
        "forms": [encode_form(form) for form in forms],
        "leaves": rows,
        "files": {name: array.form.nbytes for name, array in content.files.items()},
    } | parts


def decode_content(
    data: Json, limits: Limits = DEFAULT_LIMITS, *, partial: bool = False
) -> Content:
    """The inverse of `encode_content`, for data from anyone: every record must fit its chunks.

    `partial` is for one rank's tree, whose shards need not cover their arrays. The content's
    `parts` are checked when they are read, for which the caller gives them a `fetch`.
    """
    if type(data) is not dict or any(type(data.get(n)) is not t for n, t in _MEMBERS.items()):
        raise InvalidInput(f"a manifest has the members {', '.join(_MEMBERS)}")
    types = decode_types(data["types"])
    reader = _Rows(data, types, partial, LayoutReader(data, limits))
    tree = decode_treespec(data["treespec"], types, reader.next, limits)
    if len(reader.read) < len(reader.rows):
        raise InvalidInput(
            f"the treespec has {len(reader.read)} leaves, but {len(reader.rows)} are given"
        )
    reader.layouts.finish()
    check_file_names(data["files"])
    files = {name: reader.file(size) for name, size in data["files"].items()}
    if reader.taken < len(data["chunks"]):
        raise InvalidInput("a manifest lists more chunks than its arrays and files have")
    content = Content(tree, types, files)
    if (nbytes := content.nbytes + sum(data["files"].values())) > limits.checkpoint_bytes:
        raise TooLarge(f"the checkpoint has {nbytes} bytes; the limit is {limits.checkpoint_bytes}")
    return content


class _Rows:
    """Turns rows into leaves, one after the other."""

    def __init__(self, data: Json, types: Types, partial: bool, layouts: LayoutReader) -> None:
        self.layouts = layouts
        self.rows, self.types, self.partial = data["leaves"], types, partial
        self.forms = [(form, form.nbytes) for form in map(decode_form, data["forms"])]
        self.packs = [pack if pack == "" else check_pack(pack) for pack in data["packs"]]
        self.chunks, self.taken = data["chunks"], 0
        self.read: list[Tree] = []

    def file(self, size: Json) -> Array:
        if not _is_index(size, 2**63):
            raise InvalidInput("a file's size is a whole number")
        return Array(file_form(size), self._take(size))

    def next(self) -> Tree:
        if len(self.read) == len(self.rows):
            raise InvalidInput(f"the treespec has more leaves than the {len(self.rows)} given")
        leaf = self._leaf(self.rows[len(self.read)])
        self.read.append(leaf)
        return leaf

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
        if not all(
            type(part) is list and all(type(i) is list for i in part) for part in (mesh, spec, rows)
        ):
            raise InvalidInput("a sharded leaf has a mesh, a spec and shards, each a list of lists")
        if not all(
            len(axis) == 2
            and type(axis[0]) is str
            and is_text(axis[0])
            and _is_index(axis[1], 2**63)
            for axis in mesh
        ):
            raise InvalidInput("each axis of a mesh is [name, size]")
        names = {name for name, _ in mesh}
        if len(spec) > len(form.shape) or not all(
            type(n) is str and n in names for axis in spec for n in axis
        ):
            raise InvalidInput("a spec lists, for each axis of the array, names from the mesh")
        axes = tuple((name, size) for name, size in mesh), tuple(map(tuple, spec))
        if "layout" in data:
            return Sharded(self.layouts.shards(form, data["layout"], data.get("number")), *axes)
        if not all(len(row) == 2 for row in rows):
            raise InvalidInput("a shard gives its start and its shape")
        boxes = [(decode_shape(row[0]), decode_shape(row[1])) for row in rows]
        if not self.partial:
            check_cover(form.shape, boxes)
        shards = [
            Shard(start, shape, self._take(form._replace(shape=shape).nbytes))
            for start, shape in boxes
        ]
        return Sharded(tuple(shards), *axes)


def _is_index(value: Json, length: int) -> bool:
    return type(value) is int and 0 <= value < length
