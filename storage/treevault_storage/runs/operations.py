"""What users do to a run after its saves: fork, rename, roll back and delete."""

import uuid
from collections.abc import Sequence

from treevault_schemas.errors import Conflict
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.refs import Ref
from treevault_schemas.tree.scalars import decode_meta
from treevault_storage.clock import as_datetime
from treevault_storage.packs.ranges import length
from treevault_storage.packs.usage import count_manifest, get_manifest
from treevault_storage.runs import lineage, purge, trash
from treevault_storage.runs.change import Change
from treevault_storage.runs.resolve import check_exists, check_id, resolve
from treevault_storage.runs.state import Entry, RunState


def fork(change: Change, ref: Ref, name: str, part: Entry | None = None) -> Checkpoint:
    """Start a run from a checkpoint, or from the `part` of it that has this manifest and size."""
    source = change.run(ref.run)
    original, run = resolve(source, ref.at, Conflict), free_name(change, name)
    left_behind = ("spared", "thin_rules", "source_run", *["thinned"] * bool(part))
    entry: Entry = {key: value for key, value in original.items() if key not in left_behind}
    entry |= part or {}
    entry |= lineage.child_of(source, original) | {
        "id": uuid.uuid4().hex,
        "created": as_datetime(change.time).isoformat(),
        "sequence": run.next_sequence(),
        "new_bytes": 0,
        "source": None,
    }
    count_manifest(change.records, entry["manifest"], 1)
    run.add(entry, sum(map(length, get_manifest(change.records, entry["manifest"]).uses.values())))
    run.set_meta(source.meta | decode_meta(entry["meta"]))
    run.contenders = None
    checkpoint = run.checkpoint(entry)
    change.event("saved", run, [entry["step"]], checkpoint, forked_from=checkpoint.parent)
    return checkpoint


def rename(change: Change, old: str, new: str, id: str | None) -> None:
    run = change.run(old)
    check_exists(run)
    check_id(run, id)
    # The trash of a run that had the new name stays under it. That run's policy is dropped: no
    # list shows it, and it would remove this run's checkpoints at the next save.
    free_name(change, new).set_meta({})
    run.name = new
    follow_name(run)
    # A deleted run of the old name stays there, so that it can be restored under that name.
    trash.hand_over(change.records, old, new, run.ids)
    change.records.put(f"run/{old}", None)
    change.records.put(f"renamed/{old}", run.id)
    change.event("renamed", run, **{"from": old, "to": new})


def delete(change: Change, refs: Sequence[Ref], force: bool, to_trash: bool) -> list[Checkpoint]:
    found: dict[str, set[int]] = {}
    for ref in refs:
        found.setdefault(ref.run, set()).add(resolve(change.run(ref.run), ref.at, Conflict)["step"])
    removed = []
    for name, chosen in found.items():
        run, steps = change.run(name), sorted(chosen)
        if not force:
            trash.check_untagged(run, steps, "delete it")
        removed += trash.describe(run, map(run.entry, steps), run.tags)
        (trash.put if to_trash else purge.delete_for_good)(change, run, steps, "delete")
    return removed


def rollback(change: Change, ref: Ref, force: bool, expect: str | None) -> list[Checkpoint]:
    run = change.run(ref.run)
    target = resolve(run, ref.at, Conflict)
    if (paths := ", ".join(target.get("thinned", ()))) and not force:
        raise Conflict(
            f"retention has thinned {run.name}@{target['step']} of {paths}, so a job may not be "
            "able to resume from it; pass force to roll back to it all the same",
            option="force",
        )
    later = trash.describe(run, run.entries(after=target["step"]), run.tags)
    steps = _steps_to_remove(run, later, force, expect, "roll back past it")
    deletion = trash.put(change, run, steps, "rollback")
    if run.latest and run.latest["step"] != target["step"]:  # A lower step was saved after it.
        moved = target | {"sequence": run.next_sequence()}
        run.replace(target, moved)
        if deletion:
            bumped = [target["step"], target["sequence"], moved["sequence"]]
            trash.store(change.records, deletion | {"bumped": bumped})
        else:
            change.event("restored", run, [target["step"]], run.checkpoint(moved), by="rollback")
    return later


def delete_run(
    change: Change, name: str, force: bool, id: str | None, expect: str | None
) -> list[Checkpoint]:
    run = change.run(name)
    check_exists(run)
    check_id(run, id)
    removed = trash.describe(run, run.entries(), run.tags)
    trash.put_run(change, run, _steps_to_remove(run, removed, force, expect, "delete its run"))
    return removed


def free_name(change: Change, name: str) -> RunState:
    """Return the empty state of a name that no run has."""
    run = change.run(name)
    if run.count:
        raise Conflict(f"there is already a run named {name!r}")
    return run


def follow_name(run: RunState) -> None:
    """Have links to the run show its present name."""
    for id in run.ids:
        run.records.put(f"name/{id}", run.name)


def _steps_to_remove(
    run: RunState, checkpoints: list[Checkpoint], force: bool, expect: str | None, action: str
) -> list[int]:
    trash.check_expected((checkpoint.id for checkpoint in checkpoints), expect)
    steps = [checkpoint.step for checkpoint in checkpoints]
    if not force:
        trash.check_untagged(run, steps, action)
    return steps
