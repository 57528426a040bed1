"""The one clock of a repository."""

import time
from datetime import UTC, datetime, timedelta

SECOND = 1_000_000
DAY = 24 * 3600 * SECOND
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def now() -> int:
    """Give the time in microseconds since 1970."""
    return time.time_ns() // 1000


def as_datetime(moment: int) -> datetime:
    return _EPOCH + timedelta(microseconds=moment)
