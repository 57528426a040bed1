"""The history as it happens: a stream for curl and browsers, and a long poll for the client."""

import math
import time
from collections.abc import AsyncIterator
from typing import Annotated

from anyio import to_thread
from fastapi import Header, Query, Request, Response
from fastapi.responses import StreamingResponse

from treevault_app.server.auth.authorize import check_again
from treevault_app.server.auth.roles import needs
from treevault_app.server.http.replies import JsonReply
from treevault_app.server.http.routing import Repo, api_router
from treevault_app.server.routes.history import OneRun
from treevault_app.server.routes.listeners import STOPPING, next_news
from treevault_schemas import api
from treevault_schemas.json.dataclasses import encode
from treevault_schemas.manifest.content import dumps
from treevault_schemas.runs.events import LONGEST_WAIT, News
from treevault_schemas.runs.refs import check_run
from treevault_storage.repository import Repository

router = api_router("runs")

_KEEP_ALIVE_SECONDS = 2.0
"""A stream writes at least this often, which is when the gate notices a revoked token."""
_AFTER = "The id of the last event that was heard."


class EventStream(StreamingResponse):
    media_type = "text/event-stream"


@router.get("/v1/events", response_class=EventStream)
@needs("read")
async def stream_events(
    repository: Repo,
    run: OneRun = None,
    after: Annotated[int | None, Query(ge=0, description=f"{_AFTER} Left out: now.")] = None,
    timeout: Annotated[float | None, Query(ge=0, description="End after so much quiet.")] = None,
    last_event_id: Annotated[int | None, Header(ge=0, description="Overrides `after`.")] = None,
) -> Response:
    """Stream the history as server-sent events, each with its id and its JSON."""
    start = after if last_event_id is None else last_event_id
    if start is None:
        start = (await to_thread.run_sync(repository.summary)).last_event
    first = await next_news(repository, _checked(run), start, 0)  # It may still be refused here.
    messages = _messages(repository, run, start, first, math.inf if timeout is None else timeout)
    return EventStream(messages, headers={"cache-control": "no-store", "x-accel-buffering": "no"})


@router.get("/v1/events/next", response_model=api.News)
@needs("read")
async def next_events(
    request: Request,
    repository: Repo,
    after: Annotated[int, Query(ge=0, description=_AFTER)],
    run: OneRun = None,
    wait: Annotated[float, Query(ge=0, le=LONGEST_WAIT, description="In seconds.")] = 0,
) -> Response:
    """Get the next events as JSON, as soon as there are any or `wait` is over."""
    news = await next_news(repository, _checked(run), after, wait)
    await check_again(request)
    return JsonReply(encode(news))


def _checked(run: str | None) -> str | None:
    return None if run is None else check_run(run)


async def _messages(
    repository: Repository, run: str | None, start: int, news: News, timeout: float
) -> AsyncIterator[bytes]:
    # With this id, a browser that reconnects before it has heard any event misses none.
    yield b"retry: 1000\nid: %d\n\n" % start
    deadline = time.monotonic() + timeout
    while True:
        lines = [b"id: %d\ndata: %s\n\n" % (e.id, dumps(encode(e))) for e in news.events]
        yield b"".join(lines) or b": waiting\n\n"
        if lines:
            deadline = time.monotonic() + timeout
        left = max(0.0, deadline - time.monotonic())
        if STOPPING.is_set() or not (left or lines):
            return
        news = await next_news(repository, run, news.position, min(left, _KEEP_ALIVE_SECONDS))
