import math

from hypothesis import given
from hypothesis import strategies as st

from treevault_app.web.drawing.charts import chart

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


def test_a_long_curve_stays_small_and_keeps_its_spike_and_its_nan():
    values = dict.fromkeys(range(100_000), 1.0) | {12_345: 9.0, 54_321: math.nan}
    [curve] = chart("loss", {"r": list(values.items())}, None, False).curves
    assert len(curve.line) < 12_000 and ",0.0" in curve.line and curve.line.count("M") == 2
    assert [point.step for point in curve.points if not point.on_scale] == [54_321]


def test_a_log_scale_spaces_powers_evenly():
    [curve] = chart("m", {"r": list(enumerate([1e-4, 1e-2, 1.0, 0.0]))}, None, True).curves
    assert [(p.y, p.on_scale) for p in curve.points] == [(100, 1), (50, 1), (0, 1), (100, 0)]
