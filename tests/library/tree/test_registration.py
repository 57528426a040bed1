from dataclasses import dataclass, field

import numpy as np
import pytest
from transformers.modeling_outputs import BaseModelOutput

import treevault
from treevault import tree
from treevault_schemas.errors import Conflict, InvalidInput


def box_functions(cls):
    return lambda box: ([box.item], None), lambda children, _: cls(*children)


def test_a_registered_dataclass_keeps_every_attribute_and_skips_init():
    @treevault.register
    @dataclass(frozen=True)
    class Scaled:
        value: int
        note: None = None

        def __post_init__(self):
            object.__setattr__(self, "value", self.value * 10)
            object.__setattr__(self, "extra", 5)

    mapped = tree.tree_map_only(int, lambda leaf: leaf + 1, Scaled(1))
    assert type(mapped) is Scaled and vars(mapped) == {"value": 11, "note": None, "extra": 6}
    assert tree.tree_structure(mapped).entries() == ["value", "note", "extra"]


def test_a_new_name_leaves_existing_treespecs_valid():
    @treevault.register
    @dataclass(slots=True)
    class Renamed:
        value: int

    before = tree.tree_structure(Renamed(1))
    written = tree.treespec_dumps(before)
    treevault.register(Renamed, name="registration.Renamed")
    assert before == tree.tree_structure(Renamed(2)) == tree.treespec_loads(written)
    assert "registration.Renamed" in tree.treespec_dumps(before)


def test_a_node_is_registered_once_until_it_is_deregistered():
    @dataclass
    class Box(set):
        item: int

    tree.register_pytree_node(Box, *box_functions(Box))
    assert tree.tree_leaves(Box(1)) == [1]
    with pytest.raises(ValueError, match=r"^\[0\]: .* without a flatten_with_keys_fn"):
        tree.tree_leaves_with_path([Box(1)])
    for cls in (Box, list):
        with pytest.raises(ValueError, match="already registered"):
            tree.register_pytree_node(cls, *box_functions(cls))
    tree.deregister_pytree_node(Box)
    assert tree.tree_leaves(Box(1)) == [Box(1)]


def test_a_refused_registration_leaves_nothing_behind():
    @dataclass
    class Late:
        item: int

    with pytest.raises(Conflict):
        tree.register_dataclass(Late, serialized_type_name="builtins.list")
    with pytest.raises(ValueError, match=r"Missing fields: \['item'\]. Unexpected fields: \['x'\]"):
        tree.register_dataclass(Late, field_names=["x"])
    assert tree.tree_leaves(Late(None)) == [None]
    tree.register_dataclass(Late)
    assert tree.tree_leaves(Late(None)) == []


def test_a_namespace_adds_nodes_for_those_who_name_it():
    @dataclass
    class Local(set):
        item: int

    tree.register_pytree_node(Local, *box_functions(Local), namespace="mine")
    value = {"b": Local(1), "a": treevault.Zero((), "int8")}
    leaves, spec = tree.tree_flatten(value, namespace="mine")
    assert (leaves, tree.tree_leaves(value)) == ([1], [Local(1)])
    assert tree.treespec_loads(tree.treespec_dumps(spec), namespace="mine") == spec
    tree.deregister_pytree_node(Local, namespace="mine")
    assert tree.tree_leaves(value, namespace="mine") == [Local(1)]
    with pytest.raises(InvalidInput, match="not registered"):
        tree.deregister_pytree_node(Local, namespace="mine")


def test_a_transformers_output_is_a_node():
    output = BaseModelOutput(last_hidden_state=1, attentions=(2, 3))
    assert tree.tree_map(str, output) == BaseModelOutput("1", attentions=("2", "3"))


def test_what_is_registered_here_is_saved_and_loaded(vault):
    class Plain:
        def __init__(self, item):
            self.item = item

    @dataclass
    class Counted:
        item: object
        count: int = field(init=False, default=0)

    @dataclass
    class Dropping:
        item: int
        handle: object = None

    @dataclass(frozen=True)
    class Config:
        sizes: tuple

    tree.register_dataclass(Plain, field_names=["item"])
    tree.register_dataclass(Counted)
    tree.register_dataclass(Dropping, field_names=["item"], drop_field_names=["handle"])
    tree.register_constant(Config)
    counted = Counted(None)
    counted.count = 3
    value = [Plain(np.int8(1)), counted, Dropping(2, object()), Config((1, 2))]
    assert tree.tree_leaves(value) == [1, 2]

    vault.save("run", value)
    plain, *others = vault.load("run")
    assert (type(plain), plain.item) == (Plain, 1)
    assert others == [counted, Dropping(2), Config((1, 2))]
    spec = tree.tree_structure(value)
    assert tree.treespec_loads(tree.treespec_dumps(spec)) == spec


def test_a_constant_needs_equality_and_a_hash():
    @dataclass
    class Unhashable:
        item: int

    for cls, method in ((type("Bare", (), {}), "__eq__"), (Unhashable, "__hash__")):
        with pytest.raises(TypeError, match=method):
            tree.register_constant(cls)
