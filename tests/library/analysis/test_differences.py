import math
import sys
from collections import deque
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.library.analysis.exact import (
    REAL,
    arrays,
    python_values,
    root,
    save_sharded,
    shapes,
    squares,
)
from treevault import Zero

BIG = sys.float_info.max


def diff_of(vault, before, after):
    return vault.diff(vault.save("r", before).ref, vault.save("r", after).ref)


def figures(vault, before, after):
    [change] = diff_of(vault, before, after).changes
    return change.elements, change.max_abs, change.relative


@pytest.mark.parametrize("dtype", REAL)
@settings(max_examples=5)
@given(data=st.data())
def test_figures_agree_with_exact_arithmetic(local, tiny_batches, dtype, data):
    sizes = [data.draw(shapes) for _ in range(8)]
    before, after = ([data.draw(arrays(dtype, shape)) for shape in sizes] for _ in range(2))
    changes = {change.path: change for change in diff_of(local, before, after).changes}
    for index, (a, b) in enumerate(zip(before, after, strict=True)):
        if a.tobytes() == b.tobytes():
            assert f"[{index}]" not in changes
            continue
        change = changes[f"[{index}]"]
        bits = f"u{a.itemsize}"
        assert change.elements == (a.view(bits) != b.view(bits)).sum()
        old, new = python_values(a), python_values(b)
        if all(map(math.isfinite, old + new)) and any(old):
            gaps = [abs(Fraction(y) - Fraction(x)) for x, y in zip(old, new, strict=True)]
            rounded = type(old[0])(max(gaps)) if max(gaps) <= BIG else math.inf
            assert change.max_abs == rounded
            expected = root(squares(gaps) / squares(old))
            assert change.relative == pytest.approx(expected, rel=1e-12, abs=1e-320)


def test_each_kind_of_difference_is_named(vault):
    before = {
        "same": np.ones(2),
        "nan": math.nan,
        "gone": {"w": np.ones(2), "empty": []},
        "head": np.ones((2, 3)),
        "cast": np.array([1.0, 1.001], np.float32),
        "box": [1, 2],
        "grew": [],
        "leaf": 1,
        "number": 1,
        "sign": 0.0,
        "queue": deque([1], 2),
        "words": np.array(["a", "b"]),
        "lr": 0.5,
    }
    after = before | {
        "head": np.ones((3, 2)),
        "cast": before["cast"].astype(ml_dtypes.bfloat16),
        "box": (1, 3),
        "grew": [None],
        "leaf": {"x": 1},
        "number": 1.0,
        "sign": -0.0,
        "queue": deque([1], 3),
        "words": np.array(["a", "c"]),
        "lr": 0.25,
        "new": {},
    }
    del after["gone"]
    diff = diff_of(vault, before, after)
    assert [(c.path, c.kind, c.before, c.after, c.elements, c.max_abs) for c in diff.changes] == [
        ("['head']", "reshaped", "float64[2, 3]", "float64[3, 2]", None, None),
        ("['cast']", "retyped", "float32[2]", "bfloat16[2]", 1, float(before["cast"][1]) - 1),
        ("['box']", "retyped", "builtins.list", "builtins.tuple", None, None),
        ("['box'][1]", "changed", "2", "3", None, 1),
        ("['grew'][0]", "added", None, "None", None, None),
        ("['leaf']", "retyped", "1", "builtins.dict", None, None),
        ("['leaf']['x']", "added", None, "1", None, None),
        ("['number']", "retyped", "1", "1.0", None, 0),
        ("['sign']", "changed", "0.0", "-0.0", None, 0),
        ("['queue']", "changed", "collections.deque 2", "collections.deque 3", None, None),
        ("['words']", "changed", "U1[2]", "U1[2]", 1, None),
        ("['lr']", "changed", "0.5", "0.25", None, 0.25),
        ("['new']", "added", None, "builtins.dict", None, None),
        ("['gone']['w']", "removed", "float64[2]", None, None, None),
        ("['gone']['empty']", "removed", "builtins.list", None, None, None),
    ]
    assert (diff.a, diff.b, diff.unchanged) == ("r@0", "r@1", 4)
    below = vault.diff("r@0", "r@1", path="['box']")
    assert [change.path for change in below.changes] == ["['box']", "['box'][1]"]


