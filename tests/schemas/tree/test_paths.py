import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treevault_schemas.errors import InvalidInput, PathNotFound, TooLarge
from treevault_schemas.limits import UNLIMITED
from treevault_schemas.tree.nodes import DICT, LIST, Node
from treevault_schemas.tree.paths import leaves_with_paths, locate, select
from treevault_schemas.tree.treespec import decode_treespec, encode_treespec

KEYS = ["k" * 100_000 + "a" + "k" * 9, "k" * 100_000 + "b" + "k" * 9, (b"k" * 2000, 1)]
STORED = Node(DICT, [Node(LIST, [n, n + 1]) for n in (0, 2, 4)], KEYS)


def test_a_stored_long_key_gives_short_paths_that_still_name_one_leaf():
    found = list(leaves_with_paths(STORED))
    assert max(len(path) for path, _ in found) < 200
    assert [select(STORED, path) for path, _ in found] == list(range(6))
    assert select(STORED, f"[{KEYS[1]!r}][1]") == 3


def test_a_key_at_the_limit_is_printed_whole():
    key = "\n" * 1024
    assert list(leaves_with_paths(Node(DICT, [1], [key]))) == [(f"[{key!r}]", 1)]


def test_a_long_key_is_refused_unless_it_is_stored_already():
    spec = encode_treespec(Node(LIST, [STORED]), {})
    assert decode_treespec(spec, {}, int, UNLIMITED).children[0].keys == KEYS
    with pytest.raises(TooLarge, match=r"^\[0\]: the key .{80} has 100010 characters"):
        decode_treespec(spec, {}, int)


@pytest.mark.parametrize("path", ["[2]", "[01]", "[-1]", "[1]x", "['0']", "[0][0]"])
def test_an_index_is_matched_as_it_is_printed(path):
    with pytest.raises(PathNotFound):
        select(Node(LIST, [5, 6]), path)


def nodes(value):
    if type(value) is dict:
        return Node(DICT, list(map(nodes, value.values())), list(value))
    return Node(LIST, list(map(nodes, value))) if type(value) is list else value


JOB = nodes({"model": {"layers.0.weight": 1, "layers.0.bias": 2}, "params": {"layers": [3, 4]}})
JOB.keys.append("opt")
JOB.children.append(Node("demo.State", [nodes({0: 5, "1": 6})], ["mu"], named=True))
KEY = jax.tree_util


@pytest.mark.parametrize(
    ("path", "printed"),
    [
        ("model.layers.0.weight", "['model']['layers.0.weight']"),
        ("model/layers/0/bias", "['model']['layers.0.bias']"),
        ("model['layers.0.bias']", "['model']['layers.0.bias']"),
        ("/params/layers/1/", "['params']['layers'][1]"),
        ("params.layers[0]", "['params']['layers'][0]"),
        (" opt.mu.0 ", "['opt'].mu[0]"),
        (("opt", "mu", 1), "['opt'].mu['1']"),
        ((KEY.DictKey("opt"), KEY.GetAttrKey("mu"), KEY.DictKey(0)), "['opt'].mu[0]"),
        ((KEY.DictKey("params"), KEY.FlattenedIndexKey(0), KEY.SequenceKey(1)), None),
    ],
)
def test_a_path_may_be_written_as_people_write_it(path, printed):
    printed = printed or "['params']['layers'][1]"
    assert locate(JOB, path) == (printed, select(JOB, printed))


def test_a_path_that_names_no_single_place_lists_the_candidates():
    tree = nodes({"a.b": 1, "a": {"b": 2}})
    with pytest.raises(InvalidInput, match=r"names 2 places.*\['a'\]\['b'\], \['a.b'\]"):
        select(tree, "a.b")
    with pytest.raises(PathNotFound, match=r"start of the keys \['model'\]\['layers.0.weight'\]"):
        select(JOB, "model.layers.0")
    with pytest.raises(PathNotFound, match=r"\['params'\]\['layers'\] has no /2"):
        select(JOB, "params/layers/2")
    with pytest.raises(InvalidInput, match="text or a tuple"):
        select(JOB, 3)


AWKWARD = st.text("ab0./[]'\"\\ ", max_size=3) | st.integers(-1, 1)


@settings(max_examples=100)
@given(st.recursive(st.none(), lambda t: st.lists(t, max_size=2) | st.dictionaries(AWKWARD, t)))
def test_every_printed_path_can_be_typed_back(value):
    tree = nodes(value)
    for path, _ in leaves_with_paths(tree):
        assert locate(tree, path)[0] == path


def test_errors_shorten_what_they_quote():
    long = f"['{'k' * 100_000}'][7]"
    for error in (
        InvalidInput.at(long, "bad"),
        InvalidInput.at_each("no", [(long, "bad")]),
        InvalidInput(f"{long}: bad"),
    ):
        assert len(str(error)) <= 4000
        assert "'][7]" in str(error)
        assert str(error).endswith("bad")
    with pytest.raises(PathNotFound) as caught:
        select(STORED, long)
    assert len(str(caught.value)) < 1000
