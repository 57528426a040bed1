"""Tags, metrics and meta."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from treevault_schemas.errors import Conflict, NotFound
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.labels import EXPORT_KEYS, check_labels
from treevault_schemas.runs.refs import Ref
from treevault_schemas.store import ANYWHERE
from treevault_schemas.tree.scalars import Json, decode_meta, encode_meta
from treevault_storage.runs.change import Change
from treevault_storage.runs.resolve import resolve
from treevault_storage.runs.state import Entry, RunState

_TRAINERS_TAG = re.compile(r"~[0-9a-f]{10}$")
"""The tags that a trainer sets for itself. They move too often to spare their checkpoints."""


def tag(change: Change, ref: Ref, name: str, expect: int | None) -> Checkpoint:
    run = change.run(ref.run)
    entry = resolve(run, ref.at, Conflict)
    _check_place(run, name, expect)
    if run.tags.get(name) != entry["step"]:
        _spare_holder(run, name)
    set_tags(change, run, [name], entry)
    _spare_holder(run, name)  # Already now, since a save or a copy may take the tag away.
    return run.checkpoint(entry)


def untag(change: Change, run_name: str, name: str, expect: int) -> None:
    run = change.run(run_name)
    step = resolve(run, name)["step"]
    if name not in run.tags:
        raise NotFound(f"the run {run_name!r} has no tag {name!r}")
    _check_place(run, name, expect)
    _spare_holder(run, name)
    del run.tags[name]
    run.job_tags = [other for other in run.job_tags if other != name]
    change.event("tagged", run, [step], **{"tag": name, "from": step, "to": None})


def set_tags(change: Change, run: RunState, names: Sequence[str], entry: Entry) -> None:
    """Point these tags at the checkpoint."""
    step: int = entry["step"]
    job_tags, has_rules = set(run.job_tags), run.policy.has_rules or run.policy.thin
    moves = {name: run.tags.get(name) for name in names if run.tags.get(name) != step}
    for name, before in moves.items():
        if before is not None and name not in job_tags:
            change.caller.check_may_remove(f"moving {name!r}, which no `save` token set,")
        if before is not None and has_rules:
            change.caller.check_may_remove(f"moving {name!r}, which keeps {run.name}@{before},")
    job_tags = job_tags.difference(names) if change.caller.may_remove else job_tags.union(moves)
    run.tags |= dict.fromkeys(moves, step)
    run.job_tags = sorted(job_tags)
    change.touch(run)
    # Only the first event has the checkpoint, or the bytes would be quadratic in the tags.
    checkpoint = run.checkpoint(entry) if moves else None
    for name, before in moves.items():
        change.event("tagged", run, [step], checkpoint, **{"tag": name, "from": before, "to": step})
        checkpoint = None


def label(
    change: Change, ref: Ref, metrics: Mapping[str, float | None], meta: Mapping[str, Any]
) -> Checkpoint:
    run = change.run(ref.run)
    entry = resolve(run, ref.at, Conflict)
    merged = _merged(entry["metrics"], metrics), _merged(entry["meta"], meta)
    return run.checkpoint(set_labels(change, run, entry, *merged))


def set_labels(
    change: Change, run: RunState, entry: Entry, metrics: dict[str, float], meta: dict[str, Any]
) -> Entry:
    """Give the checkpoint exactly these metrics and meta."""
    check_labels(metrics, meta)
    old_metrics, old_meta = decode_meta(entry["metrics"]), decode_meta(entry["meta"])
    names, keys = _changed(old_metrics, metrics), _changed(old_meta, meta)
    if not (names or keys):
        return entry
    lost_metrics = {name: old_metrics[name] for name in names if name in old_metrics}
    lost_meta = {key: old_meta[key] for key in keys if key in old_meta}
    for name in lost_metrics:
        change.caller.check_may_remove(f"changing {name!r}, by which retention may rank,")
    for key in lost_meta:
        change.caller.check_may_remove(f"changing the meta {key!r:.80}")
    for key in keys:
        if key in EXPORT_KEYS and run.tags_at(entry["step"]):
            change.caller.check_may_remove(
                f"adding {key!r}, which changes a tagged model's export,"
            )
    new = entry | {"metrics": encode_meta(metrics), "meta": encode_meta(meta)}
    run.replace(entry, new)
    # The run forgets a value that was taken back, and learns the new ones.
    kept = {k: v for k, v in run.meta.items() if k not in lost_meta or v != lost_meta[k]}
    run.set_meta(kept | {key: meta[key] for key in keys if key in meta})
    # New meta is named by its keys alone: a value may be large, and the checkpoint has it.
    details = {"metrics": {name: metrics.get(name) for name in names}, "meta": keys}
    lost = {"lost_metrics": lost_metrics, "lost_meta": lost_meta}
    change.event("labelled", run, [entry["step"]], **details, **lost)
    return new


def _check_place(run: RunState, name: str, expect: int | None) -> None:
    if expect not in (ANYWHERE, step := run.tags.get(name)):
        where = "does not exist" if step is None else f"is at step {step}"
        wanted = "not to exist" if expect is None else f"at step {expect}"
        raise Conflict(f"{run.name}@{name} {where}, and was expected {wanted}; it has not moved")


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


def _spare_holder(run: RunState, tag: str) -> None:
    """Have retention put this tag's checkpoint in the trash, once it no longer keeps it."""
    if tag in run.tags and not _TRAINERS_TAG.search(tag):
        run.spare(run.tags[tag])
