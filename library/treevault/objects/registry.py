"""The registry: which class a type name stands for. Names are looked up here and nowhere else."""

import dataclasses
import threading
from collections.abc import Callable, Iterable
from enum import Enum
from types import ModuleType
from typing import Any, NamedTuple, TypeVar, overload

from treevault_schemas.errors import Conflict, InvalidInput
from treevault_schemas.tree.types import BUILT_IN, check_type_name

C = TypeVar("C", bound=type)


class NodeFunctions(NamedTuple):
    """A custom node, with the signatures of `torch.utils._pytree.register_pytree_node`."""

    flatten: Callable[[Any], tuple[Iterable[Any], Any]]
    unflatten: Callable[[Iterable[Any], Any], Any]
    to_dumpable_context: Callable[[Any], Any] | None = None
    from_dumpable_context: Callable[[Any], Any] | None = None
    flatten_with_keys: Callable[[Any], tuple[Iterable[tuple[Any, Any]], Any]] | None = None


class Registration(NamedTuple):
    cls: type
    name: str
    aliases: tuple[str, ...] = ()
    functions: NodeFunctions | None = None
    """How to split and build an instance. None for a dataclass, a namedtuple or an enum."""


Listener = Callable[[Registration | None, Registration | None], None]

_lock = threading.RLock()
_by_class: dict[type, Registration] = {}
_by_name: dict[str, Registration] = {}
_listeners: list[Listener] = []


@overload
def register(cls: C, *, name: str | None = None, aliases: Iterable[str] = ()) -> C: ...
@overload
def register(*, name: str | None = None, aliases: Iterable[str] = ()) -> Callable[[C], C]: ...
def register(
    cls: C | None = None, *, name: str | None = None, aliases: Iterable[str] = ()
) -> C | Callable[[C], C]:
    """Let checkpoints that name this dataclass, namedtuple, enum or tensor subclass load.

    Saving needs no registration, and neither does a load with a template that has the class.

    Args:
        cls: The class. Leave it out to use the call as a decorator.
        name: The name in checkpoints. Defaults to `module.qualname`.
        aliases: Names under which the class was saved before.

    Returns:
        The class.

    Raises:
        InvalidInput: The class is of another kind, which needs `tree.register_pytree_node`.
        Conflict: Another class has one of the names.

    >>> @register(name="demo.Point", aliases=["old.Point"])
    ... class Point(NamedTuple):
    ...     x: float
    >>> by_name("old.Point").cls is Point
    True
    """
    if cls is None:
        return lambda later: register(later, name=name, aliases=aliases)
    known = by_class(cls) if isinstance(cls, type) else None
    if known is None and not (describes_itself(cls) or hasattr(cls, "__tensor_unflatten__")):
        raise InvalidInput(
            f"{cls!r} is no dataclass, namedtuple, enum or tensor subclass that flattens itself; "
            "register other classes with treevault.tree.register_pytree_node"
        )
    known = known or Registration(cls, default_name(cls))
    more = [aliases] if isinstance(aliases, str) else list(aliases)
    add(
        known._replace(
            name=name or known.name, aliases=tuple(dict.fromkeys([*known.aliases, *more]))
        )
    )
    return cls


def register_module(module: ModuleType) -> list[type]:
    """Register every dataclass, namedtuple and enum that a module defines.

    Args:
        module: The module. Its nested classes and its imported submodules are searched too.

    Returns:
        The classes that were registered.

    >>> import graphlib
    >>> register_module(graphlib)  # It defines none.
    []
    """
    found: dict[type, None] = {}
    seen: set[int] = set()
    pending: list[Any] = [module]
    while pending:
        item = pending.pop()
        home = item.__name__ if isinstance(item, ModuleType) else str(item.__module__)
        if id(item) not in seen and f"{home}.".startswith(f"{module.__name__}."):
            seen.add(id(item))
            if describes_itself(item):
                found[register(item)] = None
            pending += [v for v in vars(item).values() if isinstance(v, type | ModuleType)]
    return list(found)


def add(new: Registration) -> None:
    """Enter a class in the registry, or raise Conflict if another class has one of its names.

    A class defined again under the same module and qualname, as in a notebook, takes over the
    names. Instances of the old definition still save under them.
    """
    names = [check_type_name(name) for name in (new.name, *new.aliases)]
    with _lock:
        for name in names:
            holder = _by_name.get(name)
            if name in BUILT_IN or (holder and default_name(holder.cls) != default_name(new.cls)):
                owner = default_name(holder.cls) if holder else "a built-in type"
                raise Conflict(
                    f"{default_name(new.cls)} cannot take the name {name!r}: {owner} has it"
                )
        old = _by_class.get(new.cls)
        for listener in _listeners:
            listener(old, new)
        _by_class[new.cls] = new
        _by_name.update({name: new for name, held in _by_name.items() if held is old})
        _by_name.update(dict.fromkeys(names, new))


def remove(cls: type) -> None:
    with _lock:
        if cls not in _by_class:
            raise InvalidInput(f"{default_name(cls)} is not registered")
        old = _by_class.pop(cls)
        for name in [name for name, held in _by_name.items() if held is old]:
            del _by_name[name]
        for listener in _listeners:
            listener(old, None)


def listen(listener: Listener) -> None:
    """Call `listener(old, new)` for each registration so far, and for each change from now on."""
    with _lock:
        _listeners.append(listener)
        for registration in _by_class.values():
            listener(None, registration)


def by_class(cls: type) -> Registration | None:
    return _by_class.get(cls)


def by_name(name: str) -> Registration | None:
    return _by_name.get(name)


def names() -> list[str]:
    return list(_by_name)


def default_name(cls: type) -> str:
    # A script that multiprocessing has spawned is the same script.
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}.{cls.__qualname__}"


def is_namedtuple(cls: type) -> bool:
    return issubclass(cls, tuple) and isinstance(getattr(cls, "_fields", None), tuple)


def describes_itself(cls: object) -> bool:
    return isinstance(cls, type) and (
        dataclasses.is_dataclass(cls) or is_namedtuple(cls) or issubclass(cls, Enum)
    )
