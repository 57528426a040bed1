"""The document that JSON and msgpack share, as people and stock libraries write and read it."""

import json
import math

import msgpack
import numpy as np
import pytest

from tests.library.formats.shelf import Given, mapping
from tests.library.formats.trees import TYPES
from treevault_schemas.errors import InvalidInput, TooLarge, UnknownType
from treevault_schemas.limits import Limits
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.types import Description

LEAF = {"type": None, "context": None, "children_spec": []}
PAIR_SPEC = [1, {"type": "builtins.tuple", "context": "null", "children_spec": [LEAF, LEAF]}]


@pytest.fixture(params=["json", "msgpack"])
def post(request, shelf):
    dumps = json.dumps if request.param == "json" else msgpack.packb
    return lambda data, **options: shelf.post(request.param, dumps(data), **options)


def array(numbers, dtype, **flags):
    return {"$array": numbers, "dtype": dtype, **flags}


def test_the_documented_forms_come_back_as_they_were_written(shelf, post):
    document = {
        "lr": 0.001,
        "layers": [64, 64],
        "w": array([[1, 2], [3, 4]], "float32", shape=[2, 2]),
        "w_again": {"$tie": "['w']"},
        "betas": {"$type": "builtins.tuple", "children": [0.9, 0.999]},
        "by_id": {"$type": "builtins.dict", "items": [[0, "int keys stay int"]]},
        "state": {"$type": "demo.State", "fields": {"step": 7, "params": {}}},
        "mu": {"$type": "treevault.Zero", "context": {"dtype": "int8", "shape": [9]}},
    }
    described = {"demo.State": {"kind": "dataclass", "fields": ["step", "params"]}}
    assert shelf.json(post(document, known=TYPES)) == {"$types": described, **document}


def test_stock_msgpack_reads_a_reply(shelf):
    ref = shelf.save(mapping(w=Given(np.float32([1, 2])), raw=b"hi", top=math.inf))
    assert msgpack.unpackb(shelf.get("msgpack", ref)) == {
        "w": array(b"\0\0\x80?\0\0\0@", "float32", shape=[2]),
        "raw": b"hi",
        "top": math.inf,
    }


@pytest.mark.parametrize(
    ("values", "spelled"),
    [
        (np.float32([0.5, -0.0]), True),
        (np.array(True), True),
        (np.int64([2**53]), True),
        (np.int64([2**53 + 1]), False),
        (np.float32([np.nan]), False),
        (np.zeros(1025), False),
    ],
)
def test_json_spells_small_arrays_as_numbers_where_that_is_exact(shelf, values, spelled):
    reply = shelf.json(shelf.save(Given(values)))["$array"]
    assert reply == values.tolist() if spelled else type(reply) is str


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (array("AACAPwAAAEA=", "float32", shape=[2]), [1, 2]),
        ({"shape": [2.0], "dtype": "int8", "$array": [1.0, 1e2]}, [1, 100]),
        (array([2**64 - 1], "uint64"), [2**64 - 1]),
        (array([-8, 7], "int4"), [-8, 7]),
        (array([True, 0], "bool"), [True, False]),
        (array([1.001, math.inf], "bfloat16"), [1, math.inf]),
        (array([65519, 1e-30], "float16"), [65504, 0]),
        (array([460], "float8_e4m3fn"), [448]),
        (array(3, "complex64"), 3),
        (array([], "U3", shape=[2, 0]), [[], []]),
    ],
)
def test_numbers_take_their_dtype(shelf, post, given, expected):
    assert shelf.leaf(post(given)).tolist() == expected


def test_known_fields_may_come_in_any_order_or_by_position(shelf, post):
    spellings = [{"fields": {"right": 2, "left": 1}}, {"children": [1, 2]}]
    for spelling in spellings:
        ref = post({"$type": "demo.Pair", **spelling}, known=TYPES)
        assert list(shelf.json(ref)["fields"].items()) == [("left", 1), ("right", 2)]


def test_a_bodys_descriptions_win_and_unused_ones_are_left_out(shelf, post):
    types = {"demo.State": {"kind": "namedtuple", "fields": ["x"]}, "demo.Idle": {"kind": "enum"}}
    ref = post({"$types": types, "$tree": [{"$type": "demo.State", "children": [1]}]}, known=TYPES)
    assert shelf.content(ref).types == {"demo.State": Description("namedtuple", ("x",))}


def test_the_flat_form_takes_a_treespec_or_its_text(shelf, post):
    for spec in (PAIR_SPEC, json.dumps(PAIR_SPEC)):
        ref = post({"$treespec": spec, "leaves": [1, "b"]})
        assert shelf.json(ref, flat=True) == {"$treespec": PAIR_SPEC, "leaves": [1, "b"]}


def test_a_tie_may_come_before_its_array(shelf, post):
    first, second = shelf.content(post([{"$tie": "[1]"}, array([1], "int8")])).leaves
    assert first is second and type(first) is Array


