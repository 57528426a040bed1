"""Reading the history: the events that `Change` has written."""

import json
import re

from treevault_schemas.json.dataclasses import decode
from treevault_schemas.manifest.content import dumps
from treevault_schemas.runs.events import Event, EventFilter
from treevault_schemas.runs.listing import Page
from treevault_schemas.tree.scalars import Json
from treevault_storage.log.records import Records
from treevault_storage.permissions import Caller
from treevault_storage.runs.listing import PAGE_BYTES
from treevault_storage.runs.state import RunState
from treevault_storage.runs.trash import deleted_run_ids


def page_of_events(
    records: Records, caller: Caller, wanted: EventFilter, after: int | None, limit: int
) -> Page[Event]:
    """A name's events are those of the run that has the name now, and of any that had it before."""
    events: list[Event] = []
    name = wanted.run
    ids = RunState.load(records, name).ids + deleted_run_ids(records, name) if name else []
    # Parsing is the cost, so a text is parsed only if it has the strings that a match must have.
    of_run = re.compile(b"|".join(re.escape(dumps(sign)) for sign in (name, *ids) if sign))
    signs = [dumps(sign) for sign in (wanted.kind, wanted.actor) if sign is not None]

    def matches(event: Json) -> bool:
        former = event["details"].get("from") if event["kind"] == "renamed" else ""
        return (
            (name in (None, event["run"], former) or event["run_id"] in ids)
            and wanted.kind in (None, event["kind"])
            and wanted.actor in (None, event["actor"])
            and (caller.sees_projects or not event["kind"].startswith("project_"))
        )

    size, start = 0, "" if after is None else f"{min(after, records.head.event + 1):012}"
    for _, text in records.scan_text("event/", start, reverse=wanted.newest_first):
        may_match = of_run.search(text) and all(sign in text for sign in signs)
        if may_match and matches(event := json.loads(text)):
            if len(events) == limit or size > PAGE_BYTES:
                return Page(events, str(events[-1].id))
            events.append(decode(Event, event))
            size += len(text)
    return Page(events, None)
