"""`jax.distributed` as a Group, through the key-value store of its coordination service.

Device collectives would have no timeout, and could not run beside those of the training step.
"""

import itertools
from typing import Any

import jax
from jax._src.distributed import global_state

from treevault.ranks.group import Group, absent_rank

_saves = itertools.count()


def current_group(timeout: float) -> Group | None:
    return (
        JaxGroup(timeout) if jax.distributed.is_initialized() and jax.process_count() > 1 else None
    )


class JaxGroup:
    def __init__(self, timeout: float) -> None:
        self.rank, self.size = jax.process_index(), jax.process_count()
        self._timeout = timeout
        self._client: Any = global_state.client
        self._save = 0
        self._rounds = itertools.count()
        self._read_by_all: list[str] = []

    def join(self) -> None:
        # Keys are numbered by save, so that a rank that comes late never meets the next attempt.
        self._save = next(_saves)

    def gather(self, message: bytes) -> list[bytes]:
        key = self._next_key()
        if self.rank:
            self._call(self._client.key_value_set_bytes, f"{key}/{self.rank}", message)
            return []
        messages = [message] + [self._get(f"{key}/{rank}") for rank in range(1, self.size)]
        for done in [key, *self._read_by_all]:
            self._call(self._client.key_value_delete, done)
        self._read_by_all.clear()
        return messages

    def broadcast(self, message: bytes) -> bytes:
        key = self._next_key()
        if self.rank:
            return self._get(key)
        self._call(self._client.key_value_set_bytes, key, message)
        self._read_by_all.append(key)  # So it will be, once the next gather is through.
        return message

    def _next_key(self) -> str:
        return f"treevault/{self._save}/{next(self._rounds)}"

    def _get(self, key: str) -> bytes:
        return bytes(
            self._call(self._client.blocking_key_value_get_bytes, key, int(self._timeout * 1000))
        )

    def _call(self, function: Any, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except jax.errors.JaxRuntimeError as error:
            raise absent_rank(self._timeout, error) from error
