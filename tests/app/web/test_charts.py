import math
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from treevault.transfer.reader import Reader
from treevault_app import display
from treevault_app.web import ticks
from treevault_app.web.charts import chart
from treevault_app.web.values import window
from treevault_schemas.runs.refs import Ref

STEPS = st.integers(0, 2**63 - 1)


@given(st.dictionaries(STEPS, st.floats(), min_size=1), st.booleans())
def test_any_metric_stays_inside_its_chart(values, log):
    drawn = chart("m", {"r": sorted(values.items())}, "min", log)
    [curve] = drawn.curves
    assert len(curve.points) == len(values)
    assert all(0 <= point.x <= 100 and 0 <= point.y <= 100 for point in curve.points)
    assert all(0 <= tick.at <= 100 for tick in drawn.x_ticks + drawn.y_ticks)
    assert len(drawn.y_ticks) <= 6
    finite = sorted(filter(math.isfinite, values.values()))
    assert [best.value for best, _ in drawn.best] == finite[:1]


@given(STEPS, st.integers(0, 18), st.integers(0, 99))
def test_the_label_of_a_step_is_exact(first, power, length):
    first //= 10**power
    labels = ticks.steps(first, first + length * 10 ** (power % 9))
    assert labels
    for step, text in labels.items():
        spelled = text.replace(",", "").replace("k", "e3").replace("M", "e6").replace("G", "e9")
        assert Decimal(spelled) == step


@given(st.lists(st.floats(), unique_by=repr))
def test_the_figures_of_a_column_differ_where_its_values_do(values):
    texts = [display.number(value, display.digits_for(values)) for value in values]
    assert len(set(texts)) == len(values)
    for value, text in zip(values, texts, strict=True):
        if math.isfinite(value) and "e" not in text:
            assert float(text).is_integer() == value.is_integer()


def test_a_long_curve_stays_small_and_keeps_its_spike_and_its_nan():
    values = dict.fromkeys(range(100_000), 1.0) | {12_345: 9.0, 54_321: math.nan}
    [curve] = chart("loss", {"r": list(values.items())}, None, False).curves
    assert len(curve.line) < 12_000 and ",0.0" in curve.line and curve.line.count("M") == 2
    assert [point.step for point in curve.points if not point.on_scale] == [54_321]


def test_a_log_scale_spaces_powers_evenly():
    [curve] = chart("m", {"r": list(enumerate([1e-4, 1e-2, 1.0, 0.0]))}, None, True).curves
    assert [(p.y, p.on_scale) for p in curve.points] == [(100, 1), (50, 1), (0, 1), (100, 0)]


@pytest.mark.parametrize(
    ("text", "shown"),
    [("0:2,0:2,0:2", 8), ("1,2", 40), ("::-1,1,::20", 6), (":", 32 * 16), ("", 30), ("1,1,1", 1)],
)
def test_a_window_holds_numpys_values_at_the_slice_that_it_names(local, text, shown):
    array = np.arange(3 * 40 * 40).reshape(3, 40, 40)
    local.save("r", array)
    with Reader(local.store, Ref("r")) as reader:
        found = window(reader, reader.content.tree, text)
    cells = [int(cell) for _, row in found.rows for cell in row]
    assert cells == np.ravel(eval(f"array[{found.slice}]")).tolist()
    assert (found.shown, len(cells)) == (shown, shown)
    assert found.selected == np.size(eval(f"array[{text or ':'}]"))
