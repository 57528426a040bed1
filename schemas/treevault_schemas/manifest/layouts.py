"""The members that only a manifest in parts has: `layouts`, `digests` and `parts`.

A layout is a list of `[start, shape, part]`. For each part, `digests` has its digest and `parts`
the chunks of its text.
"""

from treevault_schemas.chunks.chunk import CHUNK_SIZE, decode_sized, encode_sized
from treevault_schemas.errors import InvalidInput, TooLarge
from treevault_schemas.limits import Limits
from treevault_schemas.manifest.parts import Layout, ManifestParts, Part, PartedShards
from treevault_schemas.tree.arrays import Form, Shape, decode_shape
from treevault_schemas.tree.dtypes import numpy_dtype
from treevault_schemas.tree.scalars import Json
from treevault_schemas.tree.shards import check_cover


def encode_layouts(parts: ManifestParts | None) -> tuple[dict[Layout, int], dict[str, Json]]:
    """Number the layouts, and encode the members that do not depend on where chunks lie."""
    if parts is None:
        return {}, {}
    used = dict.fromkeys(parts.arrays[number][0] for number in range(len(parts.arrays)))
    rows = [
        [[*map(list, box), part] for box, part in zip(layout.boxes, layout.parts, strict=True)]
        for layout in used
    ]
    members = {"layouts": rows, "digests": [part.digest for part in parts.parts]}
    return {layout: number for number, layout in enumerate(used)}, members


def encode_texts(parts: ManifestParts | None) -> dict[str, Json]:
    return {"parts": [list(map(encode_sized, part.text)) for part in parts.parts]} if parts else {}


class LayoutReader:
    """Decodes and checks a manifest's `layouts`, `digests` and `parts`, trusting none of them."""

    def __init__(self, data: Json, limits: Limits) -> None:
        layouts, digests, texts = (data.get(name, []) for name in ("layouts", "digests", "parts"))
        if not (is_rows(layouts) and is_rows(texts) and type(digests) is list):
            raise InvalidInput("a manifest's layouts, digests and parts are lists")
        if len(digests) != len(texts):
            raise InvalidInput("a manifest has a digest for each of its parts")
        self._parts = ManifestParts(list(map(_decode_part, texts, digests)))
        if self._parts.nbytes > limits.manifest_bytes:
            raise TooLarge(f"the manifest's parts pass the limit of {limits.manifest_bytes} bytes")
        self._layouts = [_decode_layout(rows, len(texts)) for rows in layouts]
        self._shapes: dict[Layout, Shape] = {}

    def shards(self, form: Form, index: Json, number: Json) -> PartedShards:
        if not (type(index) is type(number) is int and 0 <= index < len(self._layouts)):
            raise InvalidInput("an array in parts gives an index into layouts, and its number")
        if number in self._parts.arrays:
            raise InvalidInput(f"two arrays in a manifest's parts have the number {number}")
        layout = self._layouts[index]
        if layout not in self._shapes:
            check_cover(form.shape, layout.boxes)
        if self._shapes.setdefault(layout, form.shape) != form.shape:
            raise InvalidInput("arrays that share a layout have the same shape")
        return self._parts.shards(number, layout, numpy_dtype(form.dtype).itemsize)

    def finish(self) -> None:
        if sorted(self._parts.arrays) != list(range(len(self._parts.arrays))):
            raise InvalidInput("the arrays in a manifest's parts are numbered from 0, with no gap")


def is_rows(value: Json) -> bool:
    return type(value) is list and all(type(item) is list for item in value)


def _decode_part(rows: Json, digest: Json) -> Part:
    if not (type(digest) is str and is_rows(rows) and all(rows)):
        raise InvalidInput("a part has a digest, and the chunks of its text")
    text = tuple(map(decode_sized, rows))
    if any(chunk.size != CHUNK_SIZE for chunk in text[:-1]):
        raise InvalidInput(f"every chunk of a part's text but the last has {CHUNK_SIZE} bytes")
    return Part(text, digest)


def _decode_layout(rows: Json, parts: int) -> Layout:
    if not (is_rows(rows) and all(len(row) == 3 for row in rows)) or not all(
        type(part) is int and 0 <= part < parts for _, _, part in rows
    ):
        raise InvalidInput("each shard of a layout is [start, shape, an index into parts]")
    boxes = [(decode_shape(start), decode_shape(shape)) for start, shape, _ in rows]
    return Layout(boxes, [part for _, _, part in rows])
