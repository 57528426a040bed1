"""Which classes are nodes, kept in step with optree.

Behind each namespace that a caller names is an optree namespace of ours, in insertion order. It
holds the nodes of treevault's registry and of torch's, the nodes registered for that namespace
alone, and each class of `discovered.py` from the time that a traversal first meets it.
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
from treevault.objects.lookup import class_named, name_of
from treevault.objects.registry import NodeFunctions, Registration
from treevault.objects.zero import Zero
from treevault.tree import optree_private, torch_private
from treevault.tree.discovered import discover, jax_nodes
from treevault_schemas.errors import UnknownType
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
_leaf_classes: dict[str, set[type]] = {"": set()}
_node_classes: dict[str, set[type]] = {}
_opened: dict[str, tuple[Callable[[Any], bool], str]] = {}

tree_only: dict[type, NodeFunctions] = {}
"""How to traverse a registered class that checkpoints hold in another, more complete way."""

# Neither torch nor JAX announces a registration, so each call compares the lengths of their
# registries, and that of `sys.modules`, which grows when one of the two is imported.
_torch_nodes: Sized = ()
_jax_nodes: Sized = ()
_lengths = (-1, 0, 0)


def leaf_classes() -> set[type]:
    """Return the classes that are known so far to be leaves in the default namespace."""
    if (len(sys.modules), len(_torch_nodes), len(_jax_nodes)) != _lengths:
        _follow_libraries()
    return _leaf_classes[""]


def arguments(is_leaf: IsLeaf, none_is_leaf: bool, namespace: str) -> tuple[IsLeaf, bool, str]:
    """Turn these options into optree's arguments, and bring the namespace up to date."""
    if (len(sys.modules), len(_torch_nodes), len(_jax_nodes)) != _lengths:
        _follow_libraries()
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
    if ours is None and theirs is None:
        functions = None if cls in FIXED else discover(cls)
        return functions and Registration(cls, name_of(cls), functions=functions)
    if ours is None:
        return theirs
    functions = tree_only.get(cls) or ours.functions or (theirs and theirs.functions)
    return ours._replace(functions=functions or discover(cls))


def by_name(name: str, namespace: str) -> Registration | None:
    with _lock:
        local = [held for (home, _), held in _local.items() if home == namespace]
        theirs = list(_from_torch.values())
    found = _last_named(name, local) or registry.by_name(name) or _last_named(name, theirs)
    try:
        return by_class(found.cls if found else class_named(name), namespace)
    except UnknownType:
        return None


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
        cls = type(value)
        return cls in leaves or (cls not in nodes and _learn(cls, namespace))

    if not isinstance(namespace, str):
        raise TypeError(f"a namespace is a string, not {namespace!r:.80}")
    with _lock:
        optree_private.keep_insertion_order(_PREFIX + namespace)
        _installed.setdefault(namespace, {})
        leaves = _leaf_classes.setdefault(namespace, set())
        nodes = _node_classes.setdefault(namespace, set())
        for cls in _registered | _from_torch:
            _install(cls, namespace)
        return _opened.setdefault(namespace, (of_leaf_class, _PREFIX + namespace))


def _learn(cls: type, namespace: str) -> bool:
    """Find out whether a class is a leaf, and remember the answer."""
    with _lock:
        _install(cls, namespace)
        # optree would open any structseq, and torch only those that it has registered.
        native = optree.is_namedtuple_class(cls) or (
            optree.is_structseq_class(cls) and cls in _from_torch
        )
        is_leaf = not (native or cls in FIXED or cls in _installed[namespace])
        known = (_leaf_classes if is_leaf else _node_classes)[namespace]
        if len(known) >= _REMEMBERED:
            known.clear()
        known.add(cls)
        return is_leaf


def _install(cls: type, namespace: str) -> None:
    """Make optree traverse the class as `by_class` now says."""
    registration, installed = by_class(cls, namespace), _installed[namespace]
    functions = registration.functions if registration else None
    _leaf_classes[namespace].discard(cls)
    _node_classes[namespace].discard(cls)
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


def _follow_libraries() -> None:
    """Take in what the program has registered with torch or JAX since the last call."""
    global _torch_nodes, _jax_nodes, _lengths
    with _lock:
        modules, torch_length, jax_length = len(sys.modules), *_lengths[1:]
        changed: set[type] = set()
        is_stale = not torch_length or len(_torch_nodes) != torch_length
        if is_stale and (found := torch_private.read_registry()):
            nodes, _torch_nodes, torch_length = found
            changed |= _from_torch.keys() | nodes.keys()
            _from_torch.clear()
            _from_torch.update({cls: node for cls, node in nodes.items() if cls not in FIXED})
        elif is_stale and torch_private.MODULE in sys.modules:
            modules = -1  # torch is still being imported, so look again at the next call.
        _jax_nodes = registered = jax_nodes()
        newest = list(registered)[jax_length:]
        for namespace, installed in _installed.items():
            # A class of JAX's that no traversal has met yet is installed when one does.
            met = [cls for cls in newest if cls in installed or cls in _leaf_classes[namespace]]
            for cls in (*changed, *met):
                _install(cls, namespace)
        _lengths = modules, torch_length, jax_length + len(newest)


registry.listen(_follow_registry)
