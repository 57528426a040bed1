"""Which classes are nodes, kept in step with optree.

Each namespace that a caller names has an optree namespace of ours behind it, in insertion order. It
holds the nodes of the registry, those of torch's registry, and those registered for it alone.
"""

import sys
import threading
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Sized
from types import NoneType
from typing import Any, TypeAlias

import optree

from treevault.objects import registry
from treevault.objects.partition import PartitionSpec
from treevault.objects.registry import NodeFunctions, Registration
from treevault.objects.zero import Zero
from treevault.tree import optree_private, torch_private
from treevault.tree.fields import field_by_field
from treevault_schemas.tree.nodes import ZERO

FIXED = frozenset({tuple, list, dict, OrderedDict, defaultdict, deque, NoneType, Zero})
"""The nodes that cannot be registered again."""

IsLeaf: TypeAlias = Callable[[Any], bool] | None

_PREFIX = "treevault:"
_REMEMBERED = 4096
"""How many classes are remembered as leaves or nodes, and thus kept alive."""
_ZERO = NodeFunctions(
    lambda zero: ((), zero), lambda _, zero: zero, flatten_with_keys=lambda zero: ((), zero)
)

_lock = threading.RLock()
_registered: dict[type, Registration] = {Zero: Registration(Zero, ZERO, functions=_ZERO)}
_from_torch: dict[type, Registration] = {}
_local: dict[tuple[str, type], Registration] = {}
_installed: dict[str, dict[type, NodeFunctions]] = {}
_leaf_classes: dict[str, dict[type, bool]] = {}
_opened: dict[str, tuple[Callable[[Any], bool], str]] = {}

tree_only: dict[type, NodeFunctions] = {}
"""How to traverse a registered class that checkpoints hold in another, more complete way."""

# Torch does not announce registrations, so each call compares one length: that of `sys.modules`
# until torch is imported, and that of its registry from then on.
_watched: Sized = sys.modules
_watched_length = -1


def arguments(is_leaf: IsLeaf, none_is_leaf: bool, namespace: str) -> tuple[IsLeaf, bool, str]:
    """Turn these options into optree's arguments, and bring the namespace up to date."""
    if len(_watched) != _watched_length:
        _follow_torch()
    of_leaf_class, name = _opened.get(namespace) or _open(namespace)
    if is_leaf is None:
        return of_leaf_class, none_is_leaf, name
    return _either(is_leaf, of_leaf_class), none_is_leaf, name


def resolve(namespace: str) -> str:
    """Return the name of the optree namespace behind `namespace`, brought up to date."""
    return arguments(None, True, namespace)[2]


def namespace_of(spec: optree.PyTreeSpec) -> str:
    return spec.namespace.removeprefix(_PREFIX)


def by_class(cls: type, namespace: str) -> Registration | None:
    """Find a class's name, and the functions that traverse it unless optree has its own."""
    if local := _local.get((namespace, cls)):
        return local
    ours, theirs = _registered.get(cls), _from_torch.get(cls)
    if ours is None:
        return theirs
    functions = tree_only.get(cls) or ours.functions or (theirs and theirs.functions)
    if functions is None and cls is not PartitionSpec:
        functions = field_by_field(cls)
    return ours._replace(functions=functions)


def by_name(name: str, namespace: str) -> Registration | None:
    with _lock:
        local = [held for (home, _), held in _local.items() if home == namespace]
        theirs = list(_from_torch.values())
    found = _last_named(name, local) or registry.by_name(name) or _last_named(name, theirs)
    return by_class(found.cls, namespace) if found else None


def _last_named(name: str, registrations: list[Registration]) -> Registration | None:
    return next((held for held in reversed(registrations) if held.name == name), None)


def is_local(cls: type, namespace: str) -> bool:
    return (namespace, cls) in _local


def set_local(cls: type, namespace: str, registration: Registration | None) -> None:
    """Register a class for one namespace alone, or, with None, undo that."""
    with _lock:
        resolve(namespace)
        if registration is None:
            del _local[namespace, cls]
        else:
            _local[namespace, cls] = registration
        _install(cls, namespace)


def _either(first: Callable[[Any], bool], second: Callable[[Any], bool]) -> IsLeaf:
    return lambda value: first(value) or second(value)


def _open(namespace: str) -> tuple[Callable[[Any], bool], str]:
    def of_leaf_class(value: Any) -> bool:
        """Tell a leaf by its class, in a third of the time that optree needs."""
        try:
            return known[type(value)]
        except KeyError:
            return _learn(type(value), namespace)

    if not isinstance(namespace, str):
        raise TypeError(f"a namespace is a string, not {namespace!r:.80}")
    with _lock:
        optree_private.keep_insertion_order(_PREFIX + namespace)
        _installed.setdefault(namespace, {})
        known = _leaf_classes.setdefault(namespace, {})
        for cls in _registered | _from_torch:
            _install(cls, namespace)
        return _opened.setdefault(namespace, (of_leaf_class, _PREFIX + namespace))


def _learn(cls: type, namespace: str) -> bool:
    with _lock:
        known = _leaf_classes[namespace]
        if len(known) >= _REMEMBERED:
            known.clear()
        # optree would open any structseq, and torch only those that it has registered.
        native = optree.is_namedtuple_class(cls) or (
            optree.is_structseq_class(cls) and cls in _from_torch
        )
        known[cls] = not (native or cls in FIXED or cls in _installed[namespace])
        return known[cls]


def _install(cls: type, namespace: str) -> None:
    registration, installed = by_class(cls, namespace), _installed[namespace]
    functions = registration.functions if registration else None
    _leaf_classes[namespace].pop(cls, None)
    # Registering anew would make the treespecs that exist unequal to later ones.
    if functions == installed.get(cls):
        return
    if installed.pop(cls, None):
        optree.unregister_pytree_node(cls, namespace=_PREFIX + namespace)
    if functions is None:
        return
    flatten, unflatten, _, _, flatten_with_keys = installed[cls] = functions

    def flatten_for_optree(node: Any) -> Any:
        # The context that comes with the keys is not always the one that unflattens.
        pairs = flatten_with_keys and flatten_with_keys(node)[0]
        keys = None if pairs is None else [torch_private.our_key(key) for key, _ in pairs]
        return *flatten(node), keys

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "PyTree type .* is already registered in the global")
        optree.register_pytree_node(
            cls,
            flatten_for_optree,
            lambda context, children: unflatten(list(children), context),
            path_entry_type=optree.FlattenedEntry,
            namespace=_PREFIX + namespace,
        )


def _follow_registry(old: Registration | None, new: Registration | None) -> None:
    with _lock:
        if new is not None:
            cls, _registered[new.cls] = new.cls, new
        elif old is not None:
            cls = _registered.pop(old.cls).cls
            tree_only.pop(cls, None)
        for namespace in _installed:
            _install(cls, namespace)


def _follow_torch() -> None:
    global _watched, _watched_length
    with _lock:
        length = len(sys.modules)
        if (found := torch_private.read_registry()) is None:
            _watched_length = -1 if torch_private.MODULE in sys.modules else length
            return
        nodes, table, length = found
        before = set(_from_torch)
        _from_torch.clear()
        _from_torch.update({cls: node for cls, node in nodes.items() if cls not in FIXED})
        for namespace in _installed:
            for cls in before | _from_torch.keys():
                _install(cls, namespace)
        _watched, _watched_length = table, length


registry.listen(_follow_registry)
