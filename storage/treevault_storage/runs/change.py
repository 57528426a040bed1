"""One change to runs: the states that it touches, and the events that tell of it."""

from dataclasses import replace

from treevault_schemas.json.dataclasses import encode
from treevault_schemas.limits import KiB
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.events import Event
from treevault_storage.caller import Caller
from treevault_storage.clock import as_datetime, now
from treevault_storage.log.records import Records
from treevault_storage.runs.state import RunState

MAX_EVENTS = 100_000
"""The history keeps the newest this many."""
_MAX_EVENT_META = 4 * KiB


class Change:
    def __init__(self, records: Records, caller: Caller) -> None:
        self.records, self.caller, self.time = records, caller, now()
        self._runs: dict[str, RunState] = {}
        self._touched: set[str] = set()

    def run(self, name: str) -> RunState:
        if name not in self._runs:
            self._runs[name] = RunState.load(self.records, name)
        return self._runs[name]

    def touch(self, run: RunState) -> None:
        """Have the run saved at the end. An event about it does so too."""
        self._runs[run.name] = run
        self._touched.add(run.name)

    def event(
        self,
        kind: str,
        run: RunState | None,
        step: int | None = None,
        checkpoint: Checkpoint | None = None,
        /,
        **details: object,
    ) -> None:
        id = self.records.head.event = self.records.head.event + 1
        if checkpoint and len(repr(checkpoint.meta)) > _MAX_EVENT_META:
            checkpoint = replace(checkpoint, meta={})
        name, time = run.name if run else None, as_datetime(self.time)
        event = Event(id, kind, name, step, time, self.caller.actor, details, checkpoint)
        self.records.put(f"event/{id:012}", encode(event) | {"run_id": run and run.id})
        if run:
            run.events = [run.events[0] if run.events else id, id]
            self.touch(run)
        if id > MAX_EVENTS:
            self._forget(id - MAX_EVENTS)

    def finish(self) -> None:
        for name in sorted(self._touched):
            self._runs[name].save()

    def _forget(self, id: int) -> None:
        """Remove an event and, with its last event, the record of a run that is gone."""
        event = self.records.get(key := f"event/{id:012}")
        self.records.put(key, None)
        if event and event["run"] and event["run"] not in self._runs:
            run = RunState.load(self.records, event["run"])
            if run.events[1:] == [id] and not (run.count or run.rules or run.deletions):
                self.records.put(f"run/{run.name}", None)
