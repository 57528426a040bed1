"""The content of a checkpoint, and its JSON: a treespec, and leaf records as rows over two tables.

A row is a scalar, `{"$tie": <leaf number>}`, or a list that starts with an index into `forms`:
`[form, blob, offset, hash]` for a small leaf, `[form, [blob, …]]` for a large one, and
`[form, {"mesh": …, "spec": …, "shards": [[start, shape, <either of those tails>], …]}]`.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from treevault_schemas.arrays import (
    Array,
    Bytes,
    Form,
    Shard,
    Sharded,
    decode_form,
    decode_shape,
    encode_form,
)
from treevault_schemas.chunks import (
    CHUNK_SIZE,
    LEAF_HASH_LENGTH,
    SMALL_LEAF,
    Blob,
    Extent,
    check_blob,
    hash_of,
)
from treevault_schemas.descriptions import Types, check_scalar, decode_types, encode_types
from treevault_schemas.errors import InvalidInput, TooLarge
from treevault_schemas.files import check_file_names, file_form
from treevault_schemas.limits import DEFAULT_LIMITS, Limits
from treevault_schemas.nodes import Tree, leaves
from treevault_schemas.scalars import Json, decode_scalar, encode_scalar, is_text
from treevault_schemas.shards import check_cover
from treevault_schemas.treespec import decode_treespec, encode_treespec

_LEAF_HASH = re.compile(f"[0-9a-f]{{{LEAF_HASH_LENGTH}}}")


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

    @cached_property
    def blobs(self) -> list[Blob]:
        """Each once, in the order of first use."""
        found: dict[Blob, None] = {}
        for array in [*self.arrays, *self.files.values()]:
            if type(array.data) is Extent:
                found[array.data.blob] = None
            else:
                found.update({extent.blob: None for extent in array.extents()})
        return list(found)

    @cached_property
    def nbytes(self) -> int:
        return sum(a.data.size if type(a.data) is Extent else a.form.nbytes for a in self.arrays)

    @cached_property
    def digest(self) -> str:
        """Equal for the same treespec and leaves, however small leaves were put into blobs."""
        data = encode_content(self)
        rows = [
            [row[0], leaf.fingerprint()] if type(row) is list else row
            for row, leaf in zip(data["leaves"], self.leaves, strict=True)
        ]
        rows += [[name, array.fingerprint()] for name, array in self.files.items()]
        return hash_of(json.dumps([data["treespec"], data["types"], data["forms"], rows]).encode())


def encode_content(content: Content) -> dict[str, Json]:
    """Strict JSON.

    >>> encode_content(Content(2.5))["leaves"]
    [2.5]
    """
    blobs = {blob: index for index, blob in enumerate(content.blobs)}
    forms: dict[Form, int] = {}
    first: dict[Array, int] = {}

    def place(data: Bytes) -> list[Json]:
        if isinstance(data, Extent):
            return [blobs[data.blob], data.offset, data.hash]
        return [[blobs[blob] for blob in data]]

    def row(number: int, leaf: Tree) -> Json:
        if type(leaf) is not Array:
            return encode_scalar(leaf)
        if first.setdefault(leaf, number) != number:
            return {"$tie": first[leaf]}
        form, data = forms.setdefault(leaf.form, len(forms)), leaf.data
        if not isinstance(data, Sharded):
            return [form, *place(data)]
        shards = [
            [list(shard.start), list(shard.shape), *place(shard.data)] for shard in data.shards
        ]
        return [
            form,
            {
                "mesh": list(map(list, data.mesh)),
                "spec": list(map(list, data.spec)),
                "shards": shards,
            },
        ]

    rows = [row(number, leaf) for number, leaf in enumerate(content.leaves)]
    files = {n: [a.form.nbytes, *place(a.shards[0].data)] for n, a in content.files.items()}
    return {
        "treespec": encode_treespec(content.tree, content.types),
        "types": encode_types(content.types),
        "blobs": [list(blob) for blob in blobs],
        "forms": [encode_form(form) for form in forms],
        "leaves": rows,
    } | ({"files": files} if files else {})


def decode_content(
    data: Json, limits: Limits = DEFAULT_LIMITS, *, partial: bool = False
) -> Content:
    """The inverse of `encode_content`, for data from anyone: every record must fit its blobs.

    `partial` is for one process's part of a checkpoint, whose shards need not cover their arrays.
    """
    match data:
        case {
            "treespec": spec,
            "types": types,
            "blobs": list(blobs),
            "forms": list(forms),
            "leaves": list(rows),
        }:
            pass
        case _:
            raise InvalidInput(
                "a manifest's content has a treespec, types, blobs, forms and leaves"
            )
    if not all(type(blob) is list and len(blob) == 2 for blob in blobs):
        raise InvalidInput("each of a manifest's blobs is [hash, size]")
    types = decode_types(types)
    reader = _Rows(
        rows, [check_blob(*blob) for blob in blobs], list(map(decode_form, forms)), types, partial
    )
    if len({blob.hash for blob in reader.blobs}) < len(blobs):
        raise InvalidInput("a manifest lists a blob twice")
    check_file_names(data.get("files", {}))
    files = {
        name: Array(file_form(row[0]), reader._bytes(row[1:], row[0]))
        for name, row in data.get("files", {}).items()
    }
    content = Content(decode_treespec(spec, types, reader.next, limits), types, files)
    if len(reader.read) < len(rows):
        raise InvalidInput(f"the treespec has {len(reader.read)} leaves, but {len(rows)} are given")
    if content.nbytes > limits.checkpoint_bytes:
        raise TooLarge(
            f"the checkpoint has {content.nbytes} bytes; the limit is {limits.checkpoint_bytes}"
        )
    return content


class _Rows:
    """Turns rows into leaves, one after the other."""

    def __init__(
        self, rows: list[Json], blobs: list[Blob], forms: list[Form], types: Types, partial: bool
    ) -> None:
        self.rows, self.blobs, self.types, self.partial = rows, blobs, types, partial
        self.forms = [(form, form.nbytes) for form in forms]
        self.read: list[Tree] = []

    def next(self) -> Tree:
        if len(self.read) == len(self.rows):
            raise InvalidInput(f"the treespec has more leaves than the {len(self.rows)} given")
        leaf = self._leaf(self.rows[len(self.read)])
        self.read.append(leaf)
        return leaf

    def _leaf(self, row: Json) -> Tree:
        if type(row) is list:
            if len(row) < 2 or not _is_index(row[0], len(self.forms)):
                raise InvalidInput("an array's row starts with an index into forms")
            form, nbytes = self.forms[row[0]]
            if type(row[1]) is dict:
                return Array(form, self._sharded(form, row[1]))
            return Array(form, self._bytes(row[1:], nbytes))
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

    def _bytes(self, tail: list[Json], nbytes: int) -> Bytes:
        if 0 < nbytes < SMALL_LEAF:
            if len(tail) == 3 and _is_index(tail[0], len(self.blobs)):
                blob, offset, digits = self.blobs[tail[0]], tail[1], tail[2]
                if not _is_index(offset, blob.size - nbytes + 1):
                    raise InvalidInput(
                        f"{nbytes} bytes at {offset!r:.40} lie outside a blob of {blob.size}"
                    )
                if type(digits) is str and _LEAF_HASH.fullmatch(digits):
                    return Extent(blob, offset, nbytes, digits)
            raise InvalidInput(f"a leaf of {nbytes} bytes gives its blob, its offset and its hash")
        if (
            len(tail) != 1
            or type(tail[0]) is not list
            or not all(_is_index(i, len(self.blobs)) for i in tail[0])
        ):
            raise InvalidInput(f"a leaf of {nbytes} bytes gives a list of indexes into blobs")
        blobs = tuple([self.blobs[index] for index in tail[0]])
        held = sum(blob.size for blob in blobs)
        if held != nbytes:
            raise InvalidInput(
                f"its dtype and shape need {nbytes} bytes, but its blobs hold {held}"
            )
        if any(blob.size != CHUNK_SIZE for blob in blobs[:-1]):
            raise InvalidInput(f"every blob of a leaf but the last has {CHUNK_SIZE} bytes")
        return blobs

    def _sharded(self, form: Form, data: Json) -> Sharded:
        mesh, spec, rows = data.get("mesh"), data.get("spec"), data.get("shards")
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
        if not all(len(row) > 2 for row in rows):
            raise InvalidInput("a shard gives its start, its shape and its blobs")
        boxes = [(decode_shape(row[0]), decode_shape(row[1])) for row in rows]
        if not self.partial:
            check_cover(form.shape, boxes)
        shards = [
            Shard(start, shape, self._bytes(row[2:], form._replace(shape=shape).nbytes))
            for (start, shape), row in zip(boxes, rows, strict=True)
        ]
        return Sharded(
            tuple(shards), tuple((name, size) for name, size in mesh), tuple(map(tuple, spec))
        )


def _is_index(value: Json, length: int) -> bool:
    return type(value) is int and 0 <= value < length
