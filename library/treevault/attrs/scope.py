"""Reading and writing attributes while JAX traces, so that each write can be undone."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

import jax
from jax.extend.core import get_opaque_trace_state

from treevault.tree import tree_flatten
from treevault_schemas.errors import Unsupported

Attribute: TypeAlias = tuple[Any, str]

_UNSET = object()
_trace_state: Callable[[], object] = get_opaque_trace_state


class ByAttribute(Mapping[Attribute, Any]):
    """A dict keyed by `(obj, name)` that tells objects apart by identity, so they need no hash."""

    def __init__(self, items: Iterable[tuple[Attribute, Any]] = ()) -> None:
        self._items = {(id(obj), name): ((obj, name), value) for (obj, name), value in items}

    def __getitem__(self, key: Attribute) -> Any:
        return self._items[id(key[0]), key[1]][1]

    def __setitem__(self, key: Attribute, value: Any) -> None:
        self._items[id(key[0]), key[1]] = key, value

    def __iter__(self) -> Iterator[Attribute]:
        return (key for key, _ in self._items.values())

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{key!r}: {value!r}" for key, value in self.items()) + "}"


class Scope:
    """The attributes that one call of a differentiated function has touched."""

    def __init__(self) -> None:
        self.trace = _trace_state()
        self.compiling = _is_compiling()
        self.originals = ByAttribute()
        self._lent = ByAttribute()

    def lend(self, key: Attribute, value: Any) -> None:
        """Set the attribute to a copy of `value`'s containers, which the function may change."""
        leaves, treespec = self._lent[key] = tree_flatten(value)
        self.write(key, treespec.unflatten(leaves))

    def write(self, key: Attribute, value: Any) -> None:
        original = self.originals.get(key, getattr(*key, _UNSET))
        setattr(*key, value)
        self.originals[key] = original

    def is_changed(self, key: Attribute) -> bool:
        leaves, treespec = tree_flatten(getattr(*key))
        lent, lent_treespec = self._lent.get(key, ((), None))
        return treespec != lent_treespec or any(
            now is not before for now, before in zip(leaves, lent, strict=True)
        )


_current: ContextVar[Scope | None] = ContextVar("scope", default=None)


@contextmanager
def open_scope() -> Iterator[Scope]:
    """Open a scope. However the block ends, the attributes get their old values back."""
    scope = Scope()
    token = _current.set(scope)
    try:
        yield scope
    finally:
        _current.reset(token)
        for (obj, name), original in scope.originals.items():
            if original is _UNSET:
                delattr(obj, name)
            else:
                setattr(obj, name, original)


def jax_getattr(obj: Any, name: str) -> Any:
    """Read an attribute in a function that is given to `jvp`, `linearize` or `vjp`.

    Args:
        obj: Any object.
        name: The attribute's name.

    Returns:
        The attribute's value, which is a tracer while the function is differentiated by it.

    Raises:
        Unsupported: JAX is compiling the function, and would keep the present value for good.

    >>> jax_getattr(3.0, "real")
    3.0
    """
    scope = _current.get()
    if not (scope and scope.compiling) and _is_compiling():
        raise Unsupported(
            f"{label(obj, name)} is read in a function that JAX compiles, which would keep "
            "the present value for good; read it outside and pass it in"
        )
    if scope and (obj, name) not in scope.originals:
        scope.lend((obj, name), getattr(obj, name))
    return getattr(obj, name)


def jax_setattr(obj: Any, name: str, value: Any) -> None:
    """Set an attribute in a function that is given to `jvp`, `linearize` or `vjp`.

    Args:
        obj: Any object.
        name: The attribute's name.
        value: A tree of arrays.

    Raises:
        Unsupported: The call is under `jit`, `scan` or `vmap`, which would leave a tracer behind.

    >>> from types import SimpleNamespace
    >>> jax_setattr(box := SimpleNamespace(), "x", 2.0)
    >>> box.x
    2.0
    """
    check_write(obj, name, value)
    if scope := _current.get():
        scope.write((obj, name), value)
    else:
        setattr(obj, name, value)


def check_write(obj: Any, name: str, value: Any) -> None:
    if scope := _current.get():
        foreign = _trace_state() != scope.trace
    else:
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
        foreign = traced or _is_compiling()
    if foreign:
        raise Unsupported(
            f"{label(obj, name)} is set under jit, scan, vmap or another transformation of JAX's "
            "own, which would leave a tracer in it; return the value and set it outside"
        )


def label(obj: Any, name: str) -> str:
    return f"{type(obj).__name__}.{name}"


def _is_compiling() -> bool:
    """Whether JAX is tracing jit, scan or cond, where even constants give a tracer."""
    return isinstance(jax.lax.neg(0), jax.core.Tracer)
