"""TreeSpec: torch's interface and optree's additions, around optree's treespec."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import optree
from optree import PyTreeSpec

from treevault.tree import one_level as levels
from treevault.tree.key_entries import GetAttrKey, KeyEntry, MappingKey, SequenceKey, bare
from treevault.tree.mismatch import mismatch
from treevault.tree.namespaces import namespace_of
from treevault_schemas.errors import InvalidInput, TreeMismatch

_ENTRY_CLASSES: dict[type, Any] = {
    SequenceKey: optree.SequenceEntry,
    MappingKey: optree.MappingEntry,
    GetAttrKey: optree.GetAttrEntry,
}


class TreeSpec:
    """The structure of a tree, without its leaves. Immutable, hashable and picklable.

    >>> TreeSpec(dict, ["w"], [treespec_leaf()]).unflatten([1.5])
    {'w': 1.5}
    """

    __slots__ = ("_spec",)
    _spec: PyTreeSpec

    def __init__(self, type: Any, context: Any, children_specs: Iterable["TreeSpec"]) -> None:
        children = list(children_specs)
        if not all(isinstance(child, TreeSpec) for child in children):
            raise InvalidInput(f"a TreeSpec's children are TreeSpecs, not {children!r:.200}")
        none_is_leaf = all(child.none_is_leaf for child in children)
        namespace = max((child.namespace for child in children), default="")
        self._spec = assemble(type, context, children, None, none_is_leaf, namespace)._spec

    @property
    def type(self) -> Any:
        """The class of the root: None for a leaf, `collections.namedtuple` for any namedtuple."""
        return levels.type_of(self._spec)

    @property
    def context(self) -> Any:
        """What the root keeps beside its children, such as a dict's keys."""
        return levels.context_of(self._spec)

    @property
    def num_nodes(self) -> int:
        """The number of nodes and leaves together."""
        return self._spec.num_nodes

    @property
    def num_leaves(self) -> int:
        return self._spec.num_leaves

    @property
    def num_children(self) -> int:
        return self._spec.num_children

    @property
    def none_is_leaf(self) -> bool:
        return self._spec.none_is_leaf

    @property
    def namespace(self) -> str:
        return namespace_of(self._spec)

    def is_leaf(self) -> bool:
        """Return True if the whole tree is one leaf.

        >>> treespec_leaf().is_leaf(), treespec_tuple().is_leaf()
        (True, False)
        """
        return self._spec.is_leaf()

    def children(self) -> list["TreeSpec"]:
        """Return the treespec of each child of the root.

        >>> treevault.tree.tree_structure([1, 2]).children()
        [*, *]
        """
        return list(map(wrap, self._spec.children()))

    @property
    def children_specs(self) -> list["TreeSpec"]:
        return self.children()

    def child(self, index: int) -> "TreeSpec":
        """Return the treespec of one child of the root.

        Args:
            index: The child's position.

        Raises:
            IndexError: The root has no such child.

        >>> treevault.tree.tree_structure({"a": [1], "b": 2}).child(0)
        TreeSpec(list, None, [*])
        """
        return wrap(self._spec.child(index))

    def entries(self) -> list[Any]:
        """Return the index, key or attribute name of each child of the root.

        >>> treevault.tree.tree_structure({"a": [1], "b": 2}).entries()
        ['a', 'b']
        """
        entries = self._spec.entries()
        return list(map(bare, entries)) if self._spec.kind == optree.PyTreeKind.CUSTOM else entries

    def entry(self, index: int) -> Any:
        """Return the index, key or attribute name of one child of the root.

        Args:
            index: The child's position.

        Raises:
            IndexError: The root has no such child.

        >>> treevault.tree.tree_structure({"a": [1], "b": 2}).entry(1)
        'b'
        """
        entry = self._spec.entry(index)
        return bare(entry) if self._spec.kind == optree.PyTreeKind.CUSTOM else entry

    def paths(self) -> list[tuple[Any, ...]]:
        """Return, for each leaf, the entries that lead to it.

        >>> treevault.tree.tree_structure({"a": [1], "b": 2}).paths()
        [('a', 0), ('b',)]
        """
        return [accessor.path for accessor in self.accessors()]

    def accessors(self) -> list[optree.PyTreeAccessor]:
        """Return, for each leaf, a function that gets that leaf from a tree.

        >>> treevault.tree.tree_structure([0, 0]).accessors()[1](["x", "y"])
        'y'
        """
        return [optree.PyTreeAccessor(map(_typed, path)) for path in self._spec.accessors()]

    def flatten_up_to(self, tree: Any) -> list[Any]:
        """Take a tree apart only as deep as this treespec goes.

        Args:
            tree: A tree whose top has this structure.

        Returns:
            The subtrees of `tree` at the places of this treespec's leaves.

        Raises:
            TreeMismatch: The top of `tree` has another structure.

        >>> treevault.tree.tree_structure([0, 0]).flatten_up_to([1, (2, 3)])
        [1, (2, 3)]
        """
        return flatten_up_to(self._spec, tree)

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        """Build a tree of this structure.

        Args:
            leaves: The leaves, in the order of `tree_flatten`.

        Returns:
            The new tree.

        Raises:
            TreeMismatch: The treespec has another number of leaves.

        >>> treevault.tree.tree_structure({"a": [1], "b": 2}).unflatten("xy")
        {'a': ['x'], 'b': 'y'}
        """
        if not isinstance(leaves, list | tuple):
            leaves = list(leaves)
        if len(leaves) != self._spec.num_leaves:
            raise TreeMismatch(
                f"`leaves` has length {len(leaves)}, but the treespec holds {self.num_leaves}"
            )
        return self._spec.unflatten(leaves)

    def __eq__(self, other: object) -> bool:
        return self._spec == other._spec if isinstance(other, TreeSpec) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._spec)

    def __repr__(self) -> str:
        return self._show("\n  ")

    def _show(self, newline: str) -> str:
        if self.is_leaf():
            return "*"
        children = f",{newline}".join(child._show(newline + "  ") for child in self.children())
        return f"TreeSpec({self.type.__name__}, {self.context}, [{children}])"

    def __reduce__(self) -> tuple[Any, ...]:
        # Through `assemble`, since the process that unpickles it has yet to fill the namespace.
        level = (self.type, self.context, self.children(), levels.keys_of(self._spec))
        return assemble, (*level, self.none_is_leaf, self.namespace)


