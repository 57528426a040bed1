"""Reading the history: the events that `Change` has written."""

import json
import re

from treevault_schemas.json.dataclasses import decode
from treevault_schemas.manifest.content import dumps
from treevault_schemas.runs.events import Event
from treevault_schemas.runs.listing import Page
from treevault_storage.log.records import Records
from treevault_storage.runs.listing import PAGE_BYTES
from treevault_storage.runs.state import RunState
from treevault_storage.runs.trash import deleted_runs


def page_of_events(records: Records, name: str | None, after: int, limit: int) -> Page[Event]:
    """A name's events are those of the run that has it now, and of any that had it before."""
    events: list[Event] = []
    if after >= records.head.event:
        return Page(events, None)
    run = RunState.load(records, name) if name else None
    ids = [run.id, *deleted_runs(run).values()] if run else []
    # Parsing is the cost, and a text that has none of these is no event of the run.
    signs = re.compile(b"|".join(re.escape(dumps(sign)) for sign in (name, *ids)))
    size = 0
    for _, text in records.scan_text("event/", f"{after:012}"):
        if name is None or signs.search(text):
            event = json.loads(text)
            former = event["details"].get("from") if event["kind"] == "renamed" else ""
            if name in (None, event["run"], former) or event["run_id"] in ids:
                if len(events) == limit or size > PAGE_BYTES:
                    return Page(events, str(events[-1].id))
                events.append(decode(Event, event))
                size += len(text)
    return Page(events, None)
