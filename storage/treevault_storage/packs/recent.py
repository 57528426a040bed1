"""A cache of the values that were used last, within a bound on their total weight."""

from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

V = TypeVar("V")


class Recent(Generic[V]):
    """It is safe from any thread, and has no lock that a forked child could inherit."""

    def __init__(self, limit: int, weigh: Callable[[V], int]) -> None:
        self._limit, self._weigh = limit, weigh
        self._young: dict[str, V] = {}
        self._old: dict[str, V] = {}
        self._weight = 0

    def get(self, key: str) -> V | None:
        with suppress(KeyError):
            return self._young[key]
        value = self._old.get(key)
        if value is not None:
            self.put(key, value)
        return value

    def put(self, key: str, value: V) -> None:
        if self._weight > self._limit // 2:
            self._old, self._young, self._weight = self._young, {}, 0
        self._young[key] = value
        self._weight += 1 + self._weigh(value)
