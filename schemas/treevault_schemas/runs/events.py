"""The part of a repository's history that a watcher has not heard yet."""

from dataclasses import dataclass

from treevault_schemas.runs.checkpoints import Event

POLL_SECONDS = 0.025
"""How often a repository is asked for news while someone waits. Any process may have written."""
LONGEST_WAIT = 25.0
"""One call waits no longer for news, so that no proxy takes it for dead."""


@dataclass(frozen=True, slots=True)
class News:
    events: tuple[Event, ...]
    position: int
    """The id of the last event that was looked at, of any run: the next call's `after`."""
