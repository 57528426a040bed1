"""Removing checkpoints from a run, and the trash from which they can be brought back."""

import json
from collections.abc import Sequence
from itertools import takewhile

from treevault_schemas.errors import Conflict, NotFound
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.refs import LATEST, Ref
from treevault_schemas.runs.trash import Deletion
from treevault_schemas.tree.scalars import Json
from treevault_storage.clock import DAY, as_datetime, now
from treevault_storage.log.records import Records
from treevault_storage.packs.uses import count_manifest
from treevault_storage.runs.change import Change
from treevault_storage.runs.labels import move_tag
from treevault_storage.runs.state import Entry, RunState

KEPT_DELETIONS = 3
KEPT_FOR = 7 * DAY


def check_untagged(run: RunState, entries: Sequence[Entry], action: str) -> None:
    tagged = set(run.tags.values())
    for entry in entries:
        if entry["step"] in tagged:
            tags = ", ".join(map(repr, run.tags_at(entry["step"])))
            raise Conflict(f"{run.name}@{entry['step']} is tagged {tags}; pass force to {action}")


def remove(
    change: Change,
    run: RunState,
    entries: Sequence[Entry],
    cause: str,
    *,
    trash: bool = True,
    **undo: Json,
) -> list[Checkpoint]:
    """Take these checkpoints out of the run, as one deletion. An overwrite leaves their tags.

    Without `trash`, only one that has lost a tag goes there. `undo` is kept for `undelete`.
    """
    id, removed, kept = change.records.head.event + 1, [], []
    for entry in entries:
        removed.append(checkpoint := run.checkpoint(entry))
        run.remove(entry)
        trashed = trash or "lost_tag" in entry
        if trashed:
            kept.append(entry | {"tags": checkpoint.tags})
        else:
            count_manifest(change.records, entry["manifest"], -1)
        for tag in checkpoint.tags if cause != "overwrite" else ():
            del run.tags[tag]
        details = {"by": cause, "id": entry["id"], "tags": checkpoint.tags, "trash": trashed}
        change.event("deleted", run, entry["step"], **details)
    if kept:
        deletion = {"run": run.name, "cause": cause, "time": change.time, "entries": kept}
        change.records.put(_key(id), deletion | {"run_id": run.id, **undo})
        run.deletions.append(id)
        for old in run.deletions[:-KEPT_DELETIONS]:
            _discard(change, run, old)
    run.settle()
    return removed


def undelete(change: Change, ref: Ref, force: bool) -> list[Checkpoint]:
    run = change.run(ref.run)
    id, deletion, chosen = _find(run, ref)
    whole = len(chosen) == len(deletion["entries"])
    if deletion["cause"] == "delete_run" and deletion["run_id"] != run.id:
        if not run.count:
            run.id = deletion["run_id"]
        elif ref.at == LATEST:
            raise Conflict(f"a new run is named {run.name!r}; rename that one first")
    occupants = list(filter(None, (run.get(entry["step"]) for entry in chosen)))
    if occupants and not force:
        if deletion.get("successor") != occupants[0]["id"]:
            raise Conflict(
                f"{run.name}@{occupants[0]['step']} has been saved again; "
                "pass force to put that one in the trash instead"
            )
        check_untagged(run, occupants, "put it in the trash instead")

    rest = [entry for entry in deletion["entries"] if entry not in chosen] if not whole else []
    change.records.put(_key(id), deletion | {"entries": rest} if rest else None)
    if whole:
        run.deletions.remove(id)
        _undo(run, deletion)
    remove(change, run, occupants, "overwrite", successor=chosen[0]["id"])
    restored = []
    for trashed in chosen:
        # Retention may remove it at the next save, and then it returns to the trash.
        entry = {name: value for name, value in trashed.items() if name != "tags"}
        run.add(entry := entry | {"lost_tag": True})
        change.event("restored", run, entry["step"], run.checkpoint(entry))
        for tag in trashed["tags"]:
            if tag not in run.tags:  # One that has been put elsewhere since stays there.
                move_tag(change, run, tag, entry)
        restored.append(run.checkpoint(entry))
    run.contenders = None
    run.settle()
    run.returned = run.returned or _went_back(run)
    return restored


