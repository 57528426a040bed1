"""Requests that wait for news. They hold no thread: one task polls a repository for all of them.

Polling finds what any replica or local program has written, which no signal within this process
would.
"""

import asyncio
import contextvars
import threading
from dataclasses import dataclass, field

from anyio import CapacityLimiter, to_thread

from treevault_schemas.runs.events import POLL_SECONDS, Event, News
from treevault_storage.repository import Repository

STOPPING = threading.Event()
"""Set when the server begins to shut down, which would otherwise wait for every listener."""

_NEAR = 100
"""A listener that is further behind catches up by itself, so that it holds up no other."""
_THREADS = CapacityLimiter(4)


@dataclass(eq=False)
class _Listener:
    repository: Repository
    run: str | None
    position: int
    heard: "asyncio.Future[tuple[Event, ...]]"

    def hear(self, news: News) -> None:
        events = tuple(e for e in news.events if e.id > self.position and self._concerns(e))
        self.position = news.position
        if events:
            self.heard.set_result(events)

    def _concerns(self, event: Event) -> bool:
        renamed = event.kind == "renamed" and event.details["from"] == self.run
        return renamed or self.run in (None, event.run)


@dataclass
class _Audience:
    """The listeners of one repository."""

    position: int
    listeners: set[_Listener] = field(default_factory=set)
    poller: "asyncio.Task[None] | None" = None


_audiences: dict[str, _Audience] = {}


async def next_news(repository: Repository, run: str | None, after: int, seconds: float) -> News:
    """Do what `repository.news` does, on the event loop."""
    # Listeners share one look at the history, so they must be allowed to see the same events.
    audience = _audiences.get(key := f"{repository!r} {repository.sees_projects}")
    if not (seconds and audience and 0 <= audience.position - after <= _NEAR):
        news = await _look(repository, run, after)
        if news.events or not seconds:
            return news
        after = news.position
        audience = _audiences.setdefault(key, _Audience(after))
    listener = _Listener(repository, run, after, asyncio.get_running_loop().create_future())
    audience.listeners.add(listener)
    if not audience.poller:  # It serves all, so it must not spend this request's memory account.
        audience.poller = asyncio.create_task(_poll(key, audience), context=contextvars.Context())
    try:
        await asyncio.wait([listener.heard], timeout=seconds)
    finally:
        audience.listeners.remove(listener)
    return News(listener.heard.result() if listener.heard.done() else (), listener.position)


async def _look(repository: Repository, run: str | None, after: int) -> News:
    return await to_thread.run_sync(repository.news, run, after, limiter=_THREADS)


async def _poll(key: str, audience: _Audience) -> None:
    try:
        while audience.listeners:
            await _tell([one for one in audience.listeners if not one.heard.done()], audience)
            await asyncio.sleep(POLL_SECONDS)
    finally:
        del _audiences[key]


async def _tell(listeners: list[_Listener], audience: _Audience) -> None:
    if STOPPING.is_set() or not listeners:
        for listener in listeners:
            listener.heard.set_result(())
        return
    try:
        news = await _look(listeners[0].repository, None, min(one.position for one in listeners))
    except Exception as error:  # Each request reports it, and its client tries again.
        for listener in audience.listeners.intersection(listeners):
            listener.heard.set_exception(error)
        return
    audience.position = news.position
    for listener in listeners:
        if listener.position < news.position:
            listener.hear(news)
