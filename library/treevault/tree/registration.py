"""Making a class a node. Without `namespace` it joins the registry, and so can be saved."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from treevault.objects import registry
from treevault.objects.freezing import decode_context, encode_context, freeze
from treevault.objects.registry import NodeFunctions, Registration
from treevault.objects.user_classes import attributes_of
from treevault.tree import namespaces
from treevault.tree.fields import through_init, with_attributes
from treevault_schemas.errors import InvalidInput, Unsupported
from treevault_schemas.tree.scalars import Json
from treevault_schemas.tree.types import check_type_name

Context: TypeAlias = Any
DumpableContext: TypeAlias = Json
FlattenFn: TypeAlias = Callable[[Any], tuple[Iterable[Any], Context]]
UnflattenFn: TypeAlias = Callable[[Iterable[Any], Context], Any]
ToDumpableContextFn: TypeAlias = Callable[[Context], DumpableContext]
FromDumpableContextFn: TypeAlias = Callable[[DumpableContext], Context]


@dataclasses.dataclass(frozen=True, slots=True)
class ConstantNode:
    """The context of a class registered with `register_constant`."""

    value: Any


def register_pytree_node(
    cls: type,
    flatten_fn: FlattenFn,
    unflatten_fn: UnflattenFn,
    *,
    serialized_type_name: str | None = None,
    to_dumpable_context: ToDumpableContextFn | None = None,
    from_dumpable_context: FromDumpableContextFn | None = None,
    flatten_with_keys_fn: Callable[[Any], tuple[Iterable[tuple[Any, Any]], Any]] | None = None,
    namespace: str = "",
) -> None:
    """Make a class a node, for the tree functions and for the vault.

    Args:
        cls: The class. Its subclasses are not affected.
        flatten_fn: Takes an instance, and returns `(children, context)`.
        unflatten_fn: Takes `children` and `context`, and returns an instance.
        serialized_type_name: The name in checkpoints and treespecs. Defaults to `module.qualname`.
        to_dumpable_context: Turns a context into JSON. A context made of plain values and
            registered classes needs none.
        from_dumpable_context: Undoes `to_dumpable_context`.
        flatten_with_keys_fn: Like `flatten_fn`, with a `(key entry, child)` pair for each child.
            The `_with_path` functions need it.
        namespace: Register only for calls that name this namespace. The vault names none.

    Raises:
        InvalidInput: The class is registered already.
        Conflict: Another class has the name.

    >>> class Row(list): ...
    >>> register_pytree_node(Row, lambda row: (row, None), lambda items, _: Row(items))
    >>> from treevault.tree import tree_leaves
    >>> tree_leaves(Row([1, 2]))
    [1, 2]
    """
    if (to_dumpable_context is None) != (from_dumpable_context is None):
        raise InvalidInput(
            f"Both to_dumpable_context and from_dumpable_context are needed for {cls}, or neither"
        )
    functions = NodeFunctions(
        flatten_fn, unflatten_fn, to_dumpable_context, from_dumpable_context, flatten_with_keys_fn
    )
    _register(cls, serialized_type_name, functions, namespace)


def register_dataclass(
    cls: type,
    *,
    field_names: Sequence[str] | None = None,
    drop_field_names: Sequence[str] | None = None,
    serialized_type_name: str | None = None,
    namespace: str = "",
) -> None:
    """Make a class a node as torch does: rebuilt by `__init__`, with no leaf for a None field.

    Args:
        cls: A dataclass, or any class whose `__init__` takes `field_names`.
        field_names: The attributes that are children. Defaults to a dataclass's `__init__` fields.
        drop_field_names: The fields to leave out. Without any, a checkpoint holds every attribute.
        serialized_type_name, namespace: As for `register_pytree_node`.

    Raises:
        InvalidInput: The two lists do not cover the fields, or the class is registered already.

    >>> @dataclasses.dataclass
    ... class Layer:
    ...     weight: float
    ...     bias: float | None = None
    >>> register_dataclass(Layer)
    >>> from treevault.tree import tree_leaves
    >>> tree_leaves(Layer(2.0))
    [2.0]
    """
    complete = False
    if dataclasses.is_dataclass(cls):
        taken = [field.name for field in dataclasses.fields(cls) if field.init]
        if field_names is not None:
            _check_fields(cls, set(field_names), set(taken) - set(drop_field_names or ()))
        field_names = taken if field_names is None else field_names
        complete = len(field_names) == len(taken)
    elif field_names is None:
        raise InvalidInput(f"field_names must be specified for {cls}, which is no dataclass")
    functions = through_init(cls, tuple(field_names))
    _register(cls, serialized_type_name, functions, namespace, tree_only=complete)


def register_constant(
    cls: type, *, serialized_type_name: str | None = None, namespace: str = ""
) -> None:
    """Make a class a node without leaves. Its instances become a part of the treespec.

    Args:
        cls: A class with its own `__eq__` and `__hash__`.
        serialized_type_name, namespace: As for `register_pytree_node`.

    >>> @dataclasses.dataclass(frozen=True)
    ... class Sizes:
    ...     width: int
    >>> register_constant(Sizes)
    >>> from treevault.tree import tree_leaves
    >>> tree_leaves([Sizes(8), 1])
    [1]
    """
    for method, unfit in (("__eq__", object.__eq__), ("__hash__", None)):
        if getattr(cls, method) is unfit:
            raise TypeError(
                f"register_constant(cls) expects `cls` to have a non-default `{method}` "
                "implementation."
            )
    # A checkpoint knows enums and namedtuples as what they are.
    whole = registry.describes_itself(cls) and not dataclasses.is_dataclass(cls)

    def flatten(value: Any) -> tuple[list[Any], ConstantNode]:
        return [], ConstantNode(value)

    def dump(context: ConstantNode) -> Json:
        if not whole and inspect.getattr_static(cls, "__new__") is not vars(object)["__new__"]:
            raise Unsupported(f"a {cls.__name__} is more than its attributes; it cannot be rebuilt")
        state = context.value if whole else attributes_of(context.value)
        freeze(state)  # Refuses functions, for which a context would hold stand-ins.
        return encode_context(state)

    def load(data: Json) -> ConstantNode:
        state = decode_context(data)
        return ConstantNode(state if whole else with_attributes(object.__new__(cls), state))

    functions = NodeFunctions(flatten, lambda _, context: context.value, dump, load, flatten)
    _register(cls, serialized_type_name, functions, namespace, tree_only=whole)


def deregister_pytree_node(cls: type, *, namespace: str = "") -> None:
    """Undo the registration of a class, and free its type name.

    Args:
        cls: The class.
        namespace: The namespace that it was registered for, if any.

    Raises:
        InvalidInput: The class is not registered.

    >>> class Row(list): ...
    >>> register_pytree_node(Row, lambda row: (row, None), lambda items, _: Row(items))
    >>> deregister_pytree_node(Row)
    """
    if not namespace:
        registry.remove(cls)
    elif namespaces.is_local(cls, namespace):
        namespaces.set_local(cls, namespace, None)
    else:
        raise InvalidInput(f"{cls} is not registered in the namespace {namespace!r}")


def _register(
    cls: type, name: str | None, functions: NodeFunctions, namespace: str, tree_only: bool = False
) -> None:
    if not isinstance(cls, type):
        raise TypeError(f"only a class can be a pytree node, not {cls!r:.80}")
    known = registry.by_class(cls) or Registration(cls, registry.default_name(cls))
    taken = known.functions or cls in namespaces.tree_only
    if cls in namespaces.FIXED or (namespaces.is_local(cls, namespace) if namespace else taken):
        raise InvalidInput(f"{cls} is already registered as a pytree node")
    new = known._replace(name=check_type_name(name or known.name), functions=functions)
    if namespace:
        namespaces.set_local(cls, namespace, new)
    elif tree_only:
        namespaces.tree_only[cls] = functions
        try:
            registry.add(new._replace(functions=None))
        except BaseException:
            del namespaces.tree_only[cls]
            raise
    else:
        registry.add(new)


def _check_fields(cls: type, given: set[str], wanted: set[str]) -> None:
    faults = [
        f"{label} fields: {sorted(names)}"
        for label, names in (("Missing", wanted - given), ("Unexpected", given - wanted))
        if names
    ]
    if faults:
        raise InvalidInput(
            f"field_names and drop_field_names must share out what {cls.__name__}.__init__ takes. "
            + ". ".join(faults)
        )


def _register_namedtuple(cls: type, *, serialized_type_name: str) -> None:
    """Do `treevault.register` under torch's name for it."""
    registry.register(cls, name=serialized_type_name)
