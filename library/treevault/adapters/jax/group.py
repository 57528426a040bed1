"""The processes of `jax.distributed`, which talk through its coordination service."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax

from treevault.adapters.jax.private import coordination_client, shut_down_under
from treevault.ranks.board import Job
from treevault_schemas.errors import Unavailable


def current_job(process_group: Any) -> Job | None:
    is_up = process_group is None and jax.distributed.is_initialized() and jax.process_count() > 1
    return _job_of(coordination_client()) if is_up else None


@lru_cache(maxsize=1)
def _job_of(client: Any) -> Job:
    job = Job(ServiceBoard(client), jax.process_index(), jax.process_count())
    shut_down_under(job.turns["save"])  # A background save needs the service until it commits.
    return job


class ServiceBoard:
    def __init__(self, client: Any) -> None:
        self._client = client

    def put(self, key: str, value: bytes) -> None:
        _call(self._client.key_value_set_bytes, key, value, True)

    def put_new(self, key: str, value: bytes) -> bytes:
        _call(self._client.key_value_set_bytes, key, value, False, expected="ALREADY_EXISTS")
        return self.get(key)

    def get(self, key: str) -> bytes:
        return _call(self._client.key_value_try_get_bytes, key, expected="NOT_FOUND") or b""

    def delete(self, key: str) -> None:
        _call(self._client.key_value_delete, key)


def _call(method: Callable[..., Any], key: str, *arguments: Any, expected: str = "") -> Any:
    """Call the service. Returns None if it answers with the `expected` status."""
    try:
        return method(f"treevault/{key}", *arguments)
    except jax.errors.JaxRuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        if expected and cause.startswith(expected):
            return None
        raise Unavailable(
            f"the coordination service of jax.distributed, in process 0, is gone: {cause:.300}"
        ) from error
