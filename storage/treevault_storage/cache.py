"""A cache for what was read from files that never change."""

import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from cachetools import LRUCache

V = TypeVar("V")


class Cache(Generic[V]):
    """Keeps the values that were used last, up to a total weight. Safe from any thread."""

    def __init__(self, limit: int, weigh: Callable[[V], int]) -> None:
        # A value that is heavier than the limit is kept alone.
        self._limit, self._weigh = limit, lambda value: min(limit, 1 + weigh(value))
        self.clear()
        os.register_at_fork(after_in_child=self.clear)  # Another thread may have held the lock.

    def clear(self) -> None:
        self._lock = threading.RLock()
        self._values: LRUCache[str, V] = LRUCache(self._limit, self._weigh)

    def get(self, key: str) -> V | None:
        with self._lock:
            return self._values.get(key)

    def put(self, key: str, value: V) -> V:
        with self._lock:
            self._values[key] = value
        return value
