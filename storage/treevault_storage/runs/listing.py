"""Lists of runs and of a run's checkpoints, a page at a time."""

import json
from collections.abc import Iterator

from treevault_schemas.limits import MiB
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.listing import Page, Run
from treevault_storage.log.records import Records
from treevault_storage.runs.state import RunState, tags_by_step

PAGE_BYTES = MiB
"""A page ends early once its items have this much JSON."""


def every_run(records: Records, prefix: str = "", after: str = "") -> Iterator[RunState]:
    """Yield the runs that have a checkpoint and whose names start with `prefix`."""
    for rest, text in records.scan_text(f"run/{prefix}", after):
        if (state := json.loads(text))["count"]:
            yield RunState(records, prefix + rest, **state)


def page_of_runs(records: Records, after: str, limit: int) -> Page[Run]:
    runs: list[Run] = []
    size = 0
    for run in every_run(records, after=after):
        if len(runs) == limit or size > PAGE_BYTES:
            return Page(runs, runs[-1].name)
        runs.append(run.summary())
        size += 100 * len(run.best) + len(repr(runs[-1].meta))
    return Page(runs, None)


def page_of_checkpoints(run: RunState, after: int | None, limit: int) -> Page[Checkpoint]:
    tags = tags_by_step(run.tags)
    items: list[Checkpoint] = []
    size = 0
    start = "" if after is None else f"{after:019}"
    for _, text in run.records.scan_text(f"step/{run.id}/", start, limit + 1):
        if len(items) == limit or size > PAGE_BYTES:
            return Page(items, str(items[-1].step))
        entry = json.loads(text)
        items.append(run.checkpoint(entry, tags.get(entry["step"], ())))
        size += len(text)
    return Page(items, None)
