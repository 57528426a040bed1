"""State that lives in object attributes: saving it, and differentiating through it with JAX.

`track.py` has `track` and `track_rng`. `autodiff.py` has the derivatives, which need JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from treevault.attrs.track import track, track_rng

if TYPE_CHECKING:
    from treevault.attrs.autodiff import jax_getattr, jax_setattr, jvp, linearize, vjp

__all__ = ["jax_getattr", "jax_setattr", "jvp", "linearize", "track", "track_rng", "vjp"]


def __getattr__(name: str) -> Any:
    if name in __all__:  # These need JAX.
        return getattr(import_module("treevault.attrs.autodiff"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
