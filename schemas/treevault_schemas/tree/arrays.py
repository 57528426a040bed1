"""Leaf records: what an array is (its form) and where its bytes are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from treevault_schemas.chunks.chunk import Chunk
from treevault_schemas.errors import InvalidInput
from treevault_schemas.tree.dtypes import numpy_dtype
from treevault_schemas.tree.scalars import Json, is_text

FRAMEWORKS = ("numpy", "torch", "jax", "bytes")
"""`bytes` is a Python bytes object too long to stand in the manifest, held as uint8."""

Shape: TypeAlias = tuple[int, ...]


class Form(NamedTuple):
    """An array's dtype, shape and flags.

    Stored bytes are always little-endian and in C order. The flags say how to restore the original.
    """

    dtype: str
    shape: Shape
    framework: str = "numpy"
    order: Shape | None = None
    """The axes from outermost to innermost in memory, where that is not C order."""
    big_endian: bool = False
    scalar: bool = False
    """A NumPy scalar, not a 0-d array."""
    requires_grad: bool = False
    parameter: bool = False
    weak_type: bool = False
    device: str | None = None
    """Where a torch tensor was, unless on the CPU."""
    attributes: str | None = None
    """A torch tensor's Python attributes, as the JSON text of an encoded scalar."""
    memory: int | None = None
    """Equal arrays with the same number share memory. This ties leaves whose flags differ, such as
    a Parameter and its `detach()`. Other tied leaves are one `Array`."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * numpy_dtype(self.dtype).itemsize

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


Chunks: TypeAlias = tuple[Chunk, ...]
"""The chunks of an array or a shard, in order. An empty array has none."""


class Shard(NamedTuple):
    """A box of an array, stored like an array of that shape."""

    start: Shape
    shape: Shape
    data: Chunks


@dataclass(frozen=True, slots=True)
class Sharded:
    """Shards that cover an array once, and the layout that it had when it was saved."""

    shards: Sequence[Shard]
    mesh: tuple[tuple[str, int], ...] = ()
    """Each mesh axis with its size."""
    spec: tuple[tuple[str, ...], ...] = ()
    """For each array axis, the mesh axes that it was split over."""


@dataclass(eq=False, slots=True)
class Array:
    """A stored array. Tied leaves are one and the same `Array` object at several paths."""

    form: Form
    data: Chunks | Sharded

    @property
    def shards(self) -> Sequence[Shard]:
        """The array's shards. An unsharded array has one, which covers all of it."""
        if isinstance(self.data, Sharded):
            return self.data.shards
        return (Shard((0,) * len(self.form.shape), self.form.shape, self.data),)

    def chunks(self) -> Chunks:
        if isinstance(self.data, Sharded):
            return tuple([chunk for shard in self.data.shards for chunk in shard.data])
        return self.data

    def same_bytes(self, other: "Array") -> bool:
        """True if the hashes prove equal values. Arrays sharded differently give False."""
        return self.form[:2] == other.form[:2] and self.fingerprint() == other.fingerprint()

    def fingerprint(self) -> str:
        """Join the hashes of the array's chunks. They do not depend on how a chunk is stored."""
        boxes = [shard[:2] for shard in self.data.shards] if isinstance(self.data, Sharded) else ""
        return f"{boxes}{''.join([chunk.hash for chunk in self.chunks()])}"


def encode_form(form: Form) -> dict[str, Json]:
    """Encode the dtype, the shape and the flags that are set.

    >>> encode_form(Form("float32", (2, 3), "torch"))
    {'dtype': 'float32', 'shape': [2, 3], 'framework': 'torch'}
    """
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in zip(Form._fields, form, strict=True)
        if name not in Form._field_defaults or value != Form._field_defaults[name]
    }


def decode_form(data: Json) -> Form:
    """Decode and check a form, which may come from an untrusted client."""
    if not isinstance(data, dict) or not isinstance(data.get("dtype"), str):
        raise InvalidInput("an array needs a dtype, such as 'float32'")
    if unknown := [name for name in data if name not in Form._fields]:
        raise InvalidInput(f"an array has no {unknown[0]!r:.80}; it has {', '.join(Form._fields)}")
    dtype = numpy_dtype(data["dtype"])
    shape = decode_shape(data.get("shape"))
    if math.prod(max(1, size) for size in shape) * max(1, dtype.itemsize) >= 2**63:
        raise InvalidInput(f"the shape {list(shape)} is too large for any array")
    order = None if data.get("order") is None else decode_shape(data["order"])
    form = Form(**data)._replace(shape=shape, order=order)
    if form.framework not in FRAMEWORKS:
        raise InvalidInput(f"an array's framework is one of {', '.join(FRAMEWORKS)}")
    if order is not None and sorted(order) != list(range(len(shape))):
        raise InvalidInput("an array's order must list each axis once")
    flags = (form.big_endian, form.scalar, form.requires_grad, form.parameter, form.weak_type)
    if any(type(flag) is not bool for flag in flags):
        raise InvalidInput("an array's flags are true or false")
    for text in (form.device, form.attributes):
        if text is not None and not (isinstance(text, str) and is_text(text)):
            raise InvalidInput("an array's device and its attributes are strings")
    if form.memory is not None and not (type(form.memory) is int and 0 <= form.memory < 2**63):
        raise InvalidInput("an array's memory is a whole number")
    if form.scalar and shape:
        raise InvalidInput("a scalar has the shape []")
    if form.framework == "bytes" and (form.dtype != "uint8" or len(shape) != 1):
        raise InvalidInput("bytes are a uint8 array with one axis")
    return form


def decode_shape(data: Json) -> Shape:
    if not (
        isinstance(data, list)
        and len(data) <= 64
        and all(type(size) is int and 0 <= size < 2**63 for size in data)
    ):
        raise InvalidInput("a shape is a list of up to 64 whole numbers, none negative")
    return tuple(data)
