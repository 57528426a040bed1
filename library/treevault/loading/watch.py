"""Each new checkpoint of a run, or each move of a tag, from the repository's history."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from numbers import Real
from operator import attrgetter, index
from typing import TypeAlias

from treevault_schemas.errors import InvalidInput, NotFound
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.events import LONGEST_WAIT, Event, News
from treevault_schemas.runs.refs import BEST, LATEST, Ref, parse_ref
from treevault_schemas.store import Store, every_item

After: TypeAlias = Checkpoint | int | str | None
"""Where a consumer stopped: the checkpoint that it saw last, its step, or its ref."""


def watch(store: Store, ref: Ref, after: After, timeout: float | None) -> Iterator[Checkpoint]:
    """Start watching now, and not only at the first `next`, so that no save falls in between."""
    if ref.at == BEST or isinstance(ref.at, int) or ref.at.startswith(("min:", "max:")):
        raise InvalidInput(f"watch takes a run or a tag, such as {ref.run}@prod, and not {ref}")
    patience, seen = Patience(timeout), last_seen(store, ref, after)
    position = store.summary().last_event
    missed = [] if seen is None else _missed(store, ref, seen, position)
    return _watch(store, ref, missed, position, patience)


class Patience:
    """The seconds of quiet after which a watcher ends."""

    def __init__(self, timeout: float | None) -> None:
        if timeout is not None and not (isinstance(timeout, Real) and timeout >= 0):
            raise InvalidInput("timeout is None, or a number of seconds from 0 up")
        self._seconds = math.inf if timeout is None else float(timeout)
        self.renew()

    def renew(self) -> None:
        self._deadline = time.monotonic() + self._seconds

    def news(self, store: Store, run: str, position: int) -> News | None:
        """Wait for the run's next events. Returns None if the time is up and there are none."""
        while True:
            left = max(0.0, self._deadline - time.monotonic())
            news = store.news(run, position, min(left, LONGEST_WAIT))
            if news.events or not left:
                return news if news.events else None
            position = news.position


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
    """Tell whether this checkpoint was seen. Its id would not tell: more files change that."""
    if isinstance(seen, Checkpoint):
        return (checkpoint.step, checkpoint.created) == (seen.step, seen.created)
    return checkpoint.step == seen


def _watch(
    store: Store, ref: Ref, missed: list[Checkpoint], position: int, patience: Patience
) -> Iterator[Checkpoint]:
    for checkpoint in missed:
        yield _with_meta(store, checkpoint)
    patience.renew()
    for _, checkpoint in _arrivals(_coming(store, ref.run, position, patience), ref):
        yield _with_meta(store, checkpoint)
        patience.renew()


def _coming(store: Store, run: str, position: int, patience: Patience) -> Iterator[Event]:
    while news := patience.news(store, run, position):
        position = news.position
        yield from (event for event in news.events if event.run == run)


def _arrivals(events: Iterable[Event], ref: Ref) -> Iterator[tuple[int, Checkpoint]]:
    """Yield each checkpoint that the events bring to a watcher of `ref`, with its event's id."""
    last = None
    for event in events:
        if event.checkpoint is None:
            continue
        if ref.at == LATEST:
            arrives = event.kind == "saved"
        elif event.kind == "tagged":  # A save that sets the tag is told twice in one change.
            arrives = event.details["tag"] == ref.at and (event.time, event.step) != last
        else:  # A step that is replaced keeps its tags, which then name other weights.
            arrives = ref.at in event.checkpoint.tags and "by" not in event.details
        if arrives:
            last = event.time, event.step
            yield event.id, replace(event.checkpoint, run=ref.run)


def _missed(store: Store, ref: Ref, seen: Checkpoint | int, position: int) -> list[Checkpoint]:
    """List what arrived after `seen`, up to the event at `position`."""
    # Listed before the history is read, which then has every one that is newer than `position`.
    stored = every_item(partial(store.checkpoints, ref.run))
    history = every_item(partial(store.events, ref.run))
    arrivals = list(_arrivals(history, ref))
    past = [checkpoint for id, checkpoint in arrivals if id <= position]
    if places := [place for place, checkpoint in enumerate(past) if is_same(checkpoint, seen)]:
        return past[places[-1] + 1 :]
    step = seen.step if isinstance(seen, Checkpoint) else seen
    for event in history:  # It got its tag before the history began, and a tag may move back.
        moved = event.kind == "tagged" and event.details["tag"] == ref.at
        if moved and event.details["from"] == step:
            return past
    # It is older than the history, or was never saved. Those that are older too are still stored.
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
