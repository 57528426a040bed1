"""The entries of a repository's history, and the news that a watcher waits for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from treevault_schemas.runs.checkpoints import Checkpoint

POLL_SECONDS = 0.025
"""How often a repository is asked for news while someone waits. Any process may have written."""
LONGEST_WAIT = 25.0
"""One call waits no longer for news, so that no proxy takes it for dead."""


@dataclass(frozen=True, slots=True)
class Event:
    """One change, as the history keeps it."""

    id: int
    kind: str
    """`saved`, `labelled`, `tagged`, `deleted`, `restored`, `purged`, `thinned`, `renamed`,
    `policy_changed`, or a change to a project or a token."""
    run: str | None
    """The run's name at that time."""
    step: int | None
    """None if the event is about no step, or about several: see `steps`."""
    time: datetime
    actor: str | None = None
    """The name of the token that made the change."""
    details: Mapping[str, Any] = field(default_factory=dict)
    checkpoint: Checkpoint | None = None
    """The checkpoint that was saved, tagged or restored, as it then was, without large meta.
    Where one save sets several tags, only the first `tagged` event has it."""

    @property
    def steps(self) -> list[int]:
        """All the steps that the event is about."""
        return list(self.details.get("steps", ())) if self.step is None else [self.step]


class EventFilter(NamedTuple):
    """Which events to list, and in what order. None matches every value."""

    run: str | None = None
    kind: str | None = None
    actor: str | None = None
    newest_first: bool = False


@dataclass(frozen=True, slots=True)
class News:
    """The events that a watcher has not heard yet."""

    events: tuple[Event, ...]
    position: int
    """The id of the last event that was looked at, of any run: the next call's `after`."""
