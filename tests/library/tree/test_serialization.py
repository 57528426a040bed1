import json
import pickle
import sys
from collections import OrderedDict, defaultdict, namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from torch.utils import _pytree as theirs

from tests.library.tree.trees import Color, Labelled, Point, Record, enum_keys, plain_keys, trees
from treevault import tree as ours
from treevault.objects.zero import Zero
from treevault_schemas.errors import InvalidInput, UnknownType, Unsupported
from treevault_schemas.tree.treespec import encode_treespec

LEAF = {"type": None, "context": None, "children_spec": []}


def text(name, context, children=()):
    return json.dumps([1, {"type": name, "context": context, "children_spec": list(children)}])


@given(trees(enum_keys, factories=(list, int)))
def test_the_text_is_torchs_where_torch_loses_nothing(tree):
    written = theirs.treespec_dumps(theirs.tree_structure(tree))
    assert ours.treespec_dumps(ours.tree_structure(tree)) == written
    assert ours.treespec_loads(written) == ours.tree_structure(tree)


@given(trees(plain_keys) | trees())
def test_torch_reads_ours_rightly_or_refuses(tree):
    written = ours.treespec_dumps(ours.tree_structure(tree))
    try:
        read = theirs.treespec_loads(written)
    except NotImplementedError:
        assert '"treevault.' in written
    else:
        # Torch leaves the enum keys of a defaultdict as dicts, also in its own text.
        assert read == theirs.tree_structure(tree) or "__enum__" in repr(read)


@given(trees())
def test_a_treespec_survives_text_pickle_and_its_constructor(tree):
    for none_is_leaf in (True, False):
        leaves, spec = ours.tree_flatten(tree, none_is_leaf=none_is_leaf)
        loaded = ours.treespec_loads(ours.treespec_dumps(spec), none_is_leaf=none_is_leaf)
        assert {loaded, pickle.loads(pickle.dumps(spec))} == {spec}
        assert repr(loaded.unflatten(leaves)) == repr(tree)
        assert loaded.paths() == spec.paths()
    spec = ours.tree_structure(tree)
    assert ours.TreeSpec(spec.type, spec.context, spec.children()) == spec


def test_constructors_give_what_flatten_gives():
    leaf = ours.treespec_leaf()
    built = ours.treespec_dict({"b": ours.treespec_tuple([leaf, ours.LeafSpec()])}, a=leaf)
    assert built == ours.tree_structure({"b": (1, 2), "a": 3})
    assert built != ours.tree_structure({"a": 3, "b": (1, 2)})
    assert isinstance(built.child(1), ours.LeafSpec) and not isinstance(built, ours.LeafSpec)
    with pytest.raises(InvalidInput, match="would be lost"):
        ours.TreeSpec(dict, ["a", "a"], [leaf, leaf])


def test_it_agrees_with_a_checkpoints_treespec(vault):
    tree = {
        Color.RED: Point(np.ones(2), Zero((2,), "bfloat16")),
        (1, 2): [Record(1, 2), Labelled([3], "x"), OrderedDict(b=None), defaultdict(list)],
    }
    vault.save("run", tree)
    content = vault.inspect("run").content
    stored = json.dumps(encode_treespec(content.tree, content.types))
    assert ours.treespec_dumps(ours.tree_structure(tree)) == stored
    assert ours.treespec_loads(stored) == ours.tree_structure(tree)


def test_torchs_own_nodes_go_by_torchs_names():
    size, result = torch.Size([2]), torch.ones(2, 2).max(dim=0)
    assert ours.treespec_dumps(ours.tree_structure(size)) == theirs.treespec_dumps(
        theirs.tree_structure(size)
    )
    for spec in map(ours.tree_structure, (size, result)):
        assert ours.treespec_loads(ours.treespec_dumps(spec)) == spec


def test_an_enum_in_a_context_is_read_as_torch_means_it():
    node = Labelled([], [Color.RED])
    written = theirs.treespec_dumps(theirs.tree_structure(node))
    assert ours.treespec_loads(written).unflatten([]) == node
    assert ours.treespec_dumps(ours.tree_structure(node)) == written


def test_a_context_that_torch_would_change_comes_back_exactly():
    spec = ours.tree_structure(Labelled([], {1: (2, b"3")}))
    assert ours.treespec_loads(ours.treespec_dumps(spec)) == spec


@pytest.mark.parametrize("node", [defaultdict(lambda: 0), Labelled([], abs), {object(): 1}])
def test_what_could_not_be_read_back_is_refused_with_its_path(node):
    with pytest.raises(Unsupported, match=r"^\['a'\]\[0\]: "):
        ours.treespec_dumps(ours.tree_structure({"a": [node]}))


@pytest.mark.parametrize(
    "written",
    [
        text("tabnanny.NannyNag", "null"),
        text("collections.namedtuple", "tabnanny.NannyNag"),
        text("builtins.dict", '[{"__enum__": true, "fqn": "tabnanny:X", "name": "A"}]', [LEAF]),
        text(
            "collections.defaultdict",
            {"default_factory_module": "tabnanny", "default_factory_name": "X", "dict_context": []},
        ),
    ],
)
def test_names_are_never_imported(written):
    with pytest.raises(UnknownType, match="tabnanny"):
        ours.treespec_loads(written)
    assert "tabnanny" not in sys.modules


def test_an_unregistered_namedtuple_is_written_but_not_read():
    written = ours.treespec_dumps(ours.tree_structure(namedtuple("Pair", "a b")(1, 2)))
    with pytest.raises(NotImplementedError, match="Pair is not registered"):
        ours.treespec_loads(written)


@pytest.mark.parametrize(
    "written",
    [
        "{",
        "[" * 100_000,
        "[2, {}]",
        "[1, 3]",
        text("builtins.dict", '["a"]'),
        text("collections.Counter", None),
        text("collections.namedtuple", "trees.Point", [LEAF]),
        text("trees.Record", "null"),
        text("trees.Record", '[["first"], []]', [LEAF]),
        text("trees.Record", '[["first", "second"], []]', [LEAF]),
        text("trees.Labelled", 3),
    ],
    ids=lambda written: written[:60],
)
def test_malformed_text_is_invalid_input(written):
    with pytest.raises(InvalidInput):
        ours.treespec_loads(written)


def test_a_key_of_any_length_is_read_back():
    spec = ours.tree_structure({"k" * 5000: 1})
    assert ours.treespec_loads(ours.treespec_dumps(spec)) == spec
