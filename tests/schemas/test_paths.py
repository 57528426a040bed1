import pytest

from treevault_schemas.errors import InvalidInput, PathNotFound, TooLarge
from treevault_schemas.limits import UNLIMITED
from treevault_schemas.tree.nodes import DICT, LIST, Node
from treevault_schemas.tree.paths import leaves_with_paths, select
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
