"""The history of a run or of the whole vault, newest first."""

from collections import deque

from fastapi import APIRouter, Request, Response

from treevault_app.server.auth.roles import needs
from treevault_app.server.http.routing import Repo
from treevault_app.web.errors import PageRoute
from treevault_app.web.render import render
from treevault_app.web.tables import Count
from treevault_schemas.runs.events import Event
from treevault_schemas.store import Store

_ROWS = 50

router = APIRouter(route_class=PageRoute)


@router.get("/history")
@needs("read")
def history_page(
    request: Request, store: Repo, run: str | None = None, before: Count = 0
) -> Response:
    end = store.summary().last_event + 1
    events = _newest(store, run, min(before or end, end), _ROWS + 1)
    older = events[_ROWS - 1].id if events[_ROWS:] else None
    return render(
        request, "history.html", run=run, events=events[:_ROWS], before=before, older=older
    )


def _newest(store: Store, run: str | None, before: int, count: int) -> list[Event]:
    """Events are read oldest first, so look back over ever longer stretches of their ids."""
    found: list[Event] = []
    length = count
    while len(found) < count and before > 1:
        first = max(1, before - length)
        found += reversed(_last_between(store, run, first, before, count - len(found)))
        before, length = first, 4 * length
    return found


def _last_between(store: Store, run: str | None, first: int, end: int, count: int) -> deque[Event]:
    last: deque[Event] = deque(maxlen=count)
    after: str | None = str(first - 1)
    while after and int(after) < end - 1:
        page = store.events(run, after, min(1000, end - first))
        last.extend(event for event in page.items if event.id < end)
        after = page.next
    return last
