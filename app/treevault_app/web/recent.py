"""What open pages were drawn from, kept for their further requests.

Stored bytes can be damaged at any time, so loading a page always reads them anew.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """The values used last, up to a total weight. The very last one stays, whatever it weighs.

    >>> recent = Recent(capacity=3, weigh=len)
    >>> [recent.renew(key, key.upper) for key in ("ab", "c", "de")]
    ['AB', 'C', 'DE']
    >>> recent.reuse("c", str), recent.reuse("ab", str)
    ('C', '')
    """

    def __init__(self, capacity: int, weigh: Callable[[T], int]) -> None:
        self._capacity, self._weigh = capacity, weigh
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = threading.Lock()

    def reuse(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
        return self.renew(key, make)

    def renew(self, key: Hashable, make: Callable[[], T]) -> T:
        """Make the value again. If that fails, the old one is forgotten too."""
        with self._lock:
            self._values.pop(key, None)
        value = make()
        with self._lock:
            self._values[key] = value
            weight = sum(map(self._weigh, self._values.values()))
            while weight > self._capacity and len(self._values) > 1:
                weight -= self._weigh(self._values.popitem(last=False)[1])
        return value
