"""This machine's clock, and the store's. Whatever expires goes by the store's."""

import time
import uuid
from datetime import UTC, datetime, timedelta

from treevault_schemas.errors import Forbidden
from treevault_storage.backends import Backend
from treevault_storage.layout import HOLDS

SECOND = 1_000_000
DAY = 24 * 3600 * SECOND
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def now() -> int:
    """Return this machine's time, in microseconds since 1970."""
    return time.time_ns() // 1000


class StoreClock:
    """Asks a store for its time, by writing an empty file."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._undeleted: list[str] = []
        """Files that a bucket would not let go. They are used again, so that they stay few."""

    def now(self) -> int:
        try:
            key = self._undeleted.pop()
        except IndexError:  # If this process dies, the file expires like any hold.
            key = f"{HOLDS}/{uuid.uuid4().hex}.clock."
        self._backend.touch(key)
        stat = self._backend.stat(key)
        try:
            self._backend.remove([key])
        except Forbidden:
            self._undeleted.append(key)
        return stat.modified if stat else self.now()  # gc took it while this process was paused.


def as_datetime(moment: int) -> datetime:
    return _EPOCH + timedelta(microseconds=moment)
