"""Reading the history: the events that `Change` has written."""

import json
import re
from collections.abc import Iterator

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

_WINDOW = 64


def page_of_events(
    records: Records, caller: Caller, wanted: EventFilter, after: int | None, limit: int
) -> Page[Event]:
    """A name's events are those of the run that has the name now, and of any that had it before."""
    events: list[Event] = []
    if not wanted.newest_first and (after or 0) >= records.head.event:
        return Page(events, None)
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

    size = 0
    for text in _texts(records, after, wanted.newest_first):
        may_match = of_run.search(text) and all(sign in text for sign in signs)
        if may_match and matches(event := json.loads(text)):
            if len(events) == limit or size > PAGE_BYTES:
                return Page(events, str(events[-1].id))
            events.append(decode(Event, event))
            size += len(text)
    return Page(events, None)


def _texts(records: Records, after: int | None, newest_first: bool) -> Iterator[bytes]:
    if not newest_first:
        yield from (text for _, text in records.scan_text("event/", f"{after or 0:012}"))
        return
    newest = records.head.event if after is None else min(after - 1, records.head.event)
    oldest = next((int(key) for key, _ in records.scan_text("event/", limit=1)), newest + 1)
    for last in range(newest, oldest - 1, -_WINDOW):
        window = records.scan_text("event/", f"{max(0, last - _WINDOW):012}", _WINDOW)
        yield from reversed([text for key, text in window if int(key) <= last])
