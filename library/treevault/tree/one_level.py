"""One level of an optree treespec in torch's terms (a type, a context, keys), and back."""

from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Sequence
from types import NoneType
from typing import Any

import optree
from optree import PyTreeKind, PyTreeSpec

from treevault.tree import namespaces
from treevault.tree.fields import keys_in
from treevault.tree.key_entries import GetAttrKey, KeyEntry, MappingKey, SequenceKey
from treevault.tree.optree_private import Row, as_custom_node, rows_of
from treevault_schemas.errors import InvalidInput

MAPPINGS = (dict, OrderedDict, defaultdict)
_DICT_KINDS = frozenset({PyTreeKind.DICT, PyTreeKind.ORDEREDDICT, PyTreeKind.DEFAULTDICT})


def type_of(spec: PyTreeSpec) -> Any:
    return namedtuple if spec.kind == PyTreeKind.NAMEDTUPLE else spec.type


def context_of(spec: PyTreeSpec) -> Any:
    level = spec.one_level()
    if level is None or spec.kind == PyTreeKind.STRUCTSEQUENCE:
        return None
    context: Any = level.walk([None] * level.num_leaves, lambda _, metadata, __: metadata)
    if spec.type is defaultdict:
        return [context[0], list(context[1])]
    return list(context) if spec.type in MAPPINGS else context


def keys_of(spec: PyTreeSpec) -> list[KeyEntry]:
    return keys_in_row(rows_of(spec)[-1])


def keys_in_row(row: Row) -> list[KeyEntry]:
    """Return a node's keys, or its children's positions if it is a custom node without keys."""
    kind, arity, data, entries = row[:4]
    if kind in _DICT_KINDS:
        return list(map(MappingKey, data[1] if kind == PyTreeKind.DEFAULTDICT else data))
    if kind == PyTreeKind.NAMEDTUPLE:
        return list(map(GetAttrKey, data._fields))
    return list(map(SequenceKey, range(arity)) if entries is None else entries)


def build(
    cls: Any,
    context: Any,
    children: Sequence[PyTreeSpec],
    keys: Sequence[KeyEntry] | None,
    none_is_leaf: bool,
    namespace: str,
) -> PyTreeSpec:
    """Make the treespec of a node with these parts, without running any code of the user's."""
    inner = namespaces.resolve(namespace)
    if cls is None:
        if context is not None or children:
            raise InvalidInput("a leaf has neither a context nor children")
        return optree.treespec_leaf(none_is_leaf=none_is_leaf)
    registration = namespaces.by_class(cls, namespace)
    if registration is None or registration.functions is None:
        collection = _collection(cls, context, children)
        return optree.treespec_from_collection(
            collection, none_is_leaf=none_is_leaf, namespace=inner
        )
    # optree's public way needs an instance, whose class may refuse treespecs as children.
    held = optree.treespec_tuple(children, none_is_leaf=none_is_leaf, namespace=inner)
    keys = keys or keys_in(registration.functions, context)
    if keys is not None and len(keys) != len(children):
        raise InvalidInput(f"{cls} has {len(keys)} keys for {len(children)} children")
    return as_custom_node(held, cls, context, None if keys is None else tuple(keys), inner)


def _collection(cls: Any, context: Any, children: Sequence[PyTreeSpec]) -> Any:
    node: Any
    try:
        if cls in MAPPINGS:
            factory, keys = context if cls is defaultdict else (None, context)
            items = zip(keys, children, strict=True)
            node = defaultdict(factory, items) if cls is defaultdict else cls(items)
        elif cls is namedtuple:
            node = context._make(children)
        elif cls is deque:
            node = deque(children, context)
        elif cls in (tuple, list) or optree.is_structseq_class(cls):
            node = cls(children)
        elif cls is NoneType:
            node = None
        else:
            raise ValueError("it is not registered as a pytree node")
        if len(node or ()) != len(children):
            raise ValueError("some would be lost")
    except (TypeError, ValueError, AttributeError) as error:
        raise InvalidInput(
            f"{cls} cannot have {len(children)} children and the context {context!r:.200}: {error}"
        ) from None
    return node
