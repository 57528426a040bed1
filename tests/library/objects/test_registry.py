import sys
from collections import namedtuple
from dataclasses import dataclass, make_dataclass
from enum import Enum

import jax
import numpy as np
import pytest
import torch.utils._pytree as torch_pytree

import treevault
from treevault.objects import registry


@pytest.fixture(autouse=True)
def forget_registrations():
    before = set(registry.names())
    yield
    for cls in {registry.by_name(name).cls for name in set(registry.names()) - before}:
        registry.remove(cls)


def define(name, *fields):
    cls = make_dataclass(name, fields)
    cls.__module__ = "project"
    return cls


def test_an_unregistered_class_saves_and_needs_registering_or_a_template(local):
    config = define("Config", "lr")
    local.save("run", {"c": config(0.1)})
    with pytest.raises(
        treevault.UnknownType, match=r"\['c'\]  project.Config is not registered.*like="
    ):
        local.load("run")
    assert local.load("run", like={"c": config(0)}) == {"c": config(0.1)}
    assert local.load("run", unknown="opaque")["c"]["lr"] == 0.1
    treevault.register(config)
    assert local.load("run") == {"c": config(0.1)}


def test_a_template_supplies_enum_classes_too(local):
    mode = Enum("Mode", "FAST SLOW")
    local.save("run", {"mode": mode.SLOW, mode.FAST: {mode.SLOW}})
    loaded = local.load("run", like={"mode": mode.FAST, mode.FAST: set()})
    assert loaded == {"mode": mode.SLOW, mode.FAST: {mode.SLOW}}


def test_a_renamed_class_loads_through_an_alias(local):
    local.save("run", define("Old", "a", "b")(1, 2))
    new = treevault.register(define("New", "b", "a"), aliases=["project.Old"])
    assert local.load("run") == new(a=1, b=2)


def test_changed_fields_are_named(local):
    local.save("run", [define("Config", "lr", "decay")(1, 2)])
    changed = treevault.register(define("Config", "lr", "warmup"))
    with pytest.raises(treevault.TreeMismatch, match="gained warmup and lost decay"):
        local.load("run")
    assert local.load("run", like=[changed(0, 9)], missing="keep", extra="ignore") == [
        changed(1, 9)
    ]


def test_a_redefined_class_replaces_the_old_one(local):
    old = treevault.register(define("Config", "lr"), name="my.Config")
    new = treevault.register(define("Config", "lr"), name="my.Config")
    local.save("run", old(1))
    assert type(local.load("run")) is new


def test_two_classes_cannot_share_a_name(local):
    treevault.register(define("A", "x"), name="project.B")
    with pytest.raises(treevault.Conflict, match=r"project\.A has it"):
        treevault.register(define("C", "x"), name="project.B")
    for tree in (define("B", "x")(1), [namedtuple("Twin", "x")(1), namedtuple("Twin", "x")(1)]):
        with pytest.raises(treevault.Unsupported, match="two different classes"):
            local.save("run", tree)


def test_a_stored_name_is_never_imported(local):
    cls = define("Thing", "x")
    cls.__module__ = "this"
    local.save("run", cls(1))
    with pytest.raises(treevault.UnknownType):
        local.load("run")
    assert "this" not in sys.modules


class Box:
    def __init__(self, content, label):
        self.content, self.label = content, label


@pytest.mark.parametrize("library", ["treevault", "torch", "jax"])
def test_a_registered_node_keeps_its_context_exactly(local, library):
    box = type(f"Box_{library}", (Box,), {})

    def flatten(node):
        return [node.content], node.label

    if library == "jax":
        jax.tree_util.register_pytree_node(
            box, flatten, lambda label, children: box(*children, label)
        )
    else:
        pytree = torch_pytree if library == "torch" else treevault.tree
        pytree.register_pytree_node(box, flatten, lambda children, label: box(*children, label))
    local.save("run", box(np.ones(2), ("a", 1)))
    loaded = local.load("run")
    assert (type(loaded), loaded.label, loaded.content.tolist()) == (box, ("a", 1), [1, 1])
    with pytest.raises(treevault.TreeMismatch):
        local.load("run", into=box(np.zeros(2), ("b", 1)))


def test_a_dataclass_field_without_a_value_is_refused(local):
    @dataclass
    class Half:
        x: int

    with pytest.raises(treevault.Unsupported, match="no value for its field x"):
        local.save("run", object.__new__(Half))
