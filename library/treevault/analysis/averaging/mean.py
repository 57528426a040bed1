"""The weighted mean of arrays, in their own dtype and with one term in memory at a time."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from treevault_schemas.errors import InvalidInput
from treevault_schemas.tree.dtypes import NDArray, numpy_dtype

MAX_AVERAGED = 1000

_COMPONENTS = {"complex32": np.dtype(np.float16)}


def check_weights(count: int, weights: Iterable[Any] | None) -> list[float]:
    """Return one weight for each of `count` checkpoints, scaled so that the largest is 1."""
    if not 1 <= count <= MAX_AVERAGED:
        raise InvalidInput(f"an average is of 1 to {MAX_AVERAGED} checkpoints, not {count}")
    try:
        given = [1.0] * count if weights is None else [float(weight + 0) for weight in weights]
    except (TypeError, ValueError, OverflowError):
        given = []
    if len(given) != count or not all(0 <= weight < math.inf for weight in given) or not any(given):
        raise InvalidInput(
            f"weights has one finite number for each of the {count} checkpoints, none negative "
            f"and not all 0; it is {weights!r:.200}"
        )
    return [weight / max(given) for weight in given]


@np.errstate(all="ignore")
def mean(terms: Iterable[NDArray], weights: Sequence[float], dtype: str) -> NDArray:
    """Average flat arrays of a stored dtype. Real and imaginary parts are averaged separately."""
    stored = numpy_dtype(dtype)
    real = np.finfo(stored).dtype if stored.kind == "c" else _COMPONENTS.get(dtype, stored)
    wide = real if real.itemsize >= 8 else np.dtype(np.float64)
    # A term of weight 0 is skipped, since 0 times its NaN would still be a NaN.
    weighted = (
        term.view(real).astype(wide, copy=False) * weight
        for term, weight in zip(terms, weights, strict=True)
        if weight
    )
    total = next(weighted)
    if real is not wide:
        for term in weighted:
            total += term
        total /= math.fsum(weights)
        return total.astype(real)
    # No wider float is portable. So carry each addition's rounding error along (Knuth's two-sum),
    # and keep a scaled-down sum for the elements whose sum overflows.
    shrink = 0.5 ** len(weights).bit_length()
    error, shrunk = np.zeros_like(total), total * shrink
    for term in weighted:
        grown = total + term
        taken = grown - total
        error += (total - (grown - taken)) + (term - taken)
        total = grown
        shrunk += term * shrink
    divisor = math.fsum(weights)
    exact = np.where(error == 0, total, total + error) / divisor  # Adding 0.0 would lose -0.0.
    return np.where(np.isfinite(exact), exact, shrunk / divisor / shrink)
