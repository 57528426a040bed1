import math
import sys
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import treevault
from tests.damage import flip_a_bit
from tests.library.analysis.exact import REAL, arrays, python_values, root, save_sharded, shapes
from tests.library.analysis.exact import squares as sum_of_squares
from treevault.analysis import LeafStats
from treevault.analysis.statistics import BINS
from treevault_schemas.errors import Damaged, PathNotFound

BIG = sys.float_info.max


def stats_of(vault, leaf):
    [stats] = vault.stats(vault.save("r", leaf).ref)
    return stats


@pytest.mark.parametrize("dtype", REAL)
@settings(max_examples=6)
@given(data=st.data())
def test_figures_agree_with_exact_arithmetic(local, tiny_batches, dtype, data):
    tree = [data.draw(arrays(dtype, data.draw(shapes))) for _ in range(8)]
    for array, stats in zip(tree, local.stats(local.save("r", tree).ref), strict=True):
        values = python_values(array)
        finite = [Fraction(value) for value in values if math.isfinite(value)]
        assert (stats.dtype, stats.shape) == (dtype, array.shape)
        assert stats.nan == sum(map(math.isnan, values))
        assert stats.inf == sum(map(math.isinf, values))
        assert sum(stats.histogram) == len(finite)
        if not finite:
            assert stats.min is stats.max is stats.mean is stats.std is None
            continue
        mean, peak = sum(finite) / len(finite), float(max(map(abs, finite)))
        assert (stats.min, stats.max) == (min(finite), max(finite))
        assert stats.mean == pytest.approx(float(mean), abs=peak * 1e-14)
        spread = root(sum_of_squares(value - mean for value in finite) / len(finite))
        assert stats.std == pytest.approx(spread, rel=1e-12, abs=0)


def test_a_leaf_of_several_chunks_agrees_with_numpy(local):
    array = np.random.default_rng(0).normal(3, 2, (1500, 1999)).astype(np.float32)
    stats, wide = stats_of(local, array), array.astype(np.float64)
    assert (stats.min, stats.max) == (wide.min(), wide.max())
    assert (stats.mean, stats.std) == pytest.approx((wide.mean(), wide.std()), rel=1e-12)
    assert stats.histogram == tuple(np.histogram(wide, BINS)[0])


@pytest.mark.parametrize("axis", [0, 1])
def test_shards_do_not_change_the_figures(local, tiny_batches, axis):
    array = np.arange(35.0).reshape(7, 5) ** 2
    [sharded] = local.stats(save_sharded(local, "s", array, axis, 6))
    whole = stats_of(local, array)
    assert (sharded.min, sharded.max, sharded.histogram) == (0, 34**2, whole.histogram)
    assert (sharded.mean, sharded.std) == pytest.approx((array.mean(), array.std()))


def test_integers_beyond_2_to_the_53_stay_exact(local):
    stats = stats_of(local, np.array([2**62 + 1, 2**62 + 3]))
    assert (stats.min, stats.max, stats.std) == (2**62 + 1, 2**62 + 3, 1)
    assert stats.histogram[0] == stats.histogram[-1] == 1


@pytest.mark.parametrize("peak", [BIG, 1e-310, 5e-324])
def test_float64_neither_overflows_nor_underflows(local, peak):
    stats = stats_of(local, np.array([peak, peak, -peak, -peak]))
    assert (stats.min, stats.max, stats.mean, stats.std) == (-peak, peak, 0, peak)
    assert stats.histogram == (2, *[0] * (BINS - 2), 2)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128, np.clongdouble])
def test_complex_values_count_by_magnitude(local, dtype):
    values = [3 + 4j, -1j, complex(0, math.nan), complex(math.inf, 0), complex(math.inf, math.nan)]
    stats = stats_of(local, np.array(values, dtype))
    assert (stats.nan, stats.inf, stats.min, stats.max, stats.mean) == (2, 1, 1, 5, 3)


def test_every_kind_of_leaf_has_a_row(vault):
    tied = np.array([1, 3], ">i2")
    tree = {
        "nan": np.full(3, np.nan, np.longdouble),
        "empty": np.zeros((0, 2)),
        "text": np.array(["ab"]),
        "record": np.zeros(2, [("x", "f4")]),
        "dates": np.array(["2020"], "M8[Y]"),
        "bytes": bytes(100_000),
        "zero": treevault.Zero((2, 3), "float32"),
        "scalars": [0.5, 10**400, -math.inf, 3 + 4j, True, None, "s", []],
        "a": tied,
        "b": tied,
    }
    pair = (0, 0, 1, 3, 2.0, 1.0, (1, *[0] * (BINS - 2), 1))
    assert vault.stats(vault.save("r", tree).ref) == [
        LeafStats("['nan']", np.dtype(np.longdouble).name, (3,), nan=3),
        LeafStats("['empty']", "float64", (0, 2)),
        LeafStats("['text']", "U2", (1,)),
        LeafStats("['record']", vault.inspect("r").leaves["['record']"].dtype, (2,)),
        LeafStats("['dates']", "datetime64[Y]", (1,)),
        LeafStats("['bytes']", "bytes", (100_000,)),
        LeafStats("['zero']", "float32", (2, 3), 0, 0, 0, 0, 0, 0, (6,)),
        LeafStats("['scalars'][0]", "float", (), 0, 0, 0.5, 0.5, 0.5, 0, (1,)),
        LeafStats("['scalars'][1]", "int", (), 0, 0, 10**400, 10**400, None, 0, (1,)),
        LeafStats("['scalars'][2]", "float", (), inf=1),
        LeafStats("['scalars'][3]", "complex", (), 0, 0, 5, 5, 5, 0, (1,)),
        LeafStats("['scalars'][4]", "bool", (), 0, 0, 1, 1, 1, 0, (1,)),
        LeafStats("['scalars'][5]", "NoneType", ()),
        LeafStats("['scalars'][6]", "str", ()),
        LeafStats("['a']", "int16", (2,), *pair),
        LeafStats("['b']", "int16", (2,), *pair),
    ]
    assert [leaf.path for leaf in vault.stats("r", path='["scalars"][3]')] == ["['scalars'][3]"]
    with pytest.raises(PathNotFound, match="did you mean"):
        vault.stats("r", path="['scalar']")


def test_damage_names_the_leaf(local, tmp_path):
    local.save("r", {"w": np.ones(100_000)})
    flip_a_bit(local, tmp_path / "vault", "r", "['w']")
    with pytest.raises(Damaged, match=r"\['w'\]"):
        local.stats("r")
