"""One change to runs: the states that it touches, and the events that it adds to the history."""

from collections.abc import Sequence
from dataclasses import replace

from treevault_schemas.json.dataclasses import encode
from treevault_schemas.limits import KiB
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.events import Event
from treevault_storage.clock import as_datetime, now
from treevault_storage.log.records import Records
from treevault_storage.permissions import Caller
from treevault_storage.runs.state import RunState

MAX_EVENTS = 100_000
"""The history keeps this many of the newest events."""
_MAX_EVENT_META = 4 * KiB


class Change:
    def __init__(self, records: Records, caller: Caller) -> None:
        self.records, self.caller, self.time = records, caller, now()
        self.has_thinning = False
        """Set by a save that `RunCalls.thin` has to follow, once it is committed."""
        self._runs: dict[str, RunState] = {}
        self._touched: set[str] = set()

    def run(self, name: str) -> RunState:
        if name not in self._runs:
            self._runs[name] = RunState.load(self.records, name)
        return self._runs[name]

    def touch(self, run: RunState) -> None:
        """Have `finish` save the run. An event about the run does so too."""
        self._runs[run.name] = run
        self._touched.add(run.name)

    def event(
        self,
        kind: str,
        run: RunState | None,
        steps: Sequence[int] = (),
        checkpoint: Checkpoint | None = None,
        /,
        **details: object,
    ) -> int:
        """Add one event to the history, however many steps it is about. Returns the event's id."""
        id = self.records.head.event = self.records.head.event + 1
        if checkpoint and len(repr(checkpoint.meta)) > _MAX_EVENT_META:
            checkpoint = replace(checkpoint, meta={})
        if len(steps) > 1:
            details["steps"] = list(steps)
        name, step = run.name if run else None, steps[0] if len(steps) == 1 else None
        time = as_datetime(self.time)
        event = Event(id, kind, name, step, time, self.caller.actor, details, checkpoint)
        self.records.put(f"event/{id:012}", encode(event) | {"run_id": run and run.id})
        if run:
            run.last_event = id
            self.touch(run)
        if id > MAX_EVENTS:
            self._forget(id - MAX_EVENTS)
        return id

    def finish(self) -> None:
        for name in sorted(self._touched):
            self._runs[name].save()

    def _forget(self, id: int) -> None:
        """Remove an event. The last event of a run that is gone takes the run's record along."""
        event = self.records.get(key := f"event/{id:012}")
        self.records.put(key, None)
        if event and event["run"] and event["run"] not in self._runs:
            run = RunState.load(self.records, event["run"])
            is_gone = run.last_event == id and not (run.count or run.rules)
            if is_gone and not any(self.records.scan_text(f"trash/{run.name}/", limit=1)):
                run.set_meta({})
                self.records.put(f"run/{run.name}", None)
