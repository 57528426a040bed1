"""Taking checkpoints out of a run and into the trash, and listing what the trash holds.

A deletion is one small record, `trash/<run>/<id>`. Its checkpoints keep a record each, under the
key prefix that the deletion names as its `shelf`.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter

from treevault_schemas.errors import Conflict
from treevault_schemas.limits import MiB
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.trash import Deletion, digest_of
from treevault_schemas.tree.scalars import Json, encode_meta
from treevault_storage.clock import DAY, as_datetime
from treevault_storage.log.records import Records
from treevault_storage.runs.change import Change
from treevault_storage.runs.state import Entry, RunState, tags_by_step

KEPT_FOR = 7 * DAY
_LISTED_META = 8 * MiB


def describe(run: RunState, entries: Iterable[Entry], tags: Mapping[str, int]) -> list[Checkpoint]:
    """List the checkpoints of one deletion. To bound its memory, meta past 8 MiB is left out."""
    listed, room, names = [], _LISTED_META, tags_by_step(tags)
    for entry in entries:
        room -= len(repr(entry["meta"]))
        shown = entry if room >= 0 else entry | {"meta": {}}
        listed.append(run.checkpoint(shown, names.get(entry["step"], ())))
    return listed


def check_expected(ids: Iterable[str], expect: str | None) -> None:
    """Refuse unless `expect`, if given, is the digest of the ids that a call is about to remove."""
    if expect is not None and expect != digest_of(ids):
        raise Conflict(
            "this would now remove other checkpoints than those that were expected, so nothing "
            "was changed; look at them again"
        )


def check_untagged(run: RunState, steps: Iterable[int], action: str) -> None:
    for step in sorted(set(run.tags.values()).intersection(steps)):
        tags = ", ".join(map(repr, run.tags_at(step)))
        message = f"{run.name}@{step} is tagged {tags}; pass force to {action}"
        raise Conflict(message, option="force")


def take_out(run: RunState, steps: Sequence[int]) -> Iterator[Entry]:
    """Remove these steps from the run one by one, yielding each one's entry."""
    for step in steps:
        run.remove(entry := run.entry(step))
        yield entry
    run.settle()


def announce(
    change: Change, run: RunState, steps: Sequence[int], cause: str, to_trash: bool
) -> tuple[int, dict[str, int]]:
    """Write a deletion's event, and take its tags off the run. Returns the event's id and the tags.

    An overwrite leaves the tags at their step.
    """
    leaving = set(steps)
    tags = {tag: step for tag, step in run.tags.items() if step in leaving}
    if cause != "overwrite":
        run.tags = {tag: step for tag, step in run.tags.items() if tag not in tags}
        run.job_tags = [tag for tag in run.job_tags if tag not in tags]
    which = {"id": run.entry(steps[0])["id"]} if len(steps) == 1 else {}
    id = change.event("deleted", run, steps, by=cause, trash=to_trash, tags=sorted(tags), **which)
    return id, tags


def put(change: Change, run: RunState, steps: Sequence[int], cause: str, **undo: Json) -> Json:
    """Move these steps to the trash as one deletion, and return it. `undo` is for `undelete`."""
    if not steps:
        return None
    undo["job_tags"] = run.job_tags
    deletion = new_deletion(change, run, cause, *announce(change, run, steps, cause, True)) | undo
    for entry in take_out(run, steps):
        change.records.put(shelf_key(deletion, entry["step"]), entry)
    store(change.records, deletion)
    return deletion


def put_run(change: Change, run: RunState, steps: Sequence[int]) -> None:
    """Move a whole run to the trash. Its checkpoints stay where they are, as the shelf."""
    job_tags = run.job_tags
    id, tags = announce(change, run, steps, "delete_run", to_trash=True)
    deletion = new_deletion(change, run, "delete_run", id, tags) | {"shelf": f"step/{run.id}/"}
    undo = {"rules": run.rules, "meta": encode_meta(run.meta), "joined": run.joined}
    store(change.records, deletion | undo | {"job_tags": job_tags})
    # The name gets a new id, so that a later run of this name is no parent of this run's forks.
    change.touch(run.vacated())


def store(records: Records, deletion: Json) -> None:
    records.put(key_of(deletion["run"], deletion["id"]), deletion)


def key_of(run: str, id: int) -> str:
    return f"trash/{run}/{id:012}"


def shelf_key(deletion: Json, step: int) -> str:
    return f"{deletion['shelf']}{step:019}"


def entries_of(records: Records, deletion: Json) -> Iterator[Entry]:
    return (entry for _, entry in records.scan(deletion["shelf"]))


def deletions(records: Records, run: str | None = None) -> list[Json]:
    """Read the records of one run's deletions, or of all, oldest first."""
    found = (deletion for _, deletion in records.scan(f"trash/{run}/" if run else "trash/"))
    return sorted(found, key=itemgetter("id"))


def deleted_run_ids(records: Records, name: str) -> list[str]:
    """List the ids of the runs in the trash that had this name."""
    texts = (text for _, text in records.scan_text(f"trash/{name}/"))
    found = (json.loads(text) for text in texts if b'"delete_run"' in text)
    return [id for deletion in found for id in (deletion["run_id"], *deletion.get("joined", ()))]


def hand_over(records: Records, old: str, new: str, run_ids: Sequence[str]) -> None:
    """File the deletions of the runs with these ids under a new name."""
    for deletion in deletions(records, old):
        if deletion["run_id"] in run_ids:
            records.put(key_of(old, deletion["id"]), None)
            store(records, deletion | {"run": new})


def listing(records: Records, name: str | None) -> list[Deletion]:
    listed = []
    for found in deletions(records, name):
        run = RunState.load(records, found["run"])
        deleted, expires = as_datetime(found["time"]), as_datetime(found["time"] + KEPT_FOR)
        checkpoints = tuple(describe(run, entries_of(records, found), found["tags"]))
        who = found["id"], found["actor"]
        listed.append(Deletion(run.name, found["cause"], deleted, expires, checkpoints, *who))
    return listed


def new_deletion(change: Change, run: RunState, cause: str, id: int, tags: dict[str, int]) -> Json:
    """Make the record of a deletion. Its id is that of the event which tells of it."""
    return {
        "id": id,
        "run": run.name,
        "run_id": run.id,
        "cause": cause,
        "time": change.records.now(),
        "actor": change.caller.actor,
        "tags": tags,
        "shelf": f"trashed/{id:012}/",
    }
