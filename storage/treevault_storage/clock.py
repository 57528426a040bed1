"""This machine's clock, and the store's. Whatever expires goes by the store's."""

import time
import uuid
from datetime import UTC, datetime, timedelta

from treevault_schemas.errors import Unavailable
from treevault_storage.backends import Backend
from treevault_storage.layout import HOLDS

SECOND = 1_000_000
DAY = 24 * 3600 * SECOND
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def now() -> int:
    """Return this machine's time, in microseconds since 1970."""
    return time.time_ns() // 1000


def store_time(backend: Backend) -> int:
    """Return the time that the store gives to a file which is written now."""
    key = f"{HOLDS}/{uuid.uuid4().hex}.clock."  # If this process dies, it expires like any hold.
    backend.touch(key)
    stat = backend.stat(key)
    backend.remove([key])
    if stat is None:
        raise Unavailable(f"{backend.location}/{key} vanished as soon as it was written")
    return stat.modified


def as_datetime(moment: int) -> datetime:
    return _EPOCH + timedelta(microseconds=moment)
