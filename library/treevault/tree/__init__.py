"""Pytrees with the signatures and results of `torch.utils._pytree`, traversed by optree.

They open the containers that a vault opens. `traversal.py` and `maps.py` hold the main functions,
`spec.py` the TreeSpec, and `namespaces.py` decides which classes are nodes.

>>> leaves, treespec = tree_flatten({"w": [1, 2], "b": 3})
>>> tree_unflatten([10 * leaf for leaf in leaves], treespec)
{'w': [10, 20], 'b': 30}
"""

from typing import TYPE_CHECKING

from optree import (
    is_namedtuple,
    is_namedtuple_class,
    is_namedtuple_instance,
    is_structseq,
    is_structseq_class,
    is_structseq_instance,
)

from treevault.tree.key_entries import (
    GetAttrKey,
    KeyEntry,
    KeyPath,
    MappingKey,
    SequenceKey,
    key_get,
    keystr,
)
from treevault.tree.key_paths import (
    tree_flatten_with_path,
    tree_leaves_with_path,
    tree_map_with_path,
)
from treevault.tree.maps import (
    map_only,
    tree_all,
    tree_all_only,
    tree_any,
    tree_any_only,
    tree_map,
    tree_map_,
    tree_map_only,
    tree_map_only_,
)
from treevault.tree.prefixes import _broadcast_to_and_flatten as _broadcast_to_and_flatten
from treevault.tree.prefixes import broadcast_prefix, tree_broadcast_prefix
from treevault.tree.registration import (
    Context,
    DumpableContext,
    FlattenFn,
    FromDumpableContextFn,
    ToDumpableContextFn,
    UnflattenFn,
    deregister_pytree_node,
    register_constant,
    register_dataclass,
    register_pytree_node,
)
from treevault.tree.registration import _register_namedtuple as _register_namedtuple
from treevault.tree.serialization import treespec_dumps, treespec_loads, treespec_pprint
from treevault.tree.spec import LeafSpec, TreeSpec, treespec_dict, treespec_leaf, treespec_tuple
from treevault.tree.traversal import (
    PyTree,
    arg_tree_leaves,
    tree_flatten,
    tree_is_leaf,
    tree_iter,
    tree_leaves,
    tree_structure,
    tree_unflatten,
)
from treevault.tree.zeros import instantiate_zeros, tree_add, zeros_like

PyTreeSpec = TreeSpec
_deregister_pytree_node = deregister_pytree_node

__all__ = [
    "Context",
    "DumpableContext",
    "FlattenFn",
    "FromDumpableContextFn",
    "GetAttrKey",
    "KeyEntry",
    "KeyPath",
    "LeafSpec",
    "MappingKey",
    "PyTree",
    "PyTreeSpec",
    "SequenceKey",
    "ToDumpableContextFn",
    "TreeSpec",
    "UnflattenFn",
    "arg_tree_leaves",
    "broadcast_prefix",
    "deregister_pytree_node",
    "instantiate_zeros",
    "is_namedtuple",
    "is_namedtuple_class",
    "is_namedtuple_instance",
    "is_structseq",
    "is_structseq_class",
    "is_structseq_instance",
    "key_get",
    "keystr",
    "map_only",
    "register_constant",
    "register_dataclass",
    "register_pytree_node",
    "tree_add",
    "tree_all",
    "tree_all_only",
    "tree_any",
    "tree_any_only",
    "tree_broadcast_prefix",
    "tree_flatten",
    "tree_flatten_with_path",
    "tree_is_leaf",
    "tree_iter",
    "tree_leaves",
    "tree_leaves_with_path",
    "tree_map",
    "tree_map_",
    "tree_map_only",
    "tree_map_only_",
    "tree_map_with_path",
    "tree_structure",
    "tree_unflatten",
    "treespec_dict",
    "treespec_dumps",
    "treespec_leaf",
    "treespec_loads",
    "treespec_pprint",
    "treespec_tuple",
    "zeros_like",
]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> None:
        # `jax.tree` spells these functions without the prefix.
        hint = f"; it is called tree_{name}" if f"tree_{name}" in __all__ else ""
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{hint}")
