"""Waiting for a repository's next events."""

import time

from treevault_schemas.errors import Conflict
from treevault_schemas.runs.events import POLL_SECONDS, News
from treevault_schemas.store import Store
from treevault_storage.runs import change


def wait_for_news(store: Store, run: str | None, after: int, seconds: float) -> News:
    deadline = time.monotonic() + seconds
    while True:
        started = time.monotonic()
        news = _news(store, run, after)
        left = deadline - time.monotonic()
        if news.events or left <= 0:
            return news
        after = news.position
        # A bucket is slow to answer and charges for each request, so it is asked less often.
        time.sleep(min(left, 1, max(POLL_SECONDS, 4 * (time.monotonic() - started))))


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
