"""Tags, metrics and meta."""

import re
from collections.abc import Mapping
from typing import Any

from treevault_schemas.errors import Conflict, NotFound
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.labels import check_labels
from treevault_schemas.runs.refs import Ref
from treevault_schemas.store import ANYWHERE
from treevault_schemas.tree.scalars import Json, decode_meta, encode_meta
from treevault_storage.runs.change import Change
from treevault_storage.runs.resolve import resolve
from treevault_storage.runs.state import Entry, RunState

_BOOKKEEPING = re.compile(r"~[0-9a-f]{10}$")
"""The tags that a trainer or a mirror sets for itself. They move too often for the trash."""


def tag(change: Change, ref: Ref, name: str, expect: int | None) -> Checkpoint:
    run = change.run(ref.run)
    entry, before = resolve(run, ref.at), run.tags.get(name)
    if expect not in (ANYWHERE, before):
        where = "does not exist" if before is None else f"is at step {before}"
        wanted = "not to exist" if expect is None else f"at step {expect}"
        raise Conflict(f"{run.name}@{name} {where}, and was expected {wanted}; it has not moved")
    if before != entry["step"]:
        _note_lost(run, name)
        move_tag(change, run, name, entry)
    return run.checkpoint(entry)


def untag(change: Change, run_name: str, name: str) -> None:
    run = change.run(run_name)
    resolve(run, name)
    if name not in run.tags:
        raise NotFound(f"the run {run_name!r} has no tag {name!r}")
    _note_lost(run, name)
    move_tag(change, run, name, None)


def move_tag(change: Change, run: RunState, name: str, to: Entry | None) -> None:
    """Point the tag at this checkpoint, or remove it."""
    before, step = run.tags.get(name), to["step"] if to else None
    if before == step:
        return
    if before is not None and run.policy.has_rules:
        change.caller.check_may_remove(f"moving {name!r}, which keeps {run.name}@{before},")
    if step is None:
        del run.tags[name]
    else:
        run.tags[name] = step
    checkpoint = run.checkpoint(to) if to else None
    details = {"tag": name, "from": before, "to": step}
    change.event("tagged", run, before if step is None else step, checkpoint, **details)


def label(
    change: Change, ref: Ref, metrics: Mapping[str, float | None], meta: Mapping[str, Any]
) -> Checkpoint:
    run = change.run(ref.run)
    entry = resolve(run, ref.at)
    merged = _merged(entry["metrics"], metrics), _merged(entry["meta"], meta)
    return run.checkpoint(set_labels(change, run, entry, *merged))


def set_labels(
    change: Change, run: RunState, entry: Entry, metrics: dict[str, float], meta: dict[str, Any]
) -> Entry:
    """Give the checkpoint exactly these metrics and meta."""
    check_labels(metrics, meta)
    before = decode_meta(entry["metrics"])
    changed = _changed(before, metrics), _changed(decode_meta(entry["meta"]), meta)
    if not any(changed):
        return entry
    for name in before.keys() & changed[0]:
        change.caller.check_may_remove(f"changing {name!r}, by which retention may rank,")
    for key in decode_meta(entry["meta"]).keys() & changed[1]:
        change.caller.check_may_remove(f"changing the meta {key!r:.80}")
    new = entry | {"metrics": encode_meta(metrics), "meta": encode_meta(meta)}
    run.replace(entry, new)
    # Only meta's keys, since a value may be large.
    details = {"metrics": {name: metrics.get(name) for name in changed[0]}, "meta": changed[1]}
    change.event("labelled", run, entry["step"], **details)
    return new


def _merged(stored: Json, given: Mapping[str, Any]) -> dict[str, Any]:
    both = {**decode_meta(stored), **given}
    return {key: value for key, value in both.items() if value is not None or key not in given}


def _changed(before: Mapping[Any, Any], after: Mapping[Any, Any]) -> list[Any]:
    """List the keys whose values differ as text, where a NaN equals itself and 1 is not 1.0."""
    return [
        key
        for key in {**before, **after}
        if key not in before or key not in after or repr(before[key]) != repr(after[key])
    ]


def _note_lost(run: RunState, tag: str) -> None:
    """Mark the checkpoint that is losing the tag, so that retention puts it in the trash."""
    if tag in run.tags and not _BOOKKEEPING.search(tag) and (entry := run.get(run.tags[tag])):
        run.replace(entry, entry | {"lost_tag": True})
