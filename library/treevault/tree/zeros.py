"""Trees of zeros, real or symbolic, and sums that skip the symbolic ones."""

from collections.abc import Callable
from functools import reduce
from typing import Any

from treevault.objects.adapters import adapter, framework_named, in_use
from treevault.objects.zero import Zero
from treevault.tree.key_entries import keystr
from treevault.tree.key_paths import key_paths
from treevault.tree.traversal import PyTree, tree_flatten
from treevault_schemas.errors import InvalidInput, TreeMismatch
from treevault_schemas.tree.arrays import Form

_NUMBERS = (bool, int, float, complex)


def zeros_like(tree: PyTree, symbolic: bool = False, *, namespace: str = "") -> PyTree:
    """Replace each array by zeros of its own framework, or by a Zero, and each number by 0.

    Args:
        tree: Any tree. Leaves that are neither arrays nor numbers stay as they are.
        symbolic: Give a `Zero` for each array, which takes no memory.
        namespace: As for `tree_flatten`.

    Returns:
        A new tree of the same structure.

    >>> import numpy as np
    >>> zeros_like({"w": np.ones(3), "step": 7, "name": "adam"}, symbolic=True)
    {'w': Zero(shape=(3,), dtype='float64'), 'step': 0, 'name': 'adam'}
    """

    # The first adapter to have zeros takes any array, so it is asked last.
    makers = [library.zeros for library in reversed(in_use()) if library.zeros]

    def zeros(leaf: Any) -> Any:
        if not _is_array(leaf):
            return type(leaf)() if type(leaf) in _NUMBERS else leaf
        if symbolic:
            return Zero(leaf.shape, leaf.dtype)
        return next(maker for maker in makers if isinstance(leaf, maker.arrays)).like(leaf)

    return _map(lambda leaf: leaf if _is_zero(leaf) else zeros(leaf), [tree], namespace)


def instantiate_zeros(tree: PyTree, framework: str = "numpy", *, namespace: str = "") -> PyTree:
    """Replace each Zero by an array of zeros.

    Args:
        tree: Any tree.
        framework: Whose arrays to make: "numpy", "torch" or "jax".
        namespace: As for `tree_flatten`.

    Returns:
        A new tree, with the other leaves as they were.

    Raises:
        Unsupported: The framework lacks a Zero's dtype.

    >>> instantiate_zeros([Zero((2,), "int8")])
    [array([0, 0], dtype=int8)]
    """
    arrays, maker = framework_named(framework), adapter(framework).zeros
    assert maker is not None

    def zeros(zero: Zero) -> Any:
        form = Form(zero.dtype, zero.shape)
        arrays.check(form, None, None)
        return maker.of_form(form)

    return _map(lambda leaf: zeros(leaf) if _is_zero(leaf) else leaf, [tree], namespace)


def tree_add(tree: PyTree, *rests: PyTree, namespace: str = "") -> PyTree:
    """Add trees leaf by leaf. `x + Zero` is `x` itself, not a copy.

    Args:
        tree, rests: Trees of one structure, whose leaves are arrays, Zeros, numbers or None.
        namespace: As for `tree_flatten`.

    Returns:
        The tree of sums.

    Raises:
        TreeMismatch: Two leaves differ in shape or dtype, or the structures differ.

    >>> import numpy as np
    >>> tree_add({"w": np.ones(2), "n": 1}, {"w": Zero((2,), "float64"), "n": 2})
    {'w': array([1., 1.]), 'n': 3}
    """
    return _map(lambda *leaves: reduce(_add, leaves), [tree, *rests], namespace)


def _add(a: Any, b: Any) -> Any:
    if a is None and b is None:
        return None
    forms = [Zero(leaf.shape, leaf.dtype) if _is_array(leaf) else None for leaf in (a, b)]
    if forms[0] is None or forms[1] is None:
        # A Python number has no dtype of its own.
        fits = all(
            form.shape == () if form else type(leaf) in _NUMBERS
            for leaf, form in zip((a, b), forms, strict=True)
        )
    else:
        fits = forms[0] == forms[1]
    if not fits:
        first, second = (
            Form(form.dtype, form.shape) if form else type(leaf).__name__
            for leaf, form in zip((a, b), forms, strict=True)
        )
        raise TreeMismatch(f"cannot add {first} and {second}")
    return a if _is_zero(b) else b if _is_zero(a) else a + b


def _map(function: Callable[..., Any], trees: list[PyTree], namespace: str) -> PyTree:
    """Map over the trees with each Zero as a leaf, and name the path in any refusal."""
    leaves, treespec = tree_flatten(trees[0], _is_zero, namespace=namespace)
    results: list[Any] = []
    for row in zip(leaves, *map(treespec.flatten_up_to, trees[1:]), strict=True):
        try:
            results.append(function(*row))
        except InvalidInput as error:
            path = key_paths(treespec, strict=False)[len(results)]
            raise type(error).at(keystr(path), str(error)) from None
    return treespec.unflatten(results)


def _is_zero(leaf: Any) -> bool:
    return type(leaf) is Zero


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)
