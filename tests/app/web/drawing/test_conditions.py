import math

import pytest

from treevault_app.web.drawing.conditions import Condition, narrowed, parse_search
from treevault_schemas.errors import InvalidInput


@pytest.mark.parametrize(
    ("sign", "text", "value", "holds"),
    [
        ("=", "1e-3", 0.001, True),
        ("=", str(2**62 + 1), 2**62, False),
        ("=", "ADAM", "adam", True),
        ("<", "v10", "v9", True),
        ("<", "1", None, False),
        ("!=", "1", None, True),
        ("!=", "auto", 3, True),
        (">", "", 3, False),
        (">", "1e-3", "None", False),
        (">", "1", "inf", True),
        ("=", "NaN", math.nan, True),
        ("<", "1", math.nan, False),
        ("=", "0", 0, True),
    ],
)
def test_a_condition_compares_numbers_as_numbers(sign, text, value, holds):
    assert Condition("x", sign, text).holds(value) is holds


@pytest.mark.parametrize("joint", [" ", ",", ", ", " , ", ";", " and ", " AND ", " && ", "&"])
@pytest.mark.parametrize("second", ["opt=adam", "opt = 'adam'", 'OPT="adam"'])
def test_conditions_are_joined_and_quoted_as_people_type_them(joint, second):
    wanted = [("lr", "<", "1e-3"), ("opt", "=", "adam")]
    assert parse_search(f"lr<1e-3{joint}{second} gpt", ["lr", "opt"], []) == ("gpt", wanted)


@pytest.mark.parametrize(
    ("search", "cause"),
    [
        ("lrr<1", "did you mean 'lr'"),
        ("1e-4<lr<1", "no setting or metric is named 1e-4"),
        ("lr<", "then a value"),
        ("lr=>1", "one of ="),
        ("lr=1 or lr=2", "every condition"),
        ("lr<abc", "one number, not 'abc'"),
        ("lr=1,2", "one number"),
    ],
)
def test_a_condition_that_cannot_be_read_names_the_cause(search, cause):
    with pytest.raises(InvalidInput, match=cause):
        parse_search(search, ["lr"], ["gpt"])[1][0].check([0.1, "auto", None])


@pytest.mark.parametrize("text", ["a = b", "x,y=1", '{"a": 1}', "['a']", "it's", "<s>", "a,", "'"])
def test_a_click_on_a_value_finds_that_value(text):
    words, [condition] = parse_search(narrowed("gpt", "my key", text), ["my key"], [])
    assert words == "gpt" and condition.holds(text) and not condition.holds("other")