def test_bytes_become_an_array_from_64_kib(shelf):
    ref = shelf.post("msgpack", msgpack.packb([bytes(65535), bytes(65536)]))
    for saved in (ref, shelf.post("json", shelf.get("json", ref))):
        short, long = shelf.content(saved).leaves
        assert (short, long.form.framework) == (bytes(65535), "bytes")


@pytest.mark.parametrize(
    ("leaf", "cause"),
    [
        (array([300], "int8"), "300 does not fit int8"),
        (array([-1], "uint64"), "-1 does not fit uint64"),
        (array([8], "int4"), "8 does not fit int4"),
        (array([2], "bool"), "2 does not fit bool"),
        (array([1.5], "int32"), "1.5 is no exact integer"),
        (array([1e18], "int64"), "no exact integer"),
        (array([math.nan], "int32"), "not finite"),
        (array([1e39], "float32"), "does not fit float32"),
        (array([65520], "float16"), "does not fit float16"),
        (array([100], "float4_e2m1fn"), "does not fit"),
        (array([math.inf], "float8_e4m3fn"), "inf does not fit"),
        (array([1, None], "float32"), "null"),
        (array([True], "float32"), "cannot hold True"),
        (array(["1"], "float32"), "cannot hold '1'"),
        (array([[1], [2, 3]], "int8"), "ragged"),
        (array([1, [2]], "int8"), "ragged"),
        (array([1, 2], "int8", shape=[3]), r"shape \[2\], not \[3\]"),
        (array("AAAA", "float32", shape=[10**15]), "needs 4000000000000000 bytes, but 3"),
        (array("", "float32", shape=[2**62, 2**62]), "too large"),
        (array("not base64", "uint8", shape=[3]), "not base64"),
        (array([1], "flaot32"), "did you mean 'float32'"),
        (array([1], "int8", shape=[True]), "whole numbers"),
        (array([1], "object"), "unknown dtype"),
        (array([1], "U3"), "given as bytes"),
        (array([1], "int8", colour=1), "no 'colour'"),
        ({"$array": [1]}, "needs a dtype"),
        ({"$schema": 1}, "items"),
        ({"$tie": "['nope']"}, "does not name one array"),
        ({"$tie": 0}, "does not name one array"),
        ({"$entry": "w"}, "no form"),
        ({"$type": "demo.Stat", "fields": {}}, "did you mean 'demo.State'"),
        ({"$type": "demo.State", "fields": {"step": 1}}, "has the fields"),
        ({"$type": "demo.State", "fields": {"step": 1, "params": 2, "x": 3}}, "has the fields"),
        ({"$type": "builtins.tuple"}, "exactly one of"),
        ({"$type": "builtins.tuple", "items": []}, "by position"),
        ({"$type": "builtins.dict", "items": [[1, 0], [True, 0]]}, "occurs twice"),
        ({"$type": "builtins.dict", "items": [[1]]}, "pairs"),
        ({"$type": "demo.Box", "children": [], "context": math.nan}, "strict JSON"),
        ({"$type": "demo.Box", "children": [], "context_json": "[" * 300 + "]" * 300}, "deeper"),
        ({"$type": "treevault.Zero"}, "needs a dtype"),
        ({"$enum": "demo.Nope", "name": "A"}, "neither known nor described"),
    ],
)
def test_bad_input_is_refused_with_its_cause_and_path(post, leaf, cause):
    inner = {
        "$type": "builtins.dict",
        "items": [[5, {"$type": "builtins.tuple", "children": [leaf]}]],
    }
    body = {"a": [{"$type": "demo.Pair", "fields": {"left": inner, "right": 0}}]}
    with pytest.raises(InvalidInput, match=cause) as caught:
        post(body, known=TYPES)
    assert caught.value.path == "['a'][0].left[5][0]"


@pytest.mark.parametrize("leaves", [[1], [1, 2, 3], [1, [2]], [1, {"a": 2}]])
def test_flat_leaves_must_fit_the_treespec(post, leaves):
    with pytest.raises(InvalidInput, match="leaves"):
        post({"$treespec": PAIR_SPEC, "leaves": leaves})


def test_an_unknown_type_has_its_own_error(post):
    with pytest.raises(UnknownType):
        post({"$type": "os.system", "children": []})


@pytest.mark.parametrize(
    ("fits", "passes", "limits"),
    [
        ([[[1]]], [[[[1]]]], Limits(depth=3)),
        ([[], [1], {}], [[], [1], {}, 2], Limits(nodes=5)),
        ([array([[1]] * 50, "int8")] * 4, [array([1], "int8")] * 5, Limits(nodes=5)),
        (array([0] * 8, "int8"), array([0] * 9, "int8"), Limits(checkpoint_bytes=8)),
    ],
)
def test_limits_are_exact(post, fits, passes, limits):
    post(fits, limits=limits)
    with pytest.raises(TooLarge):
        post(passes, limits=limits)
