from decimal import Decimal

from hypothesis import given
from hypothesis import strategies as st

from treevault_app.web.drawing import ticks

STEPS = st.integers(0, 2**63 - 1)


@given(STEPS, st.integers(0, 18), st.integers(0, 99))
def test_the_label_of_a_step_is_exact(first, power, length):
    first //= 10**power
    labels = ticks.steps(first, first + length * 10 ** (power % 9))
    assert labels
    for step, text in labels.items():
        spelled = text.replace(",", "").replace("k", "e3").replace("M", "e6").replace("G", "e9")
        assert Decimal(spelled) == step