class _AnyLeaf(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, TreeSpec) and instance.is_leaf()


class LeafSpec(TreeSpec, metaclass=_AnyLeaf):
    """`LeafSpec()` equals `treespec_leaf()`, and every leaf's treespec is an instance."""

    __slots__ = ()

    def __init__(self) -> None:
        super().__init__(None, None, ())


def treespec_leaf(*, none_is_leaf: bool = True) -> TreeSpec:
    """Make the treespec of a single leaf.

    Args:
        none_is_leaf: As for `tree_flatten`.

    Returns:
        The treespec.

    >>> treespec_leaf().num_leaves
    1
    """
    return wrap(optree.treespec_leaf(none_is_leaf=none_is_leaf))


def treespec_tuple(iterable: Iterable[TreeSpec] = (), /) -> TreeSpec:
    """Make the treespec of a tuple from the treespecs of its items.

    Args:
        iterable: The treespec of each item.

    Returns:
        The treespec.

    >>> treespec_tuple([treespec_leaf()]).unflatten([5])
    (5,)
    """
    return TreeSpec(tuple, None, iterable)


def treespec_dict(
    mapping: Mapping[Any, TreeSpec] | Iterable[tuple[Any, TreeSpec]] = (), /, **kwargs: TreeSpec
) -> TreeSpec:
    """Make the treespec of a dict from the treespecs of its values. It is called as `dict` is.

    Args:
        mapping, kwargs: The treespec of each value, by key.

    Returns:
        The treespec.

    >>> treespec_dict(w=treespec_leaf()).unflatten([5])
    {'w': 5}
    """
    children = dict(mapping, **kwargs)
    return TreeSpec(dict, list(children), children.values())


def wrap(spec: PyTreeSpec) -> TreeSpec:
    treespec = object.__new__(TreeSpec)
    treespec._spec = spec
    return treespec


def assemble(
    cls: Any,
    context: Any,
    children: Sequence[TreeSpec],
    keys: Sequence[KeyEntry] | None,
    none_is_leaf: bool,
    namespace: str,
) -> TreeSpec:
    inner = [child._spec for child in children]
    return wrap(levels.build(cls, context, inner, keys, none_is_leaf, namespace))


def flatten_up_to(spec: PyTreeSpec, tree: Any) -> list[Any]:
    try:
        return spec.flatten_up_to(tree)
    except ValueError as error:
        raise mismatch(spec, tree) or error from None


def _typed(entry: optree.PyTreeEntry) -> optree.PyTreeEntry:
    cls = _ENTRY_CLASSES.get(type(entry.entry)) if entry.kind == optree.PyTreeKind.CUSTOM else None
    return entry if cls is None else cls(bare(entry.entry), entry.type, entry.kind)
