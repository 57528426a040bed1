"""Arrays of any bits, their values as fractions, and sharded saves without a framework."""

import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
from hypothesis import strategies as st

from treevault.transfer.sources import source_of
from treevault.transfer.writer import Writer
from treevault_schemas.manifest.content import Content
from treevault_schemas.runs.checkpoints import Commit
from treevault_schemas.tree.arrays import Form, Sharded
from treevault_schemas.tree.dtypes import NUMERIC, is_floating
from treevault_schemas.tree.nodes import DICT, Node

REAL = [name for name, dtype in NUMERIC.items() if dtype.kind != "c" and dtype.itemsize <= 8]
FLOATS = [name for name in REAL if is_floating(name)]

shapes = st.lists(st.integers(0, 5), max_size=3).map(tuple)


@st.composite
def arrays(draw, dtype, shape):
    """Any bit patterns, from a few or from many."""
    dtype, size = NUMERIC[dtype], math.prod(shape)
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    pool = draw(st.sampled_from([1, 2, 100]))
    bits = {"bool": 1, "int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "float4_e2m1fn": 4}
    bits |= {"float6_e2m3fn": 6, "float6_e3m2fn": 6}
    raw = rng.integers(0, 2 ** bits.get(dtype.name, 8), pool * dtype.itemsize, np.uint8)
    return raw.view(dtype)[rng.integers(0, pool, size)].reshape(shape)


def python_values(array):
    with np.errstate(invalid="ignore"):
        return [(float if is_floating(array.dtype.name) else int)(x) for x in array.reshape(-1)]


def root(fraction):
    return float((Decimal(fraction.numerator) / Decimal(fraction.denominator)).sqrt())


def squares(values):
    return sum((Fraction(value) ** 2 for value in values), Fraction(0))


def save_sharded(vault, run, array, axis, count):
    """Saves {"w": array}, cut along one axis."""
    shards, at = [], 0
    for part in np.array_split(array, count, axis):
        start = tuple(at * (each == axis) for each in range(array.ndim))
        shards.append((start, part.shape, source_of(part)))
        at += part.shape[axis]
    layout = Sharded((), (("x", count),), ((),) * axis + (("x",),))
    with Writer(vault.store) as writer:
        leaf = writer.sharded(Form(array.dtype.name, array.shape), layout, shards)
        return writer.commit(Commit(run), Content(Node(DICT, [leaf], ["w"]))).ref
