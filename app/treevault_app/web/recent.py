"""A cache for what is slow to work out from checkpoints, which never change."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """The values used last, up to a total weight. The very last one stays, whatever it weighs.

    >>> recent = Recent(capacity=3, weigh=len)
    >>> for key in ("ab", "c", "de"):
    ...     _ = recent.keep(key, key.upper())
    >>> recent.get("ab"), recent.get("c"), recent.get("de")
    (None, 'C', 'DE')
    """

    def __init__(self, capacity: int, weigh: Callable[[T], int]) -> None:
        self._capacity, self._weigh = capacity, weigh
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
            return self._values.get(key)

    def keep(self, key: Hashable, value: T) -> T:
        with self._lock:
            self._values[key] = value
            self._values.move_to_end(key)
            weight = sum(map(self._weigh, self._values.values()))
            while weight > self._capacity and len(self._values) > 1:
                weight -= self._weigh(self._values.popitem(last=False)[1])
        return value
