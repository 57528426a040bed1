"""Hypothesis trees of every kind of node that torch and treevault.tree share."""

from collections import OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from enum import Enum
from typing import Any

from hypothesis import strategies as st
from torch.utils import _pytree as theirs

import treevault
from treevault import tree as ours

Point = namedtuple("Point", "x y")


class Color(Enum):
    RED = 1
    BLUE = 2


@dataclass
class Record:
    first: Any
    second: Any = None


@dataclass
class Labelled:
    items: list
    label: str


treevault.register(Color)
treevault.register(Point, name="trees.Point")
theirs._register_namedtuple(Point, serialized_type_name="trees.Point")
for library in (ours, theirs):
    library.register_dataclass(Record, serialized_type_name="trees.Record")
    library.register_pytree_node(
        Labelled,
        lambda node: (node.items, node.label),
        lambda items, label: Labelled(list(items), label),
        serialized_type_name="trees.Labelled",
        flatten_with_keys_fn=lambda node, key=library.SequenceKey: (
            [(key(index), item) for index, item in enumerate(node.items)],
            node.label,
        ),
    )

leaves = st.none() | st.integers(0, 3) | st.sampled_from(["text", b"bytes", 1.5, frozenset({1})])
plain_keys = st.sampled_from(["a", "b", "1", "é'\"", 1, 2.5, False, None])
enum_keys = plain_keys | st.sampled_from(Color)
any_keys = enum_keys | st.sampled_from([(1, "a"), (), b"k", 2**70, float("inf"), "\ud800"])


def trees(keys=any_keys, factories=(None, list, int), custom=True):
    def nodes(children):
        items = st.lists(children, max_size=3)
        mappings = st.dictionaries(keys, children, max_size=3)
        return st.one_of(
            items,
            items.map(tuple),
            st.builds(deque, items, st.sampled_from([None, 5])),
            mappings,
            mappings.map(OrderedDict),
            st.builds(defaultdict, st.sampled_from(factories), mappings),
            st.builds(Point, children, children),
            *[st.builds(Record, children, children)] * custom,
            *[st.builds(Labelled, items, st.sampled_from("xy"))] * custom,
        )

    return st.recursive(leaves, nodes, max_leaves=12)