def test_leaves_with_equal_hashes_are_not_read(local, reads):
    frozen = {"large": np.arange(100_000.0), "small": np.arange(5.0)}
    diff = diff_of(local, frozen | {"w": np.zeros(9000)}, frozen | {"w": np.ones(9000)})
    assert diff.unchanged == 2
    assert [span.size for span in reads] == [72_000, 72_000]


def test_tied_leaves_are_read_once_and_named_twice(local, reads):
    a, b = np.ones(9000), np.full(9000, 3.0)
    assert [change.relative for change in diff_of(local, [a, a], [b, b]).changes] == [2, 2]
    assert len(reads) == 2


def test_a_zero_is_compared_as_zeros(local):
    zero, values = Zero((2,), "float64"), np.array([3.0, -4.0])
    assert figures(local, zero, values) == (2, 4, math.inf)
    assert figures(local, values, zero) == (2, 4, 1)
    assert figures(local, zero, np.zeros(2)) == (0, 0, 0)
    assert diff_of(local, zero, zero).changes == ()


def test_masks_do_not_hide_the_figures_but_new_nans_show(local):
    before = np.array([-np.inf, np.nan, 2.0])
    assert figures(local, before, np.array([-np.inf, np.nan, 3.0])) == (1, 1, 0.5)
    assert figures(local, before, np.array([0, np.nan, 2.0])) == (1, math.inf, math.inf)
    _, largest, relative = figures(local, before, np.array([-np.inf, np.nan, np.nan]))
    assert math.isnan(largest) and math.isnan(relative)


def test_extremes_neither_wrap_nor_overflow(local):
    assert figures(local, np.array([-(2**63)]), np.array([2**63 - 1]))[1] == 2**64 - 1
    assert figures(local, np.array([2**62]), np.array([2**62 + 1]))[1] == 1
    assert figures(local, np.full(9, BIG), np.full(9, -BIG)) == (9, math.inf, 2)
    assert figures(local, np.full(9, 5e-324), np.full(9, 1e-323)) == (9, 5e-324, 1)
    assert figures(local, BIG, -BIG) == (None, math.inf, 2)
    assert figures(local, 10**400, 3 * 10**400) == (None, 2 * 10**400, 2)
    assert figures(local, np.array([1j], np.complex64), np.array([3 + 5j], np.complex64))[1] == 5


@pytest.mark.parametrize("dtype", [np.longdouble, np.clongdouble, np.complex128])
def test_the_widest_floats_are_compared(local, dtype):
    before, after = np.array([3, 4, np.inf], dtype), np.array([3, 5, np.inf], dtype)
    assert figures(local, before, after)[1:] == (1, 0.2)


def test_only_values_count_not_how_they_were_sharded(local, tiny_batches):
    array = np.arange(35.0).reshape(7, 5)
    rows, columns = save_sharded(local, "s", array, 0, 3), save_sharded(local, "s", array, 1, 2)
    assert local.diff(rows, columns).changes == ()
    assert local.diff(rows, columns).unchanged == 1
    array[6, 1] += 8
    [change] = local.diff(columns, save_sharded(local, "s", array, 0, 4)).changes
    assert (change.elements, change.max_abs, change.distance) == (1, 8, 8)


def test_files_that_differ_are_reported(vault):
    vault.save("r", {"w": 1}, files={"same": b"", "edited": b"a", "gone": b"a"})
    vault.save("r", {"w": 1}, files={"same": b"", "edited": b"b", "new": b"a"})
    diff = vault.diff("r@0", "r@1")
    kinds = {file.path: file.kind for file in diff.files}
    assert kinds == {"edited": "changed", "gone": "removed", "new": "added"}
    assert not diff.same and vault.diff("r@0", "r@1", path="['w']").same


def test_each_side_may_have_its_own_path(vault):
    vault.save("base", {"w": np.ones(2)})
    vault.save("tuned", {"model": {"w": np.full(2, 3.0)}, "step": 1})
    [change] = vault.diff("base", "tuned", path_b="['model']").changes
    assert (change.path, change.max_abs) == ("['model']['w']", 2)
    [layer] = vault.diff("tuned", "base", path="['model']", path_b="", layers=True).layers
    assert layer.relative == pytest.approx(2 / 3)
