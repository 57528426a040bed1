import math
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from treevault.analysis import Change
from treevault_app.web.charts import BOTTOM, LEFT, RIGHT, TOP, curve
from treevault_app.web.layers import layer_charts


@given(st.dictionaries(st.integers(0, 2**63 - 1), st.floats(), min_size=1))
def test_any_metric_stays_inside_its_chart(values):
    drawn = curve("m", sorted(values.items()))
    assert len(drawn.dots) + len(drawn.nonfinite) == len(values)
    for point in drawn.dots + drawn.nonfinite:
        assert LEFT <= point.x <= RIGHT and TOP <= point.y <= BOTTOM
    assert all(TOP <= tick.at <= BOTTOM for tick in drawn.y_ticks) and len(drawn.y_ticks) <= 6


def test_a_long_curve_stays_small_and_keeps_its_spike_and_its_nan():
    values = dict.fromkeys(range(100_000), 1.0) | {12_345: 9.0, 54_321: math.nan}
    drawn = curve("loss", list(values.items()))
    assert len(drawn.line) < 12_000 and f",{TOP}" in drawn.line and drawn.line.count("M") == 2
    assert [point.step for point in drawn.nonfinite] == [54_321]


def change(path, distance, norm):
    return Change(path, "changed", "", "", 1, 1.0, distance / norm, distance, norm, (1,))


def test_a_layer_moves_as_one_vector():
    changes = [change("['m']['h.0.w']", 3, 6), change("['m']['h.0.b']", 4, 8)]
    counter = replace(change("['m']['h.0.step']", 90, 10), shape=())
    [chart] = layer_charts([*changes, counter, change("['m']['head.w']", 1, 8)])
    assert (chart.name, chart.layers) == ("m", [("h.0", 0.5, 100), ("head", 0.125, 25)])


def test_a_flat_state_dict_is_one_chart_and_a_training_state_is_several():
    def names(*paths):
        charts = layer_charts([change(path, 1, 1) for path in paths])
        return {chart.name: [layer.name for layer in chart.layers] for chart in charts}

    assert names("['body.h.0.w']", "['head.w']") == {"": ["body.h.0", "head"]}
    assert names(".params['Dense_0']['w']", ".opt[0].mu") == {"params": ["Dense_0"], "opt": ["0"]}
    assert names("") == {"": ["the root"]}


def test_of_many_layers_those_that_moved_most_are_shown_in_order():
    changes = [change(f"[{n}]", math.nan if n == 5 else n, 1) for n in range(176)]
    [chart] = layer_charts(changes)
    assert [layer.name for layer in chart.layers] == ["5", *map(str, range(77, 176))]
    assert (chart.total, chart.layers[1].length) == (176, 44)
