"""Watching a run for new checkpoints, or a tag for moves, by reading the history."""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from numbers import Real
from operator import attrgetter, index
from typing import Any, Literal, TypeAlias

from treevault_schemas.errors import InvalidInput, NotFound
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.events import LONGEST_WAIT, Event, News
from treevault_schemas.runs.refs import BEST, LATEST, Ref, parse_ref
from treevault_schemas.store import Store, every_item

After: TypeAlias = Checkpoint | int | str | None
"""Where a consumer stopped: the checkpoint that it saw last, its step, or its ref."""


def watch(store: Store, ref: Ref, after: After, timeout: float | None) -> Iterator[Checkpoint]:
    """Start watching now, and not only at the first `next`, so that no save falls in between."""
    at = ref.at
    if at == BEST or isinstance(at, int) or at.startswith(("min:", "max:")) or "@" in at:
        raise InvalidInput(f"watch takes a run or a tag, such as {ref.run}@prod, and not {ref}")
    patience, seen = Patience(timeout), last_seen(store, ref, after)
    position = store.summary().last_event
    missed = [] if seen is None else _missed(store, ref, seen, position)
    return _watch(store, ref, missed, position, patience)


class Patience:
    """A watcher's timeout: the seconds without news after which it ends."""

    def __init__(self, timeout: float | None) -> None:
        if timeout is not None and not (isinstance(timeout, Real) and timeout >= 0):
            raise InvalidInput("timeout is None, or a number of seconds from 0 up")
        self._seconds = math.inf if timeout is None else float(timeout)
        self.renew()

    def renew(self) -> None:
        self._deadline = time.monotonic() + self._seconds

    @property
    def left(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    def news(self, store: Store, run: str, position: int) -> News | None:
        """Wait for the run's next events. Returns None if the time is up and there are none."""
        while True:
            left = self.left
            news = store.news(run, position, min(left, LONGEST_WAIT))
            if news.events or not left:
                return news if news.events else None
            position = news.position


class Newest:
    """Waits until a ref names another checkpoint than the one that was `seen`."""

    def __init__(self, store: Store, ref: Ref, after: After, timeout: float | None) -> None:
        self.store, self.ref = store, ref
        self._patience, self.seen = Patience(timeout), last_seen(store, ref, after)
        self._position: int | None = None
        self.with_files = False
        """Whether a checkpoint that has got other files counts as another."""

    def renew(self) -> None:
        """Start the timeout again."""
        self._patience.renew()
        self._position = None

    def wait(self, longest: float = LONGEST_WAIT) -> Literal["new", "quiet", "over"]:
        """Give "over" once the timeout has passed, and "quiet" if it is worth calling again."""
        if self._position is None:  # Taken before the look, so that no save falls in between.
            self._position = self.store.summary().last_event
        with suppress(NotFound):  # The run or the tag is yet to come.
            found = self.store.checkpoint(self.ref)
            other_files = isinstance(self.seen, Checkpoint) and found.id != self.seen.id
            if not is_same(found, self.seen) or (self.with_files and other_files):
                return "new"
        left = self._patience.left
        news = self.store.news(self.ref.run, self._position, min(left, longest, LONGEST_WAIT))
        self._position = news.position
        return "quiet" if left or news.events else "over"


def last_seen(store: Store, ref: Ref, after: After) -> Checkpoint | int | None:
    """Check an `after=`, and turn a ref into the step or the checkpoint that it names."""
    if after is None or isinstance(after, Checkpoint):
        return after
    if isinstance(after, str):
        named = parse_ref(after)
        if named.run != ref.run:
            raise InvalidInput(f"after={after!r} is no checkpoint of {ref.run!r}")
        return named.at if isinstance(named.at, int) else store.checkpoint(named)
    try:
        return index(after)
    except TypeError:
        raise InvalidInput("after is a checkpoint, a step or a ref") from None


def is_same(checkpoint: Checkpoint, seen: Checkpoint | int | None) -> bool:
    """Tell whether this is the save that was seen, though it may have more files by now."""
    if isinstance(seen, Checkpoint):
        return (checkpoint.step, checkpoint.created) == (seen.step, seen.created)
    return checkpoint.step == seen


def _watch(
    store: Store, ref: Ref, missed: list[Checkpoint], position: int, patience: Patience
) -> Iterator[Checkpoint]:
    for checkpoint in missed:
        yield _with_meta(store, checkpoint)
    patience.renew()
    for _, checkpoint in _arrivals(store, _coming(store, ref.run, position, patience), ref):
        yield _with_meta(store, checkpoint)
        patience.renew()


def _coming(store: Store, run: str, position: int, patience: Patience) -> Iterator[Event]:
    while news := patience.news(store, run, position):
        position = news.position
        yield from (event for event in news.events if event.run == run)


def _arrivals(store: Store, events: Iterable[Event], ref: Ref) -> Iterator[tuple[int, Checkpoint]]:
    """Yield each checkpoint that the events bring to a watcher of `ref`, with its event's id."""
    last = None
    for event in events:
        step = _arriving_step(event, ref)
        if step is not None and (event.time, step) != last:  # A save with a tag has two events.
            last = event.time, step
            with suppress(NotFound):
                checkpoint = event.checkpoint or store.checkpoint(Ref(ref.run, step))
                yield event.id, replace(checkpoint, run=ref.run)


def _arriving_step(event: Event, ref: Ref) -> Any:
    details = event.details
    if ref.at == LATEST:
        return event.step if event.kind == "saved" else None
    if event.kind == "tagged":
        return details["to"] if details["tag"] == ref.at else None
    if event.kind == "restored" and "tags" in details:
        return details["tags"].get(ref.at)
    # A step that is replaced keeps its tags, which then name other weights.
    has_tag = event.checkpoint and ref.at in event.checkpoint.tags
    return event.step if has_tag and "by" not in details else None


def _backwards(store: Store, run: str, position: int) -> Iterator[Event]:
    """Yield the run's events from `position` back, in pages that start small."""
    after: str | None = str(position + 1)
    size = 16
    while after:
        page = store.events(run, after, size, newest_first=True)
        yield from page.items
        after, size = page.next, min(4 * size, 1000)


def _missed(store: Store, ref: Ref, seen: Checkpoint | int, position: int) -> list[Checkpoint]:
    """List what arrived after `seen`, up to the event at `position`."""
    history: deque[Event] = deque()
    for event in _backwards(store, ref.run, position):
        history.appendleft(event)
        if any(is_same(checkpoint, seen) for _, checkpoint in _arrivals(store, [event], ref)):
            return [found for id, found in _arrivals(store, history, ref) if id > event.id]
    # The checkpoints are listed first, so that the events then cover any that are newer.
    stored = every_item(partial(store.checkpoints, ref.run))
    history += every_item(lambda after: store.events(ref.run, after or str(position)))
    arrivals = list(_arrivals(store, history, ref))
    past = [checkpoint for id, checkpoint in arrivals if id <= position]
    step = seen.step if isinstance(seen, Checkpoint) else seen
    for event in history:  # `seen` may have got its tag before the history begins.
        moved = event.kind == "tagged" and event.details["tag"] == ref.at
        if moved and event.details["from"] == step:
            return past
    # `seen` is older than the history, or was never saved, so the stored checkpoints fill the gap.
    told = {(checkpoint.step, checkpoint.created) for _, checkpoint in arrivals}
    untold = [
        checkpoint
        for checkpoint in sorted(stored, key=attrgetter("sequence"))
        if (checkpoint.step, checkpoint.created) not in told
        and ref.at in (LATEST, *checkpoint.tags)
    ]
    if isinstance(seen, Checkpoint):
        return [checkpoint for checkpoint in untold + past if checkpoint.sequence > seen.sequence]
    return [checkpoint for checkpoint in untold + past if checkpoint.step > seen]


def _with_meta(store: Store, checkpoint: Checkpoint) -> Checkpoint:
    """Fetch the meta that an event leaves out if it is large."""
    if not checkpoint.meta:
        with suppress(NotFound):
            now = store.checkpoint(Ref(checkpoint.run, checkpoint.step))
            return replace(checkpoint, meta=now.meta) if is_same(now, checkpoint) else checkpoint
    return checkpoint
