"""Waiting for a repository's next events."""

import time

from treevault_schemas.errors import Conflict
from treevault_schemas.runs.events import POLL_SECONDS, News
from treevault_schemas.store import Store
from treevault_storage.layout import MARKER
from treevault_storage.log.commit import Log
from treevault_storage.log.entries import entry_key
from treevault_storage.runs import change

_LISTING_SECONDS = 5


def wait_for_news(store: Store, log: Log, run: str | None, after: int, seconds: float) -> News:
    deadline = time.monotonic() + seconds
    while True:
        news = _news(store, run, after)
        if news.events or time.monotonic() >= deadline:
            return news
        after = news.position
        _wait_for_entry(log, min(deadline, time.monotonic() + _LISTING_SECONDS))


def _wait_for_entry(log: Log, deadline: float) -> None:
    """Sleep until the log may have another entry.

    A bucket charges about ten times as much for a listing as for a look at one name. That look can
    miss an entry which a snapshot has replaced, so the log is still listed every few seconds.
    """
    state = log.state
    pause = POLL_SECONDS if state.last or not log.backend.remote else 1
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(left, 1, pause))
        started = time.monotonic()
        if not log.backend.remote:
            return
        if log.backend.stat(
            entry_key(state.marker.log, state.number + 1) if state.last else MARKER
        ):
            return
        pause = max(POLL_SECONDS, 4 * (time.monotonic() - started))


def _news(store: Store, run: str | None, after: int) -> News:
    # The newest id is read first, so that no event can slip in below the position.
    last = store.summary().last_event
    if after == last:
        return News((), after)
    if after > last:
        raise Conflict(
            f"the history ends at event {last}, before {after}: "
            "this is another repository, or it was restored from a backup"
        )
    page = store.events(run, str(after))
    forgotten = store.summary().last_event - change.MAX_EVENTS
    if after < forgotten:
        raise Conflict(
            f"events after {after} would be missed: the history starts after {forgotten}"
        )
    newest = page.items[-1].id if page.items else after
    return News(tuple(page.items), newest if page.next else max(newest, last))
