"""The content of a checkpoint, and its JSON, the manifest.

That is a treespec, a row for each leaf, and a list of chunks. A row is a scalar,
`{"$tie": <leaf number>}`, `[form]`, or `[form, {"mesh": …, "spec": …, "shards": [[start, shape],
…]}]`, where `form` is an index into `forms`. Arrays, and then files, take their chunks from the
list in order. An array that a job's ranks saved has `"layout"` and `"number"` in place of
`"shards"`, and its chunks are in the manifest's parts. `"by_rank"` lists `[leaf number, ranks]` for
each array that differed between ranks. Each rank's values take their chunks after the files.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from operator import attrgetter

from treevault_schemas.chunks.chunk import (
    Chunk,
    encode_chunk,
    hash_of,
)
from treevault_schemas.errors import InvalidInput, TooLarge
from treevault_schemas.json.strict import write_json
from treevault_schemas.limits import DEFAULT_LIMITS, UNLIMITED, Limits
from treevault_schemas.manifest.files import check_file_names
from treevault_schemas.manifest.layouts import LayoutReader, encode_layouts, encode_texts
from treevault_schemas.manifest.leaves import Rows
from treevault_schemas.manifest.parts import ManifestParts, PartedShards
from treevault_schemas.tree.arrays import (
    Array,
    Chunks,
    Form,
    Sharded,
    encode_form,
)
from treevault_schemas.tree.nodes import Tree, leaves
from treevault_schemas.tree.scalars import Json, encode_scalar
from treevault_schemas.tree.treespec import decode_treespec, encode_treespec
from treevault_schemas.tree.types import Types, decode_types, encode_types

_PACK = attrgetter("pack")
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
    by_rank: Mapping[Array, Sequence[Array]] = field(default_factory=dict)
    """Each rank's values of the buffers that differed between ranks. The tree has rank 0's."""

    @cached_property
    def leaves(self) -> list[Tree]:
        return leaves(self.tree)

    @cached_property
    def arrays(self) -> list[Array]:
        """The tree's arrays, with tied ones listed once."""
        return list(dict.fromkeys([leaf for leaf in self.leaves if type(leaf) is Array]))

    @cached_property
    def ranked(self) -> dict[Array, Sequence[Array]]:
        """The items of `by_rank` whose arrays are in the tree, in the tree's order."""
        return (
            {a: self.by_rank[a] for a in self.arrays if a in self.by_rank} if self.by_rank else {}
        )

    @property
    def stored(self) -> list[Array]:
        """All that has chunks: the arrays, the files, and then the values by rank."""
        return [*self.arrays, *self.files.values(), *chain.from_iterable(self.ranked.values())]

    @cached_property
    def parted(self) -> dict[Array, PartedShards]:
        """The arrays whose chunks are listed in parts.

        Parts are kept only if the tree has all the arrays of one manifest's parts and no others.
        Otherwise this is empty, and the sharded arrays list their chunks in the manifest itself.
        """
        sharded = {array: array.shards for array in self.arrays if type(array.data) is Sharded}
        found = {a: shards for a, shards in sharded.items() if type(shards) is PartedShards}
        origins = {shards.parts for shards in found.values()}
        numbers = {shards.number for shards in found.values()}
        whole = len(origins) == 1 and len(found) == len(numbers) == len(origins.pop().arrays)
        return found if whole else {}

    @property
    def parts(self) -> ManifestParts | None:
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
        """A hash of the treespec, leaves and files, wherever their chunks are stored."""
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
            if array in self.parted or all(map(_PACK, array.chunks())):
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
    by_rank = [[first[array], len(each)] for array, each in content.ranked.items()]
    return (
        {
            "treespec": encode_treespec(content.tree, content.types),
            "types": encode_types(content.types),
            "forms": [encode_form(form) for form in forms],
            "leaves": rows,
            "files": {name: array.form.nbytes for name, array in content.files.items()},
        }
        | parts
        | ({"by_rank": by_rank} if by_rank else {})
    )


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
    reader = Rows(data, types, partial, LayoutReader(data, limits))
    tree = decode_treespec(data["treespec"], types, reader.leaves().__next__, limits)
    if len(reader.read) < len(reader.rows):
        raise InvalidInput(
            f"the treespec has {len(reader.read)} leaves, but {len(reader.rows)} are given"
        )
    reader.layouts.finish()
    check_file_names(data["files"])
    files = {name: reader.file(size) for name, size in data["files"].items()}
    by_rank = reader.by_rank(data.get("by_rank", []))
    if reader.taken < len(data["chunks"]):
        raise InvalidInput("a manifest lists more chunks than its arrays and files have")
    content = Content(tree, types, files, by_rank)
    if "parts" not in data:
        vars(content)["parted"] = {}  # Finding that out would take a walk over all the leaves.
    if limits is UNLIMITED:
        return content
    if (nbytes := content.nbytes + sum(data["files"].values())) > limits.checkpoint_bytes:
        raise TooLarge(f"the checkpoint has {nbytes} bytes; the limit is {limits.checkpoint_bytes}")
    return content