def deletions(records: Records, name: str | None) -> list[Deletion]:
    if name is None:
        texts = (text for _, text in records.scan_text("trash/"))
    else:
        texts = (records.get_text(_key(id)) or b"" for id in RunState.load(records, name).deletions)
    listed = []
    for text in texts:
        if not _is_expired(deletion := json.loads(text)):
            run = RunState.load(records, deletion["run"])
            deleted, expires = (as_datetime(deletion["time"] + later) for later in (0, KEPT_FOR))
            checkpoints = tuple(run.checkpoint(e, e["tags"]) for e in deletion["entries"])
            listed.append(Deletion(run.name, deletion["cause"], deleted, expires, checkpoints))
    return listed


def has_expired(records: Records) -> bool:
    return any(_is_expired(deletion) for _, deletion in records.scan("trash/", limit=1))


def empty(change: Change, *, only_expired: bool) -> None:
    """Discard deletions. They are in order of time, so only the expired ones have to be read."""
    due = takewhile(
        lambda item: not only_expired or _is_expired(item[1]), change.records.scan("trash/")
    )
    for name, id in [(deletion["run"], int(key)) for key, deletion in due]:
        _discard(change, change.run(name), id)


def deleted_runs(run: RunState) -> dict[int, str]:
    """Give the ids of the deleted runs that had this run's name, by their deletions."""
    found = {id: run.records.get(_key(id))["run_id"] for id in run.deletions}
    return {id: run_id for id, run_id in found.items() if run_id != run.id}


def hand_over(records: Records, ids: list[int], name: str) -> None:
    """Make these deletions those of the run with this name."""
    for id in ids:
        records.put(_key(id), records.get(_key(id)) | {"run": name})


def _find(run: RunState, ref: Ref) -> tuple[int, Json, list[Entry]]:
    """Give the last deletion that has what `ref` names, with the checkpoints meant."""
    steps = []
    for id in reversed(run.deletions):
        deletion = run.records.get(_key(id))
        entries = [] if _is_expired(deletion) else deletion["entries"]
        if chosen := [e for e in entries if ref.at in (LATEST, e["step"], *e["tags"])]:
            return id, deletion, chosen
        steps += [entry["step"] for entry in entries]
    shown = ", ".join(map(str, sorted(set(steps))[-10:]))
    has = f"of that run it has {'…, ' * (len(set(steps)) > 10)}{shown}" if steps else ""
    raise NotFound(
        f"{ref} is not in the trash; "
        + (has or "that keeps a run's last three deletions for seven days, or until gc")
    )


def _undo(run: RunState, deletion: Json) -> None:
    """Put back what else the deleting call changed."""
    if deletion["run_id"] == run.id:  # Another run's policy would remove this one's checkpoints.
        run.rules = run.rules or deletion.get("rules", {})
    if bumped := deletion.get("bumped"):
        step, before, after = bumped
        if (entry := run.get(step)) and entry["sequence"] == after:
            run.replace(entry, entry | {"sequence": before})
            run.settle()


def _went_back(run: RunState) -> list[int] | None:
    """Work out `RunState.returned` for a run that has got its abandoned steps back."""
    if not run.latest or run.latest["step"] == run.highest:
        return None
    *lower, highest = run.entries()
    later = [entry for entry in lower if entry["sequence"] > highest["sequence"]]
    before = [entry["step"] for entry in lower if later and entry["step"] < later[0]["step"]]
    return [before[-1], later[0]["sequence"]] if before else None


def _discard(change: Change, run: RunState, id: int) -> None:
    for entry in change.records.get(_key(id))["entries"]:
        count_manifest(change.records, entry["manifest"], -1)
    change.records.put(_key(id), None)
    run.deletions.remove(id)
    change.touch(run)


def _is_expired(deletion: Json) -> bool:
    return bool(now() >= deletion["time"] + KEPT_FOR)


def _key(id: int) -> str:
    return f"trash/{id:012}"
