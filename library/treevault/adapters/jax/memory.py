"""The bytes of a JAX array that is on one device: in place on the CPU, or else piece by piece."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import jax
import numpy as np

from treevault.transfer.sources import Source, bytes_of, source_of
from treevault_schemas.chunks.chunk import Buffer
from treevault_schemas.tree.dtypes import NDArray

PIECE_BYTES = 32 << 20
_BELOW_A_BYTE = ("int2", "uint2", "int4", "uint4", "float4")
"""These are packed in memory, so even the CPU has to copy them for NumPy."""

_cut = jax.jit(jax.lax.dynamic_slice, static_argnums=2)


def source(array: Any) -> Source:
    if not is_addressable(array):
        return Source(downloads(array))
    with jax.transfer_guard("allow"):
        return source_of(np.asarray(array))


def is_addressable(array: Any) -> bool:
    on_cpu = next(iter(array.devices())).platform == "cpu"
    return on_cpu and not array.dtype.name.startswith(_BELOW_A_BYTE)


def downloads(array: Any) -> Iterator[Buffer]:
    """Yield the array's bytes in C order, in pieces of equal shape, so that JAX compiles once."""
    shape, most = array.shape, PIECE_BYTES // array.dtype.itemsize
    # A program can cut only what is in device memory, and takes its indexes as int32.
    if array.size <= most or array.sharding.memory_kind != "device" or max(shape) >= 2**31:
        yield bytes_of(_on_host(array))
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    rows = most // math.prod(shape[axis + 1 :])
    size = (*[1] * axis, rows, *shape[axis + 1 :])
    for *outer, row in product(*map(range, shape[:axis]), range(0, shape[axis], rows)):
        start = min(row, shape[axis] - rows)  # The last piece overlaps the one before it.
        starts = [np.int32(at) for at in (*outer, start, *[0] * len(shape[axis + 1 :]))]
        # The program's mesh has other devices than this array's one.
        with jax.set_mesh(None), jax.transfer_guard("allow"):
            piece = _cut(array, starts, size)
        yield bytes_of(_on_host(piece).reshape(rows, -1)[row - start :])


def _on_host(array: Any) -> NDArray:
    # JAX keeps a host copy as long as the array object that it came from, so use a new object.
    twin = jax.make_array_from_single_device_arrays(array.shape, array.sharding, [array])
    with jax.transfer_guard("allow"):
        return np.asarray(twin, order="C")
