"""What was read of projects, tokens and sessions within the last second."""

import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from anyio import to_thread

T = TypeVar("T")

FRESH_SECONDS = 1.0
"""How long it may take until a change holds on every worker and replica."""


class Recent:
    """Spares most requests a trip to the catalog. An error is not kept, so what is new is found."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        # A new dict, so that a read that began before a change puts its answer in the old one.
        self._answers: dict[Hashable, Any] = {}
        self._until = time.monotonic() + FRESH_SECONDS

    async def get(self, read: Callable[..., T], *arguments: Hashable) -> T:
        """Return `read(*arguments)`, which runs in a thread unless its answer is fresh."""
        if time.monotonic() >= self._until:
            self.forget()
        answers, key = self._answers, (read, *arguments)
        if key not in answers:
            answers[key] = await to_thread.run_sync(read, *arguments)
        answer: T = answers[key]
        return answer
