"""What happens to a run after its saves: fork, rename, rollback and deletion."""

import uuid
from collections.abc import Sequence

from treevault_schemas.errors import Conflict, NotFound
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.refs import Ref
from treevault_schemas.tree.scalars import Json
from treevault_storage.clock import as_datetime
from treevault_storage.packs.ranges import length
from treevault_storage.packs.uses import count_manifest, get_manifest
from treevault_storage.runs import trash
from treevault_storage.runs.change import Change
from treevault_storage.runs.resolve import check_exists, resolve
from treevault_storage.runs.state import Entry, RunState

MAX_DESCENT = 20


def link_to(run: RunState, step: int) -> Json:
    return [run.id, run.name, step]


def descent_from(run: RunState, entry: Entry) -> list[Json]:
    return [link_to(run, entry["step"]), *entry["descent"]][:MAX_DESCENT]


def fork(change: Change, ref: Ref, name: str) -> Checkpoint:
    source = change.run(ref.run)
    original, run = resolve(source, ref.at), _free(change, name)
    entry: Entry = {key: value for key, value in original.items() if key != "lost_tag"}
    entry |= {
        "id": uuid.uuid4().hex,
        "created": as_datetime(change.time).isoformat(),
        "sequence": run.next_sequence(),
        "new_bytes": 0,
        "parents": [link_to(source, original["step"])],
        "descent": descent_from(source, original),
        "source": None,
    }
    count_manifest(change.records, entry["manifest"], 1)
    run.add(entry, sum(map(length, get_manifest(change.records, entry["manifest"]).uses.values())))
    run.contenders = None
    checkpoint = run.checkpoint(entry)
    change.event("saved", run, entry["step"], checkpoint, forked_from=checkpoint.parent)
    return checkpoint


def rename(change: Change, old: str, new: str) -> None:
    run = change.run(old)
    check_exists(run)
    # The trash of a run that had the name stays under it. Its policy does not: no list shows it,
    # and it would remove this run's checkpoints at the next save.
    former = _free(change, new)
    run.name = new
    # A deleted run of the old name stays there too, so that it can be brought back once it is free.
    left = RunState(change.records, old, uuid.uuid4().hex)
    left.deletions = list(trash.deleted_runs(run))
    moving = [id for id in run.deletions if id not in left.deletions]
    trash.hand_over(change.records, moving, new)
    run.deletions = sorted(former.deletions + moving)
    change.records.put(f"run/{old}", None)
    change.records.put(f"name/{run.id}", new)
    if left.deletions:
        change.touch(left)
    change.event("renamed", run, **{"from": old, "to": new})


def delete(
    change: Change, refs: Sequence[Ref], force: bool, to_trash: bool, id: str | None
) -> list[Checkpoint]:
    found: dict[str, dict[int, Entry]] = {}
    for ref in refs:
        entry = resolve(change.run(ref.run), ref.at)
        if id not in (None, entry["id"]):
            raise NotFound(f"{ref} is another checkpoint by now; the one meant is gone")
        found.setdefault(ref.run, {})[entry["step"]] = entry
    removed = []
    for name, by_step in found.items():
        run, entries = change.run(name), list(by_step.values())
        if not force:
            trash.check_untagged(run, entries, "delete it")
        removed += trash.remove(change, run, entries, "delete", trash=to_trash)
    return removed


def rollback(change: Change, ref: Ref, force: bool) -> list[Checkpoint]:
    run = change.run(ref.run)
    target = resolve(run, ref.at)
    entries = list(run.entries())
    later = [entry for entry in entries if entry["step"] > target["step"]]
    if not force:
        trash.check_untagged(run, later, "roll back past it")
    undo: Json = {}
    if any(e["step"] < target["step"] and e["sequence"] > target["sequence"] for e in entries):
        undo["bumped"] = [target["step"], target["sequence"], sequence := run.next_sequence()]
        run.replace(target, target := target | {"sequence": sequence})
        change.event("restored", run, target["step"], run.checkpoint(target), by="rollback")
    run.returned = None
    change.touch(run)
    return trash.remove(change, run, later, "rollback", **undo)


def delete_run(change: Change, name: str, force: bool) -> list[Checkpoint]:
    run = change.run(name)
    check_exists(run)
    entries = list(run.entries())
    if not force:
        trash.check_untagged(run, entries, "delete its run")
    rules, run.rules = run.rules, {}
    removed = trash.remove(change, run, entries, "delete_run", rules=rules)
    # The id goes to the trash too: a new run of this name is not the parent of this one's forks.
    run.id = uuid.uuid4().hex
    return removed


def _free(change: Change, name: str) -> RunState:
    run = change.run(name)
    if run.count:
        raise Conflict(f"there is already a run named {name!r}")
    return run
