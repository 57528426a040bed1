import math

from hypothesis import given
from hypothesis import strategies as st

from treevault_app import display


@given(st.lists(st.floats(), unique_by=repr))
def test_the_figures_of_a_column_differ_where_its_values_do(values):
    texts = [display.number(value, display.digits_for(values)) for value in values]
    assert len(set(texts)) == len(values)
    for value, text in zip(values, texts, strict=True):
        if math.isfinite(value) and "e" not in text:
            assert float(text).is_integer() == value.is_integer()
