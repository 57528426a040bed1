"""Class-free trees: one with every form in it, and a Hypothesis strategy."""

import math
import struct

import numpy as np
from hypothesis import strategies as st

from tests.library.formats.shelf import Given, mapping
from treevault.formats.descriptions import used_types
from treevault_schemas.tree.arrays import Form
from treevault_schemas.tree.dtypes import NUMERIC, RAW, dtype_name, numpy_dtype
from treevault_schemas.tree.nodes import (
    DEFAULT_DICT,
    DEQUE,
    DICT,
    LIST,
    ORDERED_DICT,
    TUPLE,
    Node,
    zero_node,
)
from treevault_schemas.tree.scalars import Member, Value, encode_scalar, show
from treevault_schemas.tree.types import Description

TYPES = {
    "demo.State": Description("dataclass", ("step", "params")),
    "demo.Pair": Description("namedtuple", ("left", "right")),
    "demo.Box": Description("custom"),
    "demo.Color": Description("enum"),
}
RED = Member("demo.Color", "RED")
COMMON_DTYPES = ["bool", "uint8", "int64", "float16", "bfloat16", "float32", "float8_e5m2"]
DTYPES = [
    *NUMERIC,
    *RAW,
    *["U3", "S5", "V7", "datetime64[ns]", "timedelta64[s]"],
    dtype_name(np.dtype([("é", ">i4"), ("b", "f8", (2,))], align=True)),
    dtype_name(np.dtype([("a", NUMERIC["bfloat16"]), ("b", "u1")])),
    dtype_name(np.dtype({"names": ["a", "b"], "formats": ["u2", "u2"], "offsets": [2, 0]})),
]


def noise(dtype, shape, seed=0, **flags):
    """Any bits at all, NaN payloads and dirty padding included."""
    stored = numpy_dtype(dtype)
    data = np.random.default_rng(seed).bytes(math.prod(shape) * stored.itemsize)
    given = Given(np.frombuffer(data, stored).reshape(shape), **flags)
    given.form = given.form._replace(dtype=dtype)
    return given


def awkward():
    tied, far = noise("float32", (3, 2), framework="torch", parameter=True), noise("uint8", (4,))
    attributes = encode_scalar(Value(DICT, (("_metadata", 1),)))
    nan = struct.unpack(">d", bytes.fromhex("7ff8000000000123"))[0]
    keys = [1, "1", 2.5, None, (1, b"x"), RED, "$array", "\ud800", math.inf]
    return mapping(
        scalars=Node(LIST, [None, True, -0.0, nan, -math.inf, 2**64, -(2**9000), 1j, "é\udc00"]),
        values=Node(TUPLE, [b"\0\xff", RED, Value("builtins.bytearray", b"x" * 70_000)]),
        keys=Node(DICT, list(range(len(keys))), keys),
        empty=Node(LIST, [Node(DICT, [], []), Node(TUPLE, []), noise("float32", (3, 0, 2))]),
        ordered=Node(ORDERED_DICT, [tied, tied], ["b", "a"], context=attributes),
        queue=Node(DEQUE, [tied], context=5),
        counts=Node(DEFAULT_DICT, [1], ["a"], context="builtins.int"),
        state=Node("demo.State", [7, mapping(), 1, 2], ["step", "params", "x", "$y"], True),
        pair=Node("demo.Pair", [1, 2], ["left", "right"], True),
        boxes=Node(
            LIST,
            [
                Node("demo.Box", [1], context={"$array": [1], "$type": None}),
                Node("demo.Box", [1], ["$array"], True, context=[2**70, "\ud800"]),
                Node("demo.Box", [1], [RED], context=False),
                Node("demo.Box", [far, Node("demo.Box", [1], ["b"], True)], ["a.b", "a"], True),
                far,
            ],
        ),
        zero=zero_node(Form("bfloat16", (2, 3), "jax")),
        long_bytes=noise("uint8", (70_000,), framework="bytes"),
        large=noise("float32", (1100, 1000), order=(1, 0), big_endian=True),
        flags=noise("float64", (), scalar=True, weak_type=True, device="cuda:0", memory=3),
    )


_text = st.text(st.characters() | st.sampled_from("$./\\\"'~\ud800\0"), max_size=4)
_text |= st.sampled_from(["$array", "$type", "a", "a.a", "a.npy", "__metadata__", "__treevault__"])
_text = _text.filter(lambda text: "\ud800" not in text or text.endswith("\ud800"))
_plain = st.none() | st.booleans() | st.integers() | _text
_scalars = _plain | st.floats() | st.binary(max_size=4) | st.complex_numbers() | st.just(RED)
_keys = _text | _plain | st.tuples(_plain, st.binary(max_size=2)) | st.just(RED)
_contexts = st.recursive(
    _plain, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_text, inner, max_size=2)
)
_shapes = st.lists(st.integers(0, 3), max_size=3).map(tuple)


def _nodes(children):
    def keyed(name, keys, named=False, context=None):
        pairs = st.lists(
            st.tuples(keys, children), max_size=4, unique_by=(lambda p: p[0], lambda p: show(p[0]))
        )
        return st.builds(
            lambda pairs, context: Node(
                name, [child for _, child in pairs], [key for key, _ in pairs], named, context
            ),
            pairs,
            st.none() if context is None else context,
        )

    two = st.lists(children, min_size=2, max_size=2)
    return st.one_of(
        st.builds(Node, st.sampled_from([LIST, TUPLE, DEQUE]), st.lists(children, max_size=4)),
        keyed(DICT, _text),
        keyed(DICT, _keys),
        keyed(ORDERED_DICT, _keys),
        keyed("demo.Box", _keys, context=_contexts),
        keyed("demo.Box", _text, True, _contexts),
        two.map(lambda both: Node("demo.State", both, ["step", "params"], True)),
        two.map(lambda both: Node("demo.Pair", both, ["left", "right"], True)),
    )


@st.composite
def trees(draw, dtypes):
    """A tree and its types. Arrays come from a small pool, so that some are tied."""
    frameworks = st.sampled_from(["numpy", "torch"])
    array = st.builds(
        noise, st.sampled_from(dtypes), _shapes, st.integers(0, 9), framework=frameworks
    )
    pool = st.sampled_from(draw(st.lists(array, min_size=1, max_size=4)))
    zeros = array.map(lambda given: zero_node(given.form))
    tree = draw(st.recursive(st.one_of(pool, pool, _scalars, zeros), _nodes, max_leaves=10))
    return tree, used_types(tree, TYPES)
