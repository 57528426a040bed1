"""All that is used of JAX without being public. A test fails when one of these moves."""

from contextlib import AbstractContextManager
from typing import Any

from jax._src.distributed import global_state
from jax._src.tree_util import _registry

NODE_TYPES: dict[type, Any] = _registry
"""Each class that is registered as a pytree node, oldest first, with its `from_iter`."""


def coordination_client() -> Any:
    """Return the client of the key-value store that `jax.distributed.initialize` started."""
    return global_state.client


def shut_down_under(lock: AbstractContextManager[Any]) -> None:
    """Have `jax.distributed.shutdown`, which has no hook of its own, take this lock first."""

    def shutdown() -> None:
        with lock:
            type(global_state).shutdown(global_state)  # type: ignore[no-untyped-call]

    vars(global_state)["shutdown"] = shutdown
