"""Derivatives of functions that keep state in object attributes.

The function is turned into one with explicit state, which JAX's public API then differentiates.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from treevault.attrs.scope import Attribute, ByAttribute, check_write, label, open_scope
from treevault.attrs.scope import jax_getattr as jax_getattr
from treevault.attrs.scope import jax_setattr as jax_setattr
from treevault.objects.zero import Zero
from treevault_schemas.errors import InvalidInput, TreeMismatch

Triple: TypeAlias = tuple[Any, str, Any]
Given: TypeAlias = Mapping[Attribute, Any] | Iterable[Triple]


def jvp(
    f: Callable[..., Any],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    attr_tangents: Given = (),
) -> tuple[Any, Any, list[Triple]]:
    """Call `f` and compute its directional derivative, as `jax.jvp` does, through attributes too.

    Args:
        f: A function that reaches attributes with `jax_getattr` and `jax_setattr`.
        primals: The arguments of `f`.
        tangents: A tangent for each argument. A `Zero` stands for zeros.
        attr_tangents: `(obj, name, tangent)` for each attribute to differentiate by.

    Returns:
        `(out, out_tangent, [(obj, name, tangent)])`. The list has the attributes of
        `attr_tangents`, and then any others that `f` has set.

    Raises:
        TreeMismatch: A tangent has another structure or shape than its value.

    >>> from types import SimpleNamespace
    >>> box = SimpleNamespace(x=3.0)
    >>> square = lambda: jax_setattr(box, "x", jax_getattr(box, "x") ** 2)
    >>> _, _, [(_, _, tangent)] = jvp(square, (), (), [(box, "x", 1.0)])
    >>> float(box.x), float(tangent)
    (9.0, 6.0)
    """
    given = _by_attribute(attr_tangents)
    explicit = _Explicit(f, given)
    (out, after), (out_tangent, after_tangents) = jax.jvp(
        explicit,
        (tuple(primals), list(explicit.before.values())),
        (_fit(tuple(primals), tuple(tangents), "tangents"), _fit_each(explicit.before, given)),
    )
    pairs = zip(explicit.finish(after), after_tangents, strict=True)
    return out, out_tangent, [(obj, name, tangent) for (obj, name), tangent in pairs]


def linearize(
    f: Callable[..., Any], *primals: Any, attrs: Iterable[Attribute] = ()
) -> tuple[Any, Callable[..., tuple[Any, ByAttribute]]]:
    """Call `f` and return its linear approximation, as `jax.linearize` does.

    Args:
        f: A function that reaches attributes with `jax_getattr` and `jax_setattr`.
        *primals: The arguments of `f`.
        attrs: `(obj, name)` for each attribute to differentiate by.

    Returns:
        `(out, linear)`. `linear(*tangents, attr_tangents={(obj, name): tangent})` returns
        `(out_tangent, {(obj, name): tangent})`, for `attrs` and for all that `f` has set.

    Raises:
        InvalidInput: `linear` is given a tangent for an attribute that is not in `attrs`.

    >>> from types import SimpleNamespace
    >>> box = SimpleNamespace(x=3.0)
    >>> _, linear = linearize(lambda: jax_getattr(box, "x") ** 2, attrs=[(box, "x")])
    >>> float(linear(attr_tangents=[(box, "x", 1.0)])[0])
    6.0
    """
    explicit = _Explicit(f, attrs)
    (out, after), push = jax.linearize(explicit, primals, list(explicit.before.values()))
    outputs = explicit.finish(after)

    def linear(*tangents: Any, attr_tangents: Given = ()) -> tuple[Any, ByAttribute]:
        state = _fit_each(explicit.before, _by_attribute(attr_tangents))
        out_tangent, after_tangents = push(_fit(primals, tangents, "tangents"), state)
        return out_tangent, ByAttribute(zip(outputs, after_tangents, strict=True))

    return out, linear


def vjp(
    f: Callable[..., Any], *primals: Any, attrs: Iterable[Attribute] = ()
) -> tuple[Any, Callable[..., tuple[tuple[Any, ...], ByAttribute]]]:
    """Call `f` and return its pullback, as `jax.vjp` does.

    Args:
        f: A function that reaches attributes with `jax_getattr` and `jax_setattr`.
        *primals: The arguments of `f`.
        attrs: `(obj, name)` for each attribute to differentiate by.

    Returns:
        `(out, pullback)`. `pullback(cotangent, attr_cotangents={(obj, name): cotangent})` takes
        cotangents for the attributes' values after the call. It returns
        `(arg_cotangents, {(obj, name): cotangent})`, for the values of `attrs` before the call.

    Raises:
        TreeMismatch: `pullback` is given a cotangent of another structure or shape than its value.

    >>> from types import SimpleNamespace
    >>> box = SimpleNamespace(x=3.0)
    >>> _, pullback = vjp(lambda: jax_getattr(box, "x") ** 2, attrs=[(box, "x")])
    >>> float(pullback(1.0)[1][box, "x"])
    6.0
    """
    explicit = _Explicit(f, attrs)
    (out, after), pull = jax.vjp(explicit, primals, list(explicit.before.values()))
    outputs = explicit.finish(after)

    def pullback(
        cotangent: Any, *, attr_cotangents: Given = ()
    ) -> tuple[tuple[Any, ...], ByAttribute]:
        state = _fit_each(outputs, _by_attribute(attr_cotangents))
        arguments, before = pull((_fit(out, cotangent, "cotangent"), state))
        return arguments, ByAttribute(zip(explicit.before, before, strict=True))

    return out, pullback


class _Explicit:
    """`f` as a pure function from (arguments, attribute values) to (result, attribute values)."""

    def __init__(self, f: Callable[..., Any], attrs: Iterable[Attribute]) -> None:
        self._f = f
        self.before = ByAttribute((key, _snapshot(jax_getattr(*key))) for key in attrs)
        self._changed = ByAttribute()

    def __call__(self, arguments: Sequence[Any], values: Sequence[Any]) -> tuple[Any, list[Any]]:
        with open_scope() as scope:
            for key, value in zip(self.before, values, strict=True):
                scope.lend(key, value)
            out = self._f(*arguments)
            for key in scope.originals:
                if (changed := scope.is_changed(key)) or key in self.before:
                    self._changed[key] = changed
            return out, [getattr(*key) for key in self._changed]

    def finish(self, values: Sequence[Any]) -> ByAttribute:
        """Apply all the writes of `f` to the objects, or none. Returns the new values."""
        after = ByAttribute(zip(self._changed, values, strict=True))
        writes = [(*key, _snapshot(value)) for key, value in after.items() if self._changed[key]]
        for write in writes:
            check_write(*write)
        for write in writes:
            jax_setattr(*write)
        return after


def _snapshot(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf, tree)  # New containers around the same leaves.


def _by_attribute(given: Given) -> ByAttribute:
    if isinstance(given, Mapping):
        return ByAttribute(given.items())
    found = ByAttribute()
    for obj, name, tangent in given:
        if (obj, name) in found:
            raise InvalidInput(f"{label(obj, name)} is given two tangents")
        found[obj, name] = tangent
    return found


def _fit_each(values: ByAttribute, tangents: ByAttribute) -> list[Any]:
    if strangers := [label(*key) for key in tangents if key not in values]:
        raise InvalidInput(f"no derivative goes through {', '.join(strangers)}; add it to attrs=")
    return [
        _fit(value, tangents[key], label(*key)) if key in tangents else jax.tree.map(_zeros, value)
        for key, value in values.items()
    ]


def _fit(primal: Any, tangent: Any, place: str) -> Any:
    """Check a tangent against its primal, and return it with an array for each Zero."""
    wanted: object = jax.tree.structure(primal)
    got: object = jax.tree.structure(tangent)
    if wanted != got:
        raise TreeMismatch.at(place, f"the tangent's tree is {got}, and the value's is {wanted}")

    def fit_leaf(path: Any, value: Any, leaf: Any) -> Any:
        where = place + jax.tree_util.keystr(path)
        if np.shape(leaf) != np.shape(value):
            cause = f"the tangent has the shape {np.shape(leaf)}, and the value {np.shape(value)}"
            raise TreeMismatch.at(where, cause)
        if not isinstance(leaf, Zero):
            return leaf
        zeros = _zeros(value)
        if leaf not in (Zero(leaf.shape, zeros.dtype), Zero(leaf.shape, jnp.result_type(value))):
            raise TreeMismatch.at(where, f"the tangent is {leaf.dtype}, and must be {zeros.dtype}")
        return zeros

    return jax.tree.map_with_path(fit_leaf, primal, tangent)


def _zeros(value: Any) -> Any:
    if jnp.issubdtype(jnp.result_type(value), jnp.inexact):
        return jnp.zeros_like(value)
    return np.zeros(np.shape(value), jax.dtypes.float0)
