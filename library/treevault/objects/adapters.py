"""The fixed list of adapters. An adapter is imported only after the program has its library."""

import sys
from functools import cache
from importlib import import_module

from treevault.objects.codecs import Adapter, Framework
from treevault_schemas.errors import InvalidInput, UnknownType

LIBRARIES = {
    "builtins": "treevault.adapters.standard",
    "numpy": "treevault.adapters.numpy",
    "treevault": "treevault.adapters.lazy",
    "optax": "treevault.adapters.optax",
    "flax": "treevault.adapters.flax",
    "equinox": "treevault.adapters.equinox",
    "omegaconf": "treevault.adapters.omegaconf",
    "tensordict": "treevault.adapters.tensordict",
    "torch": "treevault.adapters.torch",
    "jax": "treevault.adapters.jax",
}


@cache
def adapter(library: str) -> Adapter:
    try:
        found: Adapter = import_module(LIBRARIES[library]).ADAPTER
    except ModuleNotFoundError as error:
        raise UnknownType(
            f"this needs {error.name}, which is not installed; install it, or load arrays with "
            "framework='numpy' and other types with unknown='opaque'"
        ) from None
    return found


def in_use() -> list[Adapter]:
    """List the adapters of the libraries that the program has imported."""
    return [adapter(library) for library in LIBRARIES if sys.modules.get(library)]


def framework_named(name: str) -> Framework:
    found = adapter(name).framework if name in LIBRARIES else None
    if found is None:
        raise InvalidInput(f"framework is 'numpy', 'torch' or 'jax', not {name!r}")
    return found
